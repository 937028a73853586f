"""Drives the message-level server by hand, on a virtual clock."""

import json
from functools import cache

import jsonschema

from jac_proto._transport.http.credentials import Keys
from jac_proto.limits import Limits
from jac_proto.responses.server import Site

WALL_TIME = 1_700_000_000.5
WEATHER = {"type": "function", "name": "weather"}


def make_site(**limits):
    keys = Keys({"ann": "key-ann", "bob": "key-bob"})
    return Site(keys, lambda: WALL_TIME, model_name="echo", limits=Limits(**limits))


def key_of(user):
    return [(b"authorization", f"Bearer key-{user}".encode())]


def fetch(site, method, target, user="ann", now=0.0):
    """The status and JSON of a request with no body."""
    exchange = site.route(method, target, key_of(user), now)
    exchange.end_body(now)
    return exchange.answer.status, json.loads(exchange.take(10**9))


class Call:
    """One POST. `reply` is None if it was refused."""

    def __init__(self, body, site=None, user="ann", now=0.0, path="/v1/responses"):
        self.now = now
        self.exchange = (site or make_site()).route("POST", path, key_of(user), now)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.exchange.receive_body(data, now)
        self.reply = self.exchange.end_body(now)
        self.taken = b""

    def add(self, *outputs):
        for output in outputs:
            self.reply.add(output, self.now)
        return self

    def answer(self, *outputs):
        self.add(*outputs).reply.finish(self.now)
        return self

    @property
    def status(self):
        return self.exchange.answer.status

    @property
    def body(self):
        while data := self.exchange.take(1000):
            self.taken += data
        return self.taken

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.json["error"]

    @property
    def events(self):
        return read_events(self.body)

    @property
    def types(self):
        return [event["type"].removeprefix("response.") for event in self.events]


def read_events(body, first=0):
    """The events of a stream, each of which must be an `event:` line and one `data:` line.

    They must be numbered without a gap, from `first` unless that is None.
    """
    events = []
    for block in body.decode().split("\n\n")[:-1]:
        if not block.startswith(":") and block != "data: [DONE]":
            name, data = block.splitlines()
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    numbers = [event["sequence_number"] for event in events]
    first = min(numbers, default=0) if first is None else first
    assert numbers == list(range(first, first + len(events)))
    return events


@cache
def _validators(folder):
    components = json.loads((folder / "openresponses.openapi.json").read_text("utf-8"))[
        "components"
    ]
    schemas = components["schemas"]
    # The two places where the published schema is narrower than the API that it describes.
    schemas["ReasoningEffortEnum"]["enum"].append("minimal")
    schemas["JsonSchemaResponseFormat"]["properties"]["schema"] = {"type": "object"}
    names = {
        schema["properties"]["type"]["enum"][0]: name
        for name, schema in schemas.items()
        if name.endswith("StreamingEvent")
    }
    return {
        kind: jsonschema.Draft202012Validator(
            {"$ref": f"#/components/schemas/{name}", "components": components}
        )
        for kind, name in {
            **{name: name for name in schemas},
            **names,
            None: "ResponseResource",
        }.items()
    }


def validate(shared_data, value):
    """Check an event or a response against the Open Responses schema."""
    _validators(shared_data)[value.get("type")].validate(value)


def validate_as(shared_data, name, value):
    """Check a value against the Open Responses schema of that name."""
    _validators(shared_data)[name].validate(value)

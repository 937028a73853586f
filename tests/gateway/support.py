"""The gateway's two halves, with no sockets between them."""

import json

import pytest

from jac_proto.errors import ModelError
from jac_proto.gateway import Gateway
from jac_proto.gateway.translator import Translator
from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.model import Message, ModelRequest, StoredFile
from tests.responses.server.support import Call, make_site
from tests.responses.support import JSON, USAGE, completed, read, said

THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "opaque"}


def user(*content):
    return Message("user", content)


def upload(name, data):
    return StoredFile(name, len(data or b""), "", data=data)


def start(request, model="m", fixed=(), allow=(), limits=DEFAULT_LIMITS, public=True):
    call = Gateway(model, options=dict(fixed), allow=allow, limits=limits).start(request)
    call.resolved(["1.2.3.4" if public else "127.0.0.1"])  # Only judged, never contacted.
    return call


def body_of(attempt):
    return json.loads(attempt.operation.body)


def upstream_body(request, *args, **settings):
    """The JSON of the first request that goes upstream."""
    return body_of(start(request, *args, **settings).next_attempt())


def sent(*conversation, fixed=(), limits=DEFAULT_LIMITS, **fields):
    """What goes upstream for a JAC client."""
    request = ModelRequest(user="u", conversation=conversation, **fields)
    return upstream_body(request, fixed=fixed, limits=limits)


def request_for(body):
    """What a model is asked for a Responses client's `body`."""
    call = Call(body)
    assert call.reply, call.body
    return call.reply.request


def refusal_of(body, **settings):
    """The error with which the gateway refuses a Responses client's `body`."""
    with pytest.raises(ModelError) as caught:
        upstream_body(request_for(body), **settings)
    return caught.value


def saying(*parts):
    return {"input": [{"role": "user", "content": list(parts)}]}


def offering(*tools):
    return {"input": "hi", "tools": list(tools)}


def answered(*output):
    """The events of an upstream's reply that has these items, or else says "ok"."""
    return read(completed(*(output or [said("ok")]), usage=USAGE))


def replied(status, body, **headers):
    """The events of an upstream's reply that is one JSON value."""
    return read(json.dumps(body).encode(), status=status, headers=JSON | headers)


def drive(call, *replies):
    """Give `call` each reply in turn, and the last one for as long as it asks.

    A reply is a list of events, or the error of a connection. Returns the attempts, the outputs,
    and the error that ended the call, if one did.
    """
    attempts, outputs = [], []
    try:
        while attempt := call.next_attempt():
            reply = replies[min(len(attempts), len(replies) - 1)]
            attempts.append(attempt)
            assert len(attempts) < 20
            outputs += call.fail(reply) if isinstance(reply, Exception) else call.receive(reply)
    except ModelError as error:
        return attempts, outputs, error
    return attempts, outputs, None


class Served:
    """A Responses server whose model is a gateway, which `wrap` gives a changed request."""

    def __init__(self, wrap=lambda request: request, **settings):
        self.site = make_site()
        self.gateway = Gateway("m", **settings)
        self.wrap = wrap
        self.attempts = []

    def post(self, body, *replies, path="/v1/responses"):
        """The client's exchange, once the upstream has given these replies."""
        client = Call(body, self.site, path=path)
        if not client.reply:
            return client
        try:
            call = self.gateway.start(self.wrap(client.reply.request))
        except ModelError as refusal:
            attempts, outputs, error = [], [], refusal
        else:
            attempts, outputs, error = drive(call, *(replies or [answered()]))
        self.attempts += attempts
        client.add(*outputs)
        client.reply.fail(error, 0) if error else client.reply.finish(0)
        return client

    @property
    def sent(self):
        """The JSON of the latest upstream request."""
        return body_of(self.attempts[-1])


def yielded(*wire, options=(), **reading):
    """What `Upstream` yields for a reply, and what it then raises."""
    call, outputs = start(request_for({"input": "hi"}), fixed=options), []
    call.next_attempt()
    for event in read(*wire, **reading):
        outputs += call.receive([event])
    try:
        assert call.next_attempt() is None
    except ModelError as error:
        return outputs, error
    return outputs, None


def relayed(*wire, body=None, **options):
    """What a Responses client gets of an upstream's reply."""
    outputs, error = yielded(*wire, **options)
    call = Call(body or {"input": "hi", "stream": True}).add(*outputs)
    if error:
        call.reply.fail(error, 0)
    return call.answer()


def translated(*outputs, tools=()):
    """What a JAC turn is given for a model's outputs."""
    translator = Translator(ModelRequest(user="u", conversation=(), tools=tools), DEFAULT_LIMITS)
    plain = []
    for output in outputs:
        token = translator.token(output)
        plain += translator.outputs(output) if token is None else [token]
    return plain + translator.finish(whole=True)


def recorded_events(data):
    lines = [line[5:].strip() for line in data.decode().split("\n") if line.startswith("data:")]
    return [json.loads(line) for line in lines if line != "[DONE]"]

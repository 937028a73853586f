"""Any lines, as the messages of one Responses WebSocket, each get exactly one ending."""

import json
import re

from jac_proto.limits import Limits
from jac_proto.responses.server import Site
from tests.fuzz import responses_request

_LIMITS = Limits(max_message_size=4096, max_json_depth=16, max_tools=4)
_CREATE = b'{"type":"response.create",'
_ENDINGS = ("response.completed", "response.failed", "error")

SEEDS = [
    *[_CREATE + seed[1:] for seed in responses_request.SEEDS if seed.startswith(b"{")],
    _CREATE + b'"generate":false,"store":false}\n' + _CREATE + b'"previous_response_id":"LAST"}',
    _CREATE + b'"input":"a"}\n{"type":"response.steer"}\n' + _CREATE + b'"input":[{"id":"ITEM"}]}',
]


def run(data: bytes) -> None:
    site = Site(lambda key: "user", lambda: 0, limits=_LIMITS)
    session, known = site.session("user", 0), {}
    for line in data.decode(errors="replace").split("\n")[:20]:
        session.receive_message(re.sub("LAST|ITEM", lambda m: known.get(m[0], ""), line), 0)
        while session.next_deadline() == 0:
            session.handle_timer(0)
        for reply in session.events():
            responses_request.answer(reply)
        *before, last = [json.loads(message) for message in session.messages_to_send()]
        assert last["type"] in _ENDINGS
        assert not any(event["type"] in _ENDINGS for event in before)
        if response := last.get("response"):
            known["LAST"] = response["id"]
            for item in response["output"]:
                known["ITEM"] = item["id"]
    assert session.close_code is None

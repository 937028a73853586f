"""The text of a history in parts: a server takes it or refuses it alike, wherever it is cut."""

import json

from jac_proto import Budget, Limits, ReplyWanted, ServerSession
from tests.fuzz import history

LIMITS = Limits(max_tools=3, max_json_depth=8)


def _as_lines(seed):
    head = json.loads(seed)
    items = head.pop("items")
    return "\n".join(map(json.dumps, [head, *items])).encode()


SEEDS = list(map(_as_lines, history.SEEDS))


def _outcome(text, step):
    budget = Budget()
    server = ServerSession(0, "ann", limits=LIMITS, budget=budget)
    server.receive_message('{"type":"session.declare","history_follows":true}', 0)
    for start in range(0, len(text) + 1, step):
        part = {"text": text[start : start + step], "more": start + step <= len(text)}
        server.receive_message(json.dumps({"type": "session.history", **part}), 0)
        server.messages_to_send()
    server.receive_message('{"type":"user.message","content":"hi"}', 0)
    server.run_jobs(0)
    asked = [e.reply.request.conversation for e in server.events() if isinstance(e, ReplyWanted)]
    assert bool(asked) != bool(server.closed)
    server.end(0, wait=False)
    assert budget.held() == 0
    return asked


def run(data: bytes) -> None:
    text = data.decode(errors="replace")
    assert _outcome(text, len(text) + 1) == _outcome(text, 1 + len(text) % 97)

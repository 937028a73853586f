"""For each rule, a server broken in just that way fails just that rule."""

import pytest

from jac_proto import FixedWindow, Limits, Thinking, ToolCall, Usage
from jac_proto.check import RULES
from tests.check.servers import Server, change, drop, on, recode, run, without


def replacing(old, new):
    return lambda data: data.replace(old, new)


def exposing(asked, given):
    def swap(server, declare):
        if declare["reasoning"]["expose"] == asked:
            declare["reasoning"]["expose"] = given

    return on("session.declare", swap)


def ignoring_the_digest():
    def hears(server, message):
        if message["sha256"] == "0" * 64:
            server.say("file.complete", transfer_id=message["transfer_id"], sha256="0" * 64)

    return on("file.complete", hears)


def reasoned(old, new):
    return on(
        "file.cancel", lambda _, cancel: cancel["reason"] == old and cancel.update(reason=new)
    )


def hanging_up(server, message):
    server.gone = True


def complaining(server, message):
    return server.say("error", code=4001, message="what?")


def answering_whole(server, message):
    if message["type"] == "assistant.chunk" and "content" in message["delta"]:
        message["delta"] = {}
    if message["type"] == "assistant.done":
        message["content"] = "OK"


class WithoutSubprotocolCheck(Server):
    def receive_data(self, data, now):
        if not self.socket.opened and b"jac.v1" not in data:
            data = bytes(data).replace(b"\r\n\r\n", b"\r\nSec-WebSocket-Protocol: jac.v1\r\n\r\n")
            self.wire = replacing(b"Sec-WebSocket-Protocol: jac.v1\r\n", b"")
        super().receive_data(data, now)


# A guide rule, and the choice of ours that says how it is met, break together.
ALSO = {"key": {"key-status"}, "declare-late": {"no-declare"}}
BROKEN = [
    ("subprotocol", dict(wire=replacing(b"Sec-WebSocket-Protocol: jac.v1\r\n", b""))),
    ("key", dict(authenticate=lambda key: "user")),
    ("json", dict(says=on("session.ready", lambda _, ready: ["welcome", ready]))),
    ("json", dict(says=on("session.ready", lambda _, ready: [{"kind": "hello"}, ready]))),
    ("ready", dict(says=drop("session.ready"))),
    ("ready-fields", dict(says=without("session.ready", "server_caps"))),
    ("effort", dict(says=change("session.ready", reasoning={"depth": 5}))),
    ("declare-in-time", dict(limits=Limits(declare_timeout=2))),
    ("declare-late", dict(limits=Limits(declare_timeout=60))),
    ("declare-twice", dict(says=recode(4002, 4003))),
    ("declare-twice", dict(closes=lambda server, code: code != 4002 and code)),
    ("chunks", dict(says=without("assistant.chunk", "seq"))),
    ("chunks", dict(says=answering_whole)),
    ("done", dict(says=without("assistant.done", "session_usage"))),
    ("done", dict(says=on("assistant.done", lambda _, m: m["finish_reason"] != "stop" or []))),
    ("expose-always", dict(hears=exposing("always", "never"))),
    ("expose-on-done", dict(hears=exposing("on_done", "always"))),
    ("expose-never", dict(hears=exposing("never", "always"))),
    (
        "thinking-tokens",
        dict(says=on("assistant.done", lambda _, m: m["usage"].pop("thinking_tokens"))),
    ),
    ("tool-call", dict(says=without("tool.call", "arguments"))),
    ("tool-output", dict(hears=on("tool.output", lambda _, m: m["output"] and []))),
    ("tool-depth", dict(limits=Limits(max_tool_rounds=9))),
    ("tool-depth", dict(limits=Limits(max_tool_rounds=7))),
    ("tool-depth", dict(says=recode(4302, 4300))),
    ("end", dict(hears=on("session.end", hanging_up))),
    ("file-credit", dict(window=FixedWindow(16), says=drop("file.ack"))),
    ("file-checksum", dict(hears=ignoring_the_digest())),
    ("file-resume", dict(hears=without("file.offer", "meta"))),
    ("file-too-many", dict(limits=Limits(max_transfers=5))),
    ("file-too-many", dict(limits=Limits(max_transfers=3))),
    ("file-too-many", dict(says=change("file.reject", reason="refused"))),
    ("key-status", dict(wire=replacing(b"HTTP/1.1 401", b"HTTP/1.1 403"))),
    ("subprotocol-status", dict(wire=replacing(b"HTTP/1.1 400", b"HTTP/1.1 426"))),
    ("subprotocol-status", dict(make=WithoutSubprotocolCheck)),
    ("readable", dict(says=change("file.ack", credit="plenty"))),
    ("ready-shape", dict(says=without("session.ready", "reasoning"))),
    ("no-declare", dict(says=recode(4901, 4001))),
    ("order", dict(says=recode(4902, 4001))),
    ("malformed", dict(hears=lambda server, message: message != "hello" or [])),
    ("close-code", dict(closes=lambda server, code: 1000)),
    ("unknown-type", dict(hears=on("x.jac-proto.check", complaining))),
    (
        "tool-update",
        dict(hears=on("tool.update", lambda s, m: "remove" in m and complaining(s, m))),
    ),
    ("unknown-call", dict(says=recode(4903, 4001))),
    ("seq", dict(says=on("assistant.chunk", lambda _, m: m.update(seq=m["seq"] - 1)))),
    ("total-tokens", dict(says=change("assistant.done", session_usage={"total_tokens": 10}))),
    ("cancel", dict(hears=drop("turn.cancel"))),
    ("session-resume", dict(says=without("session.ready", "resume_token"))),
    ("session-resume", dict(hears=change("session.resume", resume_token="forgotten"))),
    ("session-resume", dict(hears=change("session.resume", received=1))),
    ("session-resume", dict(hears=drop("session.resume"))),
    ("session-resume", dict(says=change("session.resumed", received=0))),
    ("file-offer", dict(hears=on("file.offer", complaining))),
    ("file-binary", dict(hears=lambda s, m: not isinstance(m, str | dict) and complaining(s, m))),
    ("file-text", dict(hears=on("file.data", complaining))),
    ("file-mismatch", dict(says=reasoned("checksum_mismatch", "corrupt"))),
    ("file-gap", dict(says=reasoned("flow_violation", "gap"))),
    ("file-token", dict(says=without("file.accept", "meta"))),
]


def test_our_server_passes_every_rule():
    found = run()
    assert not found.failed and not found.skipped


def test_every_rule_has_a_broken_server():
    assert {name for name, _ in BROKEN} == {rule.name for rule in RULES}


@pytest.mark.parametrize("name, options", BROKEN, ids=[name for name, _ in BROKEN])
def test_a_server_broken_in_one_way_fails_that_rule(name, options):
    found = run(**options)
    assert found.failed == {name} | ALSO.get(name, set())
    by_guide = found.results[name].rule.source == "guide"
    assert [n for n, result in found.results.items() if result.fails_server] == [name] * by_guide


def test_it_spends_little():
    found = run(model_name="tyranno")
    heard = [m for server in found.servers for m in server.heard if isinstance(m, dict)]
    questions = [m["content"] for m in heard if m["type"] == "user.message"]
    assert len(questions) == 6 and len("".join(questions)) < 300
    assert {m["model"] for m in heard if m["type"] == "session.declare"} == {"tyranno"}
    assert [file.size for file in found.inbox.files] == [82] * 3
    assert len(found.inbox._contents.sinks) == 3  # No partial is left.
    assert (len(found.servers), found.most_at_once) == (22, 4)


def test_it_leaves_no_session_waiting_for_its_client():
    assert all(server.session.closed for server in run().servers if server.session)


def plain(request):
    yield "OK"
    yield Usage(3, 1)


def test_a_model_that_neither_thinks_nor_calls_tools_only_causes_skips():
    found = run(model=plain)
    assert not found.failed
    assert found.skipped == {
        *("expose-always", "expose-on-done", "expose-never", "thinking-tokens"),
        *("tool-call", "tool-output", "tool-depth", "cancel"),
    }


def test_a_model_that_says_nothing_only_causes_skips():
    found = run(model=lambda request: [])
    assert not found.failed and {"chunks", "seq"} <= found.skipped


def test_calls_made_together_are_one_round():
    def eager(request):
        if request.tools and len(request.conversation) == 1:
            return [ToolCall("tick")] * 9
        return [Thinking("hm"), "OK", Usage(1, 2, 1)]

    found = run(model=eager)
    assert not found.failed and found.skipped == {"tool-depth"}


def test_an_account_without_credit_only_causes_skips():
    def refuse(server, message):
        return server.say("error", code=4290, message="余额不足")

    found = run(hears=on("user.message", refuse))
    assert not found.failed
    assert found.results["done"].evidence == "the turn did not finish: error 4290: 余额不足"


def test_missing_capabilities_are_skipped():
    found = run(says=change("session.ready", server_caps={"file.transfer": False}))
    assert not found.failed
    about_files = {rule.name for rule in RULES if rule.name.startswith("file-")}
    assert found.skipped == {"cancel", "session-resume", *about_files}
    assert found.results["session-resume"].evidence == "server_caps does not list session.resume"
    assert found.results["file-resume"].evidence == "server_caps does not list file.transfer"


def test_a_server_that_rejects_files_is_not_failed():
    found = run(make=lambda now, inbox: Server(now, None))
    assert not found.failed and "file-too-many" in found.skipped


def test_a_server_that_asks_for_no_key_is_not_failed():
    found = run(key=None, authenticate=lambda key: "anyone")
    assert not found.failed and found.skipped == {"key", "key-status"}


@pytest.mark.parametrize(
    "options",
    [
        dict(window=FixedWindow(7)),
        dict(says=on("file.accept", lambda _, accept: accept.update(max_chunk=5))),
        dict(latency=0.15),
        dict(closes=lambda server, code: code != 1000 and code),
        dict(says=on("error", lambda _, error: error.update(code=str(error["code"])))),
    ],
    ids=["small window", "small chunks", "far away", "lets us close first", "codes as text"],
)
def test_what_the_rules_leave_open_passes(options):
    found = run(**options)
    assert not found.failed and not found.skipped


def test_a_server_that_follows_the_guide_with_other_fields_is_not_failed():
    def says(server, message):
        match message["type"]:
            case "session.ready":
                message["thinking_depth"] = message.pop("reasoning")["depth"]
                message["accepted_tools"] = [{"name": name} for name in message["accepted_tools"]]
                return [{"tool_loop": {"depth": 8}, **message}]
            case "assistant.done":
                message["stats"]["thinking_tokens"] = message["usage"].pop("thinking_tokens")
            case "error":
                return [{"type": "error", "error": {"code": message["code"]}}]
            case "file.accept":
                return [{"type": "file.accept", "file_id": 1, "ticket": "hidden-ticket"}]

    found = run(says=says)
    assert found.failed == {"readable", "ready-shape", "file-offer"}
    assert {"effort", "thinking-tokens", "declare-twice"}.isdisjoint(found.skipped)
    assert "hidden-ticket" not in found.evidence


def test_a_server_that_refuses_a_wrong_key_after_the_upgrade_keeps_the_guides_rule():
    class Late(Server):
        def receive_data(self, data, now):
            wrong = b"wrong-key" in data
            super().receive_data(data, now)
            if wrong:
                self.socket.close(4001, "bad key", now)

    assert run(make=Late, authenticate=lambda key: "user").failed == {"key-status"}


@pytest.mark.parametrize("how", ["status", "message"])
def test_a_server_that_allows_one_session_is_not_failed(how):
    first = []

    class Full(Server):
        def receive_data(self, data, now):
            super().receive_data(data, now)
            self.say("error", code=4290, message="too many sessions")
            self.socket.close(1013, "", now)

    def make(now, inbox):
        if not first:
            first.append(True)
            return Server(now, inbox)
        if how == "message":
            return Full(now, inbox, hears=lambda server, message: [])
        return Server(now, inbox, authenticate={}.get, wire=replacing(b" 401 ", b" 429 "))

    found = run(make=make)
    assert not any(result.fails_server for result in found.results.values())
    assert {"declare-in-time", "declare-late", "done"} <= found.skipped


def test_a_resume_is_offered_again_while_the_server_is_busy():
    def busy(server, offer):
        if "meta" in offer and offer["transfer_id"] < 5:
            return server.say("file.reject", transfer_id=offer["transfer_id"], reason="busy")

    assert run(hears=on("file.offer", busy)).results["file-resume"].verdict == "pass"


def test_bytes_that_were_never_acknowledged_need_not_be_kept():
    found = run(hears=without("file.offer", "meta"), says=drop("file.ack"))
    assert not found.failed and found.skipped == {"file-credit", "file-resume"}

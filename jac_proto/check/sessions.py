"""The scenarios for the upgrade, the declare, errors, resuming and the end. None runs the model."""

from jac_proto.check.probe import (
    PATIENCE,
    Json,
    Probe,
    Script,
    Skip,
    dig,
    is_count,
    is_error,
    scenario,
    search,
)
from jac_proto.errors import HandshakeError
from jac_proto.model import DEPTHS
from jac_proto.wire.codes import CAP_FILES, CAP_RESUME, VERSION, Code

TOOL_NAME = "tick"
TOOL = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": "Advances a counter.",
        "parameters": {"type": "object", "properties": {}},
    },
}
# These times are on either side of the guide's 5 seconds, with room for network delay.
_IN_TIME, _LATE = 3.5, 7.0
_DEPTH_NAMES = ("depth", "effective_depth", "thinking_depth", "reasoning_depth")
_QUIET = 1.0  # A server that is silent for this long is taken to have given no answer.


def declare(
    probe: Probe,
    effort: str = "minimal",
    expose: str = "never",
    tool: bool = False,
    resume: bool = False,
) -> None:
    """Send `session.declare`."""
    probe.send(
        "session.declare",
        version=VERSION,
        environment={},
        tools=[TOOL] if tool else [],
        reasoning={"expose": expose, "effort": effort},
        client_caps=[CAP_FILES, CAP_RESUME] if resume else [CAP_FILES],
        **({"model": probe.target.model} if probe.target.model else {}),
    )
    probe.declared = True


def await_ready(probe: Probe) -> Script[Json]:
    """Wait for the answer to a declare."""
    return probe.expect("session.ready", seconds=2 * PATIENCE)


def open_session(
    probe: Probe,
    effort: str = "minimal",
    expose: str = "never",
    tool: bool = False,
    resume: bool = False,
) -> Script[Json]:
    """Upgrade, declare and return `session.ready`, or skip the scenario."""
    yield from probe.upgrade()
    declare(probe, effort, expose, tool, resume)
    ready = yield from await_ready(probe)
    if not _is_ready(ready):
        raise Skip(f"no session: {probe.describe(ready)}")
    _judge_depth(probe, ready, effort)
    return ready


def require_cap(ready: Json, name: str) -> None:
    """Skip the scenario unless the server lists this capability."""
    caps = ready.get("server_caps")
    if not (name in caps if isinstance(caps, list) else dig(caps, name)):
        raise Skip(f"server_caps does not list {name}")


def _is_ready(message: Json) -> bool:
    return message.get("type") == "session.ready"


def _judge_depth(probe: Probe, ready: Json, effort: str) -> None:
    # The guide does not name this field. A tool loop has a depth too, which is not meant.
    rest = {name: value for name, value in ready.items() if "tool" not in name}
    if (depth := search(rest, *_DEPTH_NAMES)) is None:
        probe.skip("effort", "found no thinking depth in session.ready")
    else:
        probe.judge("effort", depth == DEPTHS[effort], f"{effort} gave {depth}", add=True)


def _fatal_error(probe: Probe, rule: str, code: int, error: Json) -> Script[None]:
    """Judge `rule`, which wants `error` to have this code and the server then to close."""
    if not is_error(error, code):
        probe.judge(rule, False, probe.describe(error))
        probe.skip("close-code", "no fatal error had its expected code")
        return
    closed = yield from probe.wait_closed()
    probe.judge(rule, closed, f"error {code}, then {probe.describe(None)}")
    if closed:
        same = probe.socket.peer_close_code == code
        probe.judge("close-code", same, f"error {code}, then {probe.describe(None)}")
    else:
        probe.skip("close-code", "the server did not close")


@scenario("subprotocol", "ready", "ready-fields", "ready-shape", "declare-twice")
def first_session(probe: Probe) -> Script[None]:
    """Declare, look at the answer, and declare again."""
    yield from probe.upgrade()
    selected = probe.socket.subprotocol_selected
    probe.judge("subprotocol", selected, "it did" if selected else "the 101 names no subprotocol")
    declare(probe, "high", tool=True)
    ready = yield from await_ready(probe)
    if not _is_ready(ready):
        probe.judge("ready", False, probe.describe(ready))
        return
    probe.judge("ready", True, "it came")
    _judge_depth(probe, ready, "high")
    tools, caps = ready.get("accepted_tools"), ready.get("server_caps")
    evidence = f"accepted_tools {probe.quote(tools)}, server_caps {probe.quote(caps)}"
    probe.judge("ready-fields", tools is not None and caps is not None, evidence)
    ours = tools == [TOOL_NAME] and is_count(dig(ready, "reasoning", "depth"))
    evidence = (
        f"accepted_tools {probe.quote(tools)}, reasoning {probe.quote(ready.get('reasoning'))}"
    )
    probe.judge("ready-shape", ours, evidence)
    declare(probe)
    error = yield from probe.expect("session.ready")
    yield from _fatal_error(probe, "declare-twice", Code.DECLARED_TWICE, error)


def _refusal(probe: Probe, rule: str, wanted: int) -> Script[bool]:
    """Judge the status of an upgrade that should be refused, and return whether it was."""
    yield from probe.wait_upgrade()
    if probe.socket.opened:
        return probe.judge(rule, False, "the upgrade succeeded")
    cause = probe.socket.cause
    status = cause.status if isinstance(cause, HandshakeError) else None
    # Such a failure says nothing about the rule.
    if status is None or status == 429 or status >= 500:
        raise Skip(probe.describe(None))
    probe.judge(rule, status == wanted, f"HTTP {status}")
    return True


@scenario("key", "key-status", wrong_key=True)
def wrong_key(probe: Probe) -> Script[None]:
    """Connect with a key that no server has issued."""
    if not probe.target.api_key:
        raise Skip("the server asks for no key")
    if (yield from _refusal(probe, "key-status", 401)):
        probe.judge("key", True, "the upgrade was refused")
        return
    if not probe.socket.closed:
        declare(probe)
    answer = yield from await_ready(probe)
    opened = _is_ready(answer)
    probe.judge("key", not opened, "session.ready came" if opened else probe.describe(answer))


@scenario("subprotocol-status", subprotocol=None)
def no_subprotocol(probe: Probe) -> Script[None]:
    """Ask for a plain WebSocket."""
    yield from _refusal(probe, "subprotocol-status", 400)


@scenario("declare-in-time")
def slow_declare(probe: Probe) -> Script[None]:
    """Wait for most of the guide's 5 seconds, and then declare."""
    yield from probe.upgrade()
    began = probe.now
    answer = yield from probe.expect(seconds=_IN_TIME)
    waited = probe.now - began
    if not (answer or probe.socket.closed):
        declare(probe)
        answer = yield from await_ready(probe)
    elif waited < 0.5:  # So early an answer has another cause, such as a cap on sessions.
        raise Skip(probe.describe(answer))
    evidence = "session.ready" if _is_ready(answer) else probe.describe(answer)
    probe.judge("declare-in-time", _is_ready(answer), f"after {waited:.1f} s: {evidence}")


@scenario("declare-late", "no-declare")
def late_declare(probe: Probe) -> Script[None]:
    """Wait past the guide's 5 seconds, and then declare."""
    yield from probe.upgrade()
    began = probe.now
    answer = yield from probe.expect(seconds=_LATE)
    waited = probe.now - began
    if waited < 0.5:
        raise Skip(probe.describe(answer))
    yield from _fatal_error(probe, "no-declare", Code.NO_DECLARE, answer)
    if not (answer or probe.socket.closed):
        declare(probe)
        answer = yield from await_ready(probe)
    evidence = "session.ready" if _is_ready(answer) else probe.describe(answer)
    probe.judge("declare-late", not _is_ready(answer), f"after {waited:.1f} s: {evidence}")


@scenario("order")
def early_message(probe: Probe) -> Script[None]:
    """Send a message before the declare."""
    yield from probe.upgrade()
    probe.send("tool.update", add=[TOOL])
    yield from _fatal_error(probe, "order", Code.OUT_OF_ORDER, (yield from probe.expect()))


@scenario("malformed")
def not_json(probe: Probe) -> Script[None]:
    """Send one word of plain text."""
    yield from open_session(probe)
    probe.send_text(b"hello")
    yield from _fatal_error(probe, "malformed", Code.MALFORMED, (yield from probe.expect()))


@scenario("tool-update", "unknown-type", "unknown-call")
def harmless_messages(probe: Probe) -> Script[None]:
    """Send three messages that a session should outlive."""
    yield from open_session(probe, tool=True)
    for rule, type, fields in (
        ("tool-update", "tool.update", {"add": [TOOL], "remove": [TOOL_NAME]}),
        ("unknown-type", "x.jac-proto.check", {}),
    ):
        probe.send(type, **fields)
        answer = yield from probe.expect(seconds=_QUIET)
        probe.judge(rule, not (answer or probe.socket.closed), probe.describe(answer))
    probe.send("tool.output", call_id="call_that_was_never_made", output=None)
    answer = yield from probe.expect()
    probe.judge("unknown-call", is_error(answer, Code.NOT_POSSIBLE), probe.describe(answer))


@scenario("session-resume")
def cut_session(probe: Probe) -> Script[None]:
    """Exchange one message each way, and drop the connection."""
    ready = yield from open_session(probe, resume=True)
    require_cap(ready, CAP_RESUME)
    if not (isinstance(token := ready.get("resume_token"), str) and token):
        probe.judge("session-resume", False, "session.ready has no resume_token")
        return
    # An error is the one answer that costs no run of the model.
    probe.send("tool.output", call_id="call_that_was_never_made", output=None)
    error = yield from probe.expect()
    if not error or probe.socket.closed:
        raise Skip(f"the server left no message to send again: {probe.describe(None)}")
    probe.target.notes["session"] = token, error
    probe.cut = True


@scenario("session-resume")
def resumed_session(probe: Probe) -> Script[None]:
    """Ask for the session of `cut_session`, as if its error had been lost on the way."""
    if "session" not in probe.target.notes:
        raise Skip("no session was interrupted")
    token, error = probe.target.notes["session"]
    yield from probe.upgrade()
    probe.send("session.resume", resume_token=token, received=0, attempt=1)
    answer = yield from probe.expect("session.resumed")
    probe.declared = answer.get("type") == "session.resumed"
    if not (probe.declared and answer.get("received") == 1):
        probe.judge("session-resume", False, f"after 1 message each way: {probe.describe(answer)}")
        return
    again = yield from probe.expect()
    outcome = "the missed message" if again == error else probe.describe(again)
    probe.judge("session-resume", again == error, f"session.resumed, then {outcome}")


@scenario("end")
def ending(probe: Probe) -> Script[None]:
    """End a session. The guide does not say who closes first, so either order will do."""
    yield from open_session(probe, "medium")
    probe.send("session.end")
    who = "the server closed first"
    if not (yield from probe.wait_closed(_QUIET)):
        who = "we closed first"
        probe.socket.close(1000, "", probe.now)
        yield from probe.wait_closed()
    came = probe.socket.peer_close_code is not None
    probe.judge("end", came, f"{who}: {probe.describe(None)}")

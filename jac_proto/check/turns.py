"""The scenarios that run the model. A service may charge for them, so each question is short."""

import attrs

from jac_proto.check.probe import (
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
from jac_proto.check.sessions import TOOL_NAME, open_session, require_cap
from jac_proto.wire.codes import CAP_CANCEL, Code

_QUESTION = "Say OK."
_ROUNDS = 8
# This is a command to the echo model, with an argument that asks a real model to do the same.
_LOOP = (
    f'/loop {_ROUNDS + 1} {TOOL_NAME} {{"task": "Call {TOOL_NAME} once, wait for its output,'
    f' and repeat, {_ROUNDS + 1} times in all. Write no text."}}'
)
_MODEL_PATIENCE = 10.0
# Calls that come within this many seconds, with no output between them, are one round.
_ROUND_GAP = 0.1
_TURN_MESSAGES = ("assistant.chunk", "tool.call", "assistant.done")


@attrs.define
class _Transcript:
    """All that one turn brought. `last` is its done or error, or empty if it just stopped."""

    chunks: list[Json] = attrs.Factory(list)
    calls: int = 0
    rounds: int = 0
    last: Json = attrs.Factory(dict)

    @property
    def done(self) -> bool:
        return self.last.get("type") == "assistant.done"

    def positions_of(self, part: str) -> list[int]:
        """Return the positions of the chunks whose delta has `part`."""
        return [index for index, chunk in enumerate(self.chunks) if dig(chunk, "delta", part)]


def _read_turn(probe: Probe) -> Script[_Transcript]:
    """Read a turn to its end, and answer its tool calls up to the guide's depth."""
    turn = _Transcript()
    waiting: list[Json] = []
    while True:
        seconds = _ROUND_GAP if waiting else _MODEL_PATIENCE
        message = yield from probe.expect(*_TURN_MESSAGES, seconds=seconds)
        if (type := message.get("type")) == "assistant.chunk":
            turn.chunks.append(message)
        elif type == "tool.call":
            _judge_call(probe, message)
            waiting.append(message)
        elif message or not waiting or probe.socket.closed:
            turn.last = message
            return turn
        else:
            turn.rounds += 1
            if turn.rounds > _ROUNDS:
                return turn
            for call in waiting:
                turn.calls += 1
                probe.send("tool.output", call_id=call["call_id"], output={"count": turn.calls})
            waiting = []


def _judge_call(probe: Probe, call: Json) -> None:
    kinds = {"call_id": str, "name": str, "arguments": dict}
    wrong = [name for name, kind in kinds.items() if not isinstance(call.get(name), kind)]
    evidence = probe.describe(call) if wrong else f"call_id {probe.quote(call['call_id'])}"
    if not probe.judge("tool-call", not wrong, evidence):
        raise Skip("a tool.call could not be answered")


def _ask(probe: Probe) -> Script[_Transcript]:
    """Run one turn and judge it. Skip the scenario unless it ends in `assistant.done`."""
    probe.send("user.message", content=_QUESTION)
    turn = yield from _read_turn(probe)
    if not turn.done:
        # An error may be due to the account, and silence before the answer to a slow model. Only
        # silence after the answer breaks the rule.
        if not turn.last and turn.positions_of("content"):
            probe.judge("done", False, f"after the answer, {probe.describe(None)}")
        raise Skip(f"the turn did not finish: {probe.describe(turn.last)}")
    _judge_chunks(probe, turn)
    usage, total = turn.last.get("usage"), turn.last.get("session_usage")
    counts = dig(usage, "input_tokens"), dig(usage, "output_tokens"), dig(total, "total_tokens")
    evidence = f"usage {probe.quote(usage)}, session_usage {probe.quote(total)}"
    probe.judge("done", all(map(is_count, counts)), evidence)
    if turn.positions_of("thinking"):
        tokens = search(turn.last, "thinking_tokens")
        probe.judge(
            "thinking-tokens", tokens, f"thinking came; thinking_tokens {probe.quote(tokens)}"
        )
    else:
        probe.skip("thinking-tokens", "the model showed no thinking")
    return turn


def _judge_chunks(probe: Probe, turn: _Transcript) -> None:
    for chunk in turn.chunks:
        if not (is_count(chunk.get("seq")) and isinstance(chunk.get("delta"), dict)):
            probe.judge("chunks", False, probe.describe(chunk))
            return probe.skip("seq", "a chunk is malformed")
    if pieces := len(turn.positions_of("content")):
        probe.judge("chunks", True, f"{pieces} with content")
    elif turn.last.get("content") or dig(turn.last, "message", "content"):
        probe.judge("chunks", False, "the answer came whole, in assistant.done")
    else:
        probe.skip("chunks", "the model gave no answer")
    if numbers := [chunk["seq"] for chunk in turn.chunks]:
        probe.judge("seq", numbers == list(range(1, len(numbers) + 1)), probe.quote(numbers))
    else:
        probe.skip("seq", "no chunk came")


@scenario("chunks", "done", "seq", "total-tokens", "expose-always", "thinking-tokens")
def two_turns(probe: Probe) -> Script[None]:
    """Ask twice with the thinking shown."""
    yield from open_session(probe, "low", "always")
    first = yield from _ask(probe)
    shown, counted = len(first.positions_of("thinking")), search(first.last, "thinking_tokens")
    if shown or counted:
        probe.judge("expose-always", shown, f"{shown} with thinking, for {counted or 0} tokens")
    else:
        probe.skip("expose-always", "the model did not think")
    second = yield from _ask(probe)
    parts = [
        dig(turn.last, "usage", name)
        for turn in (first, second)
        for name in ("input_tokens", "output_tokens")
    ]
    total = dig(second.last, "session_usage", "total_tokens")
    if not all(map(is_count, [*parts, total])):
        raise Skip("assistant.done lacks a count")
    evidence = f"{total} after {' + '.join(map(str, parts))}"
    probe.judge("total-tokens", total == sum(parts), evidence)


@scenario("expose-never")
def hidden_thinking(probe: Probe) -> Script[None]:
    """Ask with the thinking withheld."""
    yield from open_session(probe, "low", "never")
    turn = yield from _ask(probe)
    shown, counted = len(turn.positions_of("thinking")), search(turn.last, "thinking_tokens")
    if not (shown or counted):
        raise Skip("the model did not think")
    probe.judge("expose-never", not shown, f"{shown} with thinking, for {counted or 0} tokens")


@scenario("expose-on-done")
def deferred_thinking(probe: Probe) -> Script[None]:
    """Ask with the thinking kept for the end."""
    yield from open_session(probe, "low", "on_done")
    turn = yield from _ask(probe)
    thinking, content = turn.positions_of("thinking"), turn.positions_of("content")
    if not (thinking and content):
        raise Skip("the chunks did not hold both thinking and an answer")
    evidence = f"the answer ends in chunk {content[-1] + 1}, thinking starts in {thinking[0] + 1}"
    probe.judge("expose-on-done", thinking[0] >= content[-1], evidence)


@scenario("tool-call", "tool-output", "tool-depth")
def tool_loop(probe: Probe) -> Script[None]:
    """Ask for one round of tools more than the guide allows."""
    yield from open_session(probe, tool=True)
    probe.send("user.message", content=_LOOP)
    turn = yield from _read_turn(probe)
    ending = "assistant.done" if turn.done else probe.describe(turn.last)
    if not turn.rounds:
        raise Skip(f"the model called no tool: {ending}")
    stopped = is_error(turn.last, Code.TOOL_LOOP_TOO_DEEP)
    if turn.rounds > 1 or turn.done or stopped:
        probe.judge("tool-output", True, f"it went on after {turn.calls} outputs")
    elif not turn.last:
        probe.judge("tool-output", False, f"after the output, {ending}")
    evidence = f"after {turn.rounds} rounds: {ending}"
    if turn.rounds > _ROUNDS:
        probe.judge("tool-depth", False, f"round {turn.rounds} came")
    elif stopped or (turn.rounds == _ROUNDS and turn.last and not turn.done):
        # The guide does not say whether depth counts rounds or calls.
        probe.judge("tool-depth", stopped and turn.calls >= _ROUNDS, evidence)
    else:
        raise Skip(f"the loop ended {evidence}")


@scenario("cancel")
def cancelled_turn(probe: Probe) -> Script[None]:
    """Cancel a turn that cannot end by itself if the model calls its tool."""
    require_cap((yield from open_session(probe, tool=True)), CAP_CANCEL)
    probe.send("user.message", content=_LOOP)
    message = yield from probe.expect("tool.call", "assistant.done", seconds=_MODEL_PATIENCE)
    if message.get("type") != "tool.call":
        raise Skip("the model called no tool, so no turn stayed open")
    probe.send("turn.cancel")
    message = yield from probe.expect("assistant.done")
    done = message.get("type") == "assistant.done"
    reason = f"finish_reason {probe.quote(message.get('finish_reason'))}"
    probe.judge("cancel", done, reason if done else probe.describe(message))

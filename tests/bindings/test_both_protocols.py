"""The same models, outputs, limits and cancellations have the same outcome over both protocols."""

import contextlib
import enum
import signal
import sys
import threading
import time

import attrs
import pytest

from jac_bindings.threads import Responses, connect, serve
from jac_proto.errors import JacError, ModelError
from jac_proto.limits import Limits
from jac_proto.model import Finish, Memo, Thinking, ToolCall, ToolResult, Usage
from jac_proto.responses import ResponseRefused, RetryPolicy, TextDelta
from tests.bindings.runtimes import leftovers
from tests.responses.support import USAGE, call, said


@attrs.define
class Outcome:
    text: str = ""
    thinking: str = ""
    ran: list = attrs.Factory(list)
    usage: Usage = attrs.Factory(Usage)
    finish: str = "stop"


class Jac:
    def __init__(self, stack, server, tools):
        self.session = connect(server.ws_url, api_key=server.key, tools=tools, expose="always")
        stack.enter_context(self.session)

    def ask(self, text):
        self.turn = self.session.ask(text)
        return (piece for event in self.turn if (piece := getattr(event, "content", None)))

    def outcome(self):
        result = self.turn.result()
        return Outcome(result.text, result.thinking, [], result.usage, result.finish_reason)

    def cancel(self):
        self.turn.cancel()


class Http:
    websocket = False

    def __init__(self, stack, server, tools):
        self.tools, never = tools, RetryPolicy(retries=0)
        self.client = Responses(
            server.url, api_key=server.key, retry=never, websocket=self.websocket
        )
        stack.enter_context(self.client)

    def ask(self, text):
        self.run = self.client.run(input=text, tools=self.tools, reasoning={"summary": "auto"})
        return (event.delta for event in self.run if isinstance(event, TextDelta))

    def outcome(self):
        response = self.run.result()
        finish = {None: "stop", "max_output_tokens": "length"}[response.incomplete_reason]
        return Outcome(response.text, response.reasoning, [], self.run.usage, finish)

    def cancel(self):
        self.run.close()


class WebSocket(Http):
    websocket = True


@pytest.fixture(params=[Jac, Http, WebSocket], ids=lambda way: way.__name__)
def talk(request):
    """Serves a model, and gives a client that has the tool `note`."""

    def start(model, **limits):
        def note(word: str = "") -> str:
            client.ran.append(word)
            return "noted"

        server = stack.enter_context(serve(model, port=0, limits=Limits(**limits)))
        client = request.param(stack, server, [note])
        client.ran = []
        return client

    with leftovers(), contextlib.ExitStack() as stack:
        yield start


def script(*outputs):
    """Yields or raises `outputs`. After a round of tools it says `done`."""

    def model(request):
        for output in ["done"] if isinstance(request.conversation[-1], ToolResult) else outputs:
            if isinstance(output, BaseException):
                raise output
            yield output

    return model


def outcome(client, text="q"):
    pieces = list(client.ask(text))
    result = attrs.evolve(client.outcome(), ran=client.ran)
    assert "".join(pieces) == result.text
    return result


NOTE = ToolCall("note", {"word": "a"})
ENDING = {"type": "response.completed", "response": {"output": [said("hi")], "usage": USAGE}}
CASES = {
    "nothing": ([], Outcome()),
    "text": (["a", "", "侏", enum.StrEnum("Word", {"B": "b"}).B], Outcome("a侏b")),
    "thinking": ([Thinking("h"), Thinking("m"), "a"], Outcome("a", "hm")),
    "cut emoji": (["a\ud83e", "\udd96"], Outcome("a🦖")),
    "cut emoji in thinking": ([Thinking("\ud83e"), Thinking("\udd96")], Outcome("", "🦖")),
    "half an emoji": (["\udd96", "a", "\ud83e"], Outcome("\ufffda\ufffd")),
    "usage": ([Usage(1, 2, 1), "a", Usage(3, 4)], Outcome("a", usage=Usage(4, 6, 1))),
    "memo": (["a", Memo({"k": 1}), "b"], Outcome("ab")),
    "call": ([NOTE], Outcome("done", ran=["a"])),
    "stop": ([NOTE, Finish("stop")], Outcome("done", ran=["a"])),
    "tool_calls": ([NOTE, Finish("tool_calls")], Outcome("done", ran=["a"])),
    "tool_calls with none": (["a", Finish("tool_calls")], Outcome("a")),
    "length": (["a", NOTE, Finish("length")], Outcome("a", finish="length")),
    "same id twice": ([ToolCall("note", {}, "c")] * 2, Outcome("done", ran=["", ""])),
    "unknown tool": ([ToolCall("other")], Outcome("done")),
    "item": ([said("hi")], Outcome("hi")),
    "call as an item": ([call("note", '{"word": "a"}')], Outcome("done", ran=["a"])),
    "event": ([ENDING], Outcome("hi", usage=Usage(12, 356))),
}


@pytest.mark.parametrize(("outputs", "expected"), CASES.values(), ids=CASES)
def test_outputs(talk, outputs, expected):
    assert outcome(talk(script(*outputs))) == expected


def test_a_content_filter_runs_no_call(talk):
    client = talk(script("a", NOTE, Finish("content_filter")))
    with contextlib.suppress(ResponseRefused):  # The Responses client raises for it.
        assert outcome(client).finish == "content_filter"
    assert not client.ran


FAILURES = {
    "its own words": (ModelError("out of fossils"), "out of fossils"),
    "odd fields": (ModelError("odd\ud83e", status="x", code=object(), retry_after=-1), "odd"),
    "a crash": (RuntimeError("a secret"), "the model failed"),
    "bytes": (b"x", "the model failed"),
    "a fraction of a token": (Usage(2.5, 3), "the model failed"),
    "NaN": (ToolCall("note", {"word": float("nan")}), "the model failed"),
    "an unknown reason": (Finish("tired"), "the model failed"),
    "JSON with no type": ({"text": "hi"}, "the model failed"),
    "an error event": ({"type": "error", "message": "later"}, "later"),
}


@pytest.mark.parametrize(("output", "words"), FAILURES.values(), ids=FAILURES)
def test_a_failure_keeps_the_text_so_far_and_runs_no_call(talk, output, words):
    client = talk(script("so far", NOTE, output))
    for _ in range(2):  # The client can go on.
        with pytest.raises(JacError, match=words) as caught:
            outcome(client)
        assert (caught.value.partial.text, client.ran) == ("so far", [])
        assert "secret" not in str(caught.value)


def test_a_models_code_reaches_the_client(talk):
    with pytest.raises(JacError) as caught:
        outcome(talk(script(ModelError("no", status=429, code="slow_down"))))
    assert getattr(caught.value, "model_code", caught.value.code) == "slow_down"


@pytest.mark.parametrize("character", ["a", "侏", "🦖"])
def test_a_conversation_is_measured_alike(talk, character):
    width = {"a": 1, "侏": 2, "🦖": 4}[character]
    client = talk(script("ok"), max_conversation_size=100_000)
    with pytest.raises(JacError, match="max_conversation_size"):
        outcome(client, character * (101_000 // width))
    assert outcome(client, character * (95_000 // width)).text == "ok"


@pytest.mark.parametrize("limit", ["max_output_size", "max_conversation_size"])
@pytest.mark.parametrize("output", ["侏" * 100, Memo({"k": "x" * 100})], ids=["text", "memo"])
def test_a_model_that_never_ends_is_stopped(talk, limit, output):
    with pytest.raises(JacError, match=limit):
        outcome(talk(script(*[output] * 2000), **{limit: 100_000}))


def test_calls_are_bounded(talk):
    assert outcome(talk(script(NOTE, NOTE), max_tools=2)).ran == ["a", "a"]
    client = talk(script(NOTE, NOTE, NOTE), max_tools=2)
    with pytest.raises(JacError, match="max_tools"):
        outcome(client)
    assert not client.ran


def test_cancelling_stops_the_model_and_runs_no_call(talk):
    stopped = threading.Event()

    def model(request):
        if request.message.text == "next":
            yield "fine"
            return
        try:
            yield NOTE
            while True:
                yield "on "
        finally:
            stopped.set()

    client = talk(model)
    next(pieces := client.ask("go"))
    client.cancel()
    assert stopped.wait(20)
    pieces.close()
    assert outcome(client, "next") == Outcome("fine")


def test_ctrl_c_interrupts_the_wait_for_a_silent_model(talk):
    interrupted, gave_up = threading.Event(), threading.Event()

    def model(request):
        time.sleep(0.1)  # The client settles into its wait.
        if sys.platform == "win32":  # Windows runs a signal's handler on a thread of its own.
            signal.raise_signal(signal.SIGINT)
        else:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if not interrupted.wait(10):
            gave_up.set()
        yield "late"

    client = talk(model)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # `pytest &` has none.
    with pytest.raises(KeyboardInterrupt):
        outcome(client)
    signal.signal(signal.SIGINT, handler)
    interrupted.set()
    assert not gave_up.is_set()

"""The same models, outputs, limits and cancellations have the same outcome over both protocols."""

import contextlib
import enum
import json
import signal
import sys
import threading
import time

import attrs
import pytest

from jac_bindings.models import Upstream
from jac_bindings.threads import Responses, connect, serve
from jac_proto.errors import JacError, ModelError
from jac_proto.limits import Limits
from jac_proto.model import Finish, Memo, Message, Thinking, ToolCall, ToolResult, Usage
from jac_proto.responses import Response, ResponseRefused, RetryPolicy, TextDelta
from tests.bindings.runtimes import leftovers
from tests.responses.support import USAGE, call, said


@attrs.define
class Outcome:
    text: str = ""
    thinking: str = ""
    ran: list = attrs.Factory(list)
    usage: Usage = attrs.Factory(Usage)
    finish: str = "stop"
    calls: list = attrs.field()
    """The name of each call that the client was sent, whether or not it ran."""

    @calls.default
    def _those_that_ran(self):
        return ["note"] * len(self.ran)


class Jac:
    def __init__(self, stack, server, tools):
        thinking = {"effort": "low", "expose": "always"}
        self.session = connect(server.ws_url, api_key=server.key, tools=tools, **thinking)
        stack.enter_context(self.session)

    def ask(self, text):
        self.turn = self.session.ask(text)
        return self.pieces(self.turn)

    def pieces(self, events):
        for event in events:
            if isinstance(event, ToolCall):
                self.calls.append(event.name)
            elif piece := getattr(event, "content", None):
                yield piece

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
        self.text = ""
        return self.pieces(self.run)

    def pieces(self, events):
        with contextlib.suppress(ResponseRefused):  # `outcome` meets it again.
            for event in events:
                if isinstance(event, TextDelta):
                    self.text += event.delta
                    yield event.delta
                elif getattr(event, "type", None) == "response.output_item.added":
                    calls = Response(output=[event.item]).calls
                    self.calls += [each.parse().name for each in calls]

    def outcome(self):
        try:
            response = self.run.result()
        except ResponseRefused as error:  # This client raises for a content filter.
            response = error.partial
        reason = response.incomplete_reason
        finish = {None: "stop", "max_output_tokens": "length"}.get(reason, reason)
        # A JAC result holds the text of every round, and a response only that of the last.
        assert self.text.endswith(response.text)
        return Outcome(self.text, response.reasoning, [], self.run.usage, finish)

    def cancel(self):
        self.run.close()


class WebSocket(Http):
    websocket = True


@pytest.fixture(params=[Jac, Http, WebSocket], ids=lambda way: way.__name__)
def talk(request):
    """Serves a model, perhaps behind a gateway, and gives a client that has the tool `note`."""

    def start(model, gateway=False, **limits):
        def note(word: str = "") -> str:
            client.ran.append(word)
            return CSV if word == "table" else "noted"

        server = stack.enter_context(serve(model, port=0, limits=Limits(**limits)))
        if gateway:
            upstream = Upstream(server.url, "m", server.key, retry=RetryPolicy(retries=0))
            server = stack.enter_context(serve(upstream, port=0, limits=Limits(**limits)))
        client = request.param(stack, server, [note])
        client.ran, client.calls = [], []
        return client

    with leftovers(), contextlib.ExitStack() as stack:
        yield start


def script(*outputs):
    """Yields or raises `outputs`. After a round of tools it says `done`."""

    def model(request):
        model.conversations.append(request.conversation)
        for output in ["done"] if isinstance(request.conversation[-1], ToolResult) else outputs:
            if isinstance(output, BaseException):
                raise output
            yield output

    model.conversations = []
    return model


def outcome(client, text="q"):
    pieces = list(client.ask(text))
    result = attrs.evolve(client.outcome(), ran=client.ran, calls=client.calls)
    assert "".join(pieces) == result.text
    return result


NOTE = ToolCall("note", {"word": "a"})
ENDING = {"type": "response.completed", "response": {"output": [said("hi")], "usage": USAGE}}
NOTE_ITEM = call("note", '{"word": "b"}')
CUT_ENDING = {
    "type": "response.incomplete",
    "response": {"output": [said("a")], "incomplete_details": {"reason": "max_output_tokens"}},
}
LENGTH, FILTER = Finish("length"), Finish("content_filter")


def response(*output):
    ending = {"type": "response.completed", "response": {"output": list(output)}}
    return [{"type": "response.created", "response": {}}, ending]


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
    "unknown tool": ([ToolCall("other")], Outcome("done", calls=["other"])),
    "item": ([said("hi")], Outcome("hi")),
    "call as an item": ([call("note", '{"word": "a"}')], Outcome("done", ran=["a"])),
    "event": ([ENDING], Outcome("hi", usage=Usage(12, 356))),
    "content filter": (["a", NOTE, FILTER], Outcome("a", finish="content_filter")),
    "length before the call": ([LENGTH, NOTE], Outcome(finish="length")),
    "length taken back": ([NOTE, LENGTH, Finish("stop")], Outcome("done", ran=["a"])),
    "text around a call": (["a", NOTE, "b"], Outcome("abdone", ran=["a"])),
    "emoji around a call": (["\ud83e", NOTE, "\udd96"], Outcome("🦖done", ran=["a"])),
    "item, then length": (["a", NOTE_ITEM, LENGTH], Outcome("a", finish="length")),
    "item, then filter": (["a", NOTE_ITEM, FILTER], Outcome("a", finish="content_filter")),
    "unfinished item, then length": (
        [call("note", '{"wo', status="incomplete"), LENGTH],
        Outcome(finish="length"),
    ),
    "items, then length": ([said("a"), NOTE_ITEM, LENGTH], Outcome("a", finish="length")),
    "same item twice": ([NOTE_ITEM] * 2, Outcome("done", ran=["b", "b"])),
    "call and item": ([NOTE_ITEM, NOTE], Outcome("done", ran=["a", "b"])),
    "item, then a response": ([NOTE_ITEM, *response(said("a"))], Outcome("adone", ran=["b"])),
    "item that a response lists": ([NOTE_ITEM, *response(NOTE_ITEM)], Outcome("done", ran=["b"])),
    "call, then a cut response": ([NOTE, CUT_ENDING], Outcome("a", finish="length")),
    "cut response, then a whole one": ([CUT_ENDING, *response(said("b"))], Outcome("ab")),
    "length, then a whole response": (
        [NOTE, LENGTH, *response(said("a"))],
        Outcome("a", finish="length"),
    ),
    "call in a namespace": (
        [NOTE_ITEM | {"namespace": "crm"}],
        Outcome("done", calls=["crm__note"]),
    ),
    "memo with any key": (["a", Memo({"responses": {"items": [], "answers": [1]}})], Outcome("a")),
    "memo with any fields": (["a", Memo({"items": [], "answers": [1]})], Outcome("a")),
}


@pytest.mark.parametrize("gateway", [False, True], ids=["direct", "gateway"])
@pytest.mark.parametrize(("outputs", "expected"), CASES.values(), ids=CASES)
def test_outputs(talk, outputs, expected, gateway):
    model = script(*outputs)
    assert outcome(talk(model, gateway)) == expected
    assert len(model.conversations) == (2 if expected.calls else 1)


@pytest.mark.parametrize("gateway", [False, True], ids=["direct", "gateway"])
def test_the_model_finds_its_calls_after_its_text_and_next_to_their_results(talk, gateway):
    first = ToolCall("note", {}, "c")
    model = script("a", first, "b")
    outcome(talk(model, gateway))
    expected = Message("assistant", ("ab",)), first, ToolResult("c", "noted")
    assert model.conversations[1][1:] == expected


@pytest.mark.parametrize("gateway", [False, True], ids=["direct", "gateway"])
def test_a_model_is_told_of_its_call_with_broken_arguments(talk, gateway):
    model = script(call("note", "{broken"))
    result = outcome(talk(model, gateway))
    assert (result.text, result.ran, len(model.conversations)) == ("done", [], 2)
    _, made, answer = [item for item in model.conversations[1] if not isinstance(item, Memo)]
    assert (made, answer.call_id) == (ToolCall("note", {}, "call_1"), "call_1")
    assert "{broken" in answer.output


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
def test_a_failure_keeps_the_text_so_far_and_sends_no_call(talk, output, words):
    client = talk(script("so far", NOTE, NOTE_ITEM, output))
    for _ in range(2):  # The client can go on.
        with pytest.raises(JacError, match=words) as caught:
            outcome(client)
        assert (caught.value.partial.text, client.calls, client.ran) == ("so far", [], [])
        assert "secret" not in str(caught.value)


@pytest.mark.parametrize(("output", "words"), FAILURES.values(), ids=FAILURES)
def test_a_failure_before_any_text_sends_no_call(talk, output, words):
    client = talk(script(NOTE, output))
    for _ in range(2):
        with pytest.raises(JacError, match=words):
            outcome(client)
    assert client.calls == []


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


CSV = "1,2,[3],{4}," * 133_333  # 1.6 MB, of which two thirds look like JSON's structure
WITH_CSV = {
    "arguments": [ToolCall("note", {"word": CSV})],
    "call item": [call("note", json.dumps({"word": CSV}))],
    "other item": [{"type": "web_search_call", "results": CSV}, NOTE],
    "message item": [said(CSV), NOTE],
    "memo": [Memo({"table": CSV}), NOTE],
    "tool output": [ToolCall("note", {"word": "table"})],
}


@pytest.mark.parametrize("gateway", [False, True], ids=["direct", "gateway"])
@pytest.mark.parametrize("outputs", WITH_CSV.values(), ids=WITH_CSV)
def test_commas_and_brackets_in_a_string_weigh_as_text(talk, outputs, gateway):
    # A JAC session keeps a relayed item twice: as it came, and in its plain form.
    limits = {"max_conversation_size": 3_400_000, "max_user_memory": 20_000_000}
    result = outcome(talk(script(*outputs), gateway, **limits))
    assert (result.text[-4:], len(result.ran)) == ("done", 1)


@pytest.mark.parametrize("limit", ["max_output_size", "max_conversation_size"])
@pytest.mark.parametrize("output", ["侏" * 100, Memo({"k": "x" * 100})], ids=["text", "memo"])
def test_a_model_that_never_ends_is_stopped(talk, limit, output):
    with pytest.raises(JacError, match=limit):
        outcome(talk(script(*[output] * 2000), **{limit: 100_000}))


@pytest.mark.parametrize("made", [NOTE, NOTE_ITEM], ids=["call", "item"])
def test_calls_are_bounded(talk, made):
    assert len(outcome(talk(script(made, made), max_tools=2)).ran) == 2
    client = talk(script(made, made, made), max_tools=2)
    with pytest.raises(JacError, match="max_tools"):
        outcome(client)
    assert not client.calls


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

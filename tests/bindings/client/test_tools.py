"""Tools in a JAC session."""

import contextlib
import contextvars
import threading

import pytest

from jac_bindings._driver.runtime.base import in_context, run_sync
from jac_bindings.models import echo
from jac_proto import (
    AssistantChunk,
    ConnectionLost,
    Limits,
    LocalProtocolError,
    MemoryInbox,
    Tool,
    ToolCall,
    ToolContext,
    ToolError,
    ToolResult,
    ToolSpec,
)
from tests.bindings.support import answer, talk


def calling(*calls):
    """A model that makes these calls in one round, and then repeats their results."""

    def model(request):
        if not isinstance(request.conversation[-1], ToolResult):
            yield from calls
        else:
            for result in request.conversation[-len(calls) :]:
                yield f"{'!' * result.is_error}{result.output};"

    return model


def half(number: int) -> float:
    return number / 2


async def test_each_call_gets_one_output_whatever_goes_wrong(rt):
    def fails():
        raise ToolError("no such era")

    tools = [
        half,
        fails,
        Tool(object, name="odd", parameters={}),
        Tool(lambda: "x" * 9999, name="big"),
    ]
    names = ["fails", "odd", "big", "missing"]
    model = calling(
        ToolCall("half", {"number": 3}), ToolCall("half", {"number": "x"}), *map(ToolCall, names)
    )
    async with talk(rt, model, tools=tools, limits=Limits(max_message_size=5000)) as session:
        good, *bad, _ = (await answer(session, "hi")).split(";")
    assert good == "1.5"
    causes = ["$.number", "no such era", "JSON cannot carry", "max_message_size", "no tool named"]
    for output, cause in zip(bad, causes, strict=True):
        assert output.startswith("!") and cause in output


async def test_a_rounds_tools_run_in_order(rt):
    steps = []

    def step(number: int):
        steps.append(("start", number))
        threading.Event().wait(0.02 / number)
        steps.append(("end", number))

    model = calling(*[ToolCall("step", {"number": number}) for number in (1, 2, 3)])
    async with talk(rt, model, tools=[step]) as session:
        await answer(session, "hi")
    assert steps == [(what, number) for number in (1, 2, 3) for what in ("start", "end")]


async def test_concurrent_tools_run_together(rt):
    barrier = threading.Barrier(3, timeout=20)
    meet = Tool(lambda: barrier.wait() >= 0, name="meet", concurrent=True)
    async with talk(rt, calling(*[ToolCall("meet")] * 3), tools=[meet]) as session:
        assert await answer(session, "hi") == "true;true;true;"


async def test_an_async_tool_runs_on_a_loop_and_is_refused_on_threads(rt):
    async def where(context: ToolContext) -> str:
        upload = await context.send_file(b"data", "made.txt")
        return f"{upload.file.name} {threading.current_thread().name}"

    if rt.blocking:
        with pytest.raises(LocalProtocolError, match="async tool where"):
            rt.connect("ws://127.0.0.1:9", tools=[where])
        return
    async with talk(rt, echo, {"files": MemoryInbox()}, tools=[where]) as session:
        assert await answer(session, "/call where") == f"made.txt {threading.current_thread().name}"


async def test_a_plain_tool_can_send_a_file(rt):
    def export(context: ToolContext) -> str:
        return context.send_file(b"a,b", "table.csv").file.name

    async with talk(rt, echo, {"files": (inbox := MemoryInbox())}, tools=[export]) as session:
        assert await answer(session, "/call export") == "table.csv"
    assert inbox.files[0].data == b"a,b"


async def test_cancelling_a_turn_flags_its_tool_and_drops_the_rest_of_the_round(rt):
    contexts, release = [], threading.Event()

    def slow(context: ToolContext):
        contexts.append(context)
        release.wait(30)

    async with talk(rt, calling(ToolCall("slow"), ToolCall("slow")), tools=[slow]) as session:
        turn = session.ask("hi")
        await rt.until(lambda: contexts)
        turn.cancel()
        assert (await turn.result()).finish_reason == "cancelled"
    release.set()
    assert [context.cancelled for context in contexts] == [True]


async def test_tools_can_be_added_replaced_and_removed(rt):
    def model(request):
        yield ",".join(f"{tool.name}:{tool.description}" for tool in request.tools)

    async with talk(rt, model, tools=[half]) as session:
        session.update_tools([Tool(half, description="new"), Tool(half, name="other")])
        assert await answer(session, "hi") == "half:new,other:"
        session.update_tools(remove=["half"])
        with pytest.raises(LocalProtocolError, match="no tool 'half'"):
            session.update_tools(remove=["other", "half"])
        assert await answer(session, "hi") == "other:"


async def test_an_async_function_behind_a_plain_wrapper_is_awaited_or_named_on_threads(rt):
    async def export(context):
        return (await context.send_file(b"data", "made.txt")).file.name

    def wrapper(context: ToolContext):
        return export(context)

    async with talk(rt, echo, {"files": MemoryInbox()}, tools=[wrapper]) as session:
        text = await answer(session, "/call wrapper")
    assert ("needs the asyncio or trio binding" if rt.blocking else "made.txt") in text


@pytest.mark.parametrize("moment", ["while the model replies", "in the round"])
async def test_a_call_is_run_by_the_tool_that_the_model_was_shown(rt, moment):
    asked, ran, go = threading.Event(), threading.Event(), threading.Event()

    def version(name):
        def tool():
            ran.set()
            go.wait(20)
            return name

        return Tool(tool, name="which", description=name)

    def model(request):
        results = [item.output for item in request.conversation if isinstance(item, ToolResult)]
        asked.set()
        if moment == "while the model replies":
            go.wait(20)
        yield request.tools[0].description + " "
        yield from [ToolCall("which"), ToolCall("which")] if len(results) < 4 else results

    async with talk(rt, model, tools=[version("old")]) as session:
        turn = session.ask("hi")
        await rt.until((ran if moment == "in the round" else asked).is_set)
        session.update_tools([version("new")])
        go.set()
        assert (await turn.result()).text == "old new new oldoldnewnew"


async def test_the_caller_answers_the_calls_to_a_spec_beside_tools_that_run(rt):
    go = threading.Event()
    tools = [ToolSpec("ask"), Tool(lambda: go.wait(20), name="wait")]
    model = calling(ToolCall("wait"), ToolCall("ask"), ToolCall("ask"))
    async with talk(rt, model, tools=tools) as session:
        turn, failed = session.ask("hi"), False
        async for event in turn:
            if isinstance(event, ToolCall) and event.name == "wait":
                with pytest.raises(LocalProtocolError, match="answers calls to wait itself"):
                    session.send_tool_output(event.call_id, "forged")
            elif isinstance(event, ToolCall):
                session.send_tool_output(event.call_id, {"era": 1}, is_error=failed)
                failed = True
                go.set()
        assert (await turn.result()).text == 'true;{"era":1};!{"era":1};'


@pytest.mark.parametrize("pause", [0, 0.05])
async def test_a_result_that_skips_the_callers_call_raises_and_the_session_goes_on(rt, pause):
    async with talk(rt, echo, tools=[ToolSpec("ask")]) as session:
        turn = session.ask("/call ask")
        await rt.sleep(pause)
        with pytest.raises(LocalProtocolError, match="skipped a call to ask"):
            await turn.result()
        assert await answer(session, "hi") == "hi"


async def test_a_call_that_is_approved_after_its_turn_was_cancelled_does_not_run(rt):
    asked, release, answered, ran = threading.Event(), threading.Event(), threading.Event(), []

    def approve(call):
        asked.set()
        release.wait(20)
        answered.set()
        return True

    tools = [Tool(lambda: ran.append(1), name="pay")]
    async with talk(rt, echo, tools=tools, approve=approve) as session:
        turn = session.ask("/call pay")
        await rt.until(asked.is_set)
        turn.cancel()
        await turn.result()
        release.set()
        await rt.until(answered.is_set)
        assert await answer(session, "hi") == "hi"
    assert not ran


async def test_one_string_is_never_read_as_a_list_of_letters(rt):
    async with talk(rt, tools=[ToolSpec("a"), ToolSpec("d"), ToolSpec("add")]) as session:
        with pytest.raises(LocalProtocolError, match="`remove` takes a list"):
            session.update_tools(remove="add")
        with pytest.raises(LocalProtocolError, match="as a list, not as 'add'"):
            session.update_tools(add="add")
        with pytest.raises(LocalProtocolError, match="`attachments` takes a list"):
            session.ask("hi", "notes.txt")
        session.update_tools(remove=["a", "d", "add"])


class Explained:
    """A model that explains its one call once it is let go, and an `approve` that takes notes."""

    def __init__(self):
        self.go, self.log = threading.Event(), []
        self.options = {"tools": [half], "approve": self.approve}

    def __call__(self, request):
        if request.message.text == "go" and not isinstance(request.conversation[-1], ToolResult):
            self.go.wait(20)
            yield from ["I will ", "halve it.", ToolCall("half", {"number": 3})]

    def approve(self, call):
        self.log.append("approve")
        return True


async def test_approve_is_asked_once_the_loop_has_taken_the_call(rt):
    async with talk(rt, model := Explained(), **model.options) as session:
        turn = session.ask("go")
        threading.Timer(0.02, model.go.set).start()
        async for event in turn:
            if isinstance(event, AssistantChunk):
                await rt.sleep(0.05)
                model.log.append(event.content)
            elif isinstance(event, ToolCall):
                await rt.until(lambda: "approve" in model.log, 5)
    assert "".join(model.log) == "I will halve it.approve"


@pytest.mark.parametrize("reader", ["none", "left", "result", "waits for another turn"])
async def test_nothing_but_a_running_loop_delays_approve(rt, reader):
    async with talk(rt, model := Explained(), **model.options) as session:
        turn = session.ask("go")
        if reader != "none":
            events = iter(turn._value) if rt.blocking else aiter(turn)
        model.go.set()
        await rt.sleep(0.05)
        if reader == "left":
            del events
        elif reader == "result":
            await turn.result()
        elif reader != "none":
            await session.ask("other", timeout=10).result()
        await rt.until(lambda: model.log, 5)


async def test_a_loop_that_changes_a_calls_event_does_not_change_the_call(rt):
    changed = threading.Event()
    tools = [half, Tool(lambda: changed.wait(20), name="wait")]
    model = calling(ToolCall("wait"), ToolCall("half", {"number": 3}))
    async with talk(rt, model, tools=tools) as session:
        async for event in (turn := session.ask("hi")):
            if isinstance(event, ToolCall) and event.name == "half":
                event.arguments["number"] = 900
                changed.set()
        assert (await turn.result()).text == "true;1.5;"


async def test_a_cancel_reaches_the_context_of_a_plain_approve(rt):
    contexts, release = [], threading.Event()

    def approve(call, context: ToolContext):
        contexts.append(context)
        return release.wait(20)

    async with talk(rt, tools=[half], approve=approve) as session:
        turn = session.ask('/call half {"number": 3}')
        await rt.until(lambda: contexts, 5)
        turn.cancel()
        release.set()
        assert contexts[0].cancelled


def as_tool(rt, function):
    """An async function, as the kind of function that this runtime can run."""
    return (lambda call=None: run_sync(function())) if rt.blocking else function


@pytest.mark.parametrize("role", ["tool", "approve"])
@pytest.mark.parametrize("wait", ["result", "loop", "its own turn", "through another session"])
async def test_a_tool_that_waits_for_its_own_session_is_told_at_once(rt, role, wait):
    errors, turns = [], []

    async def ask_again(call=None):
        try:
            if wait == "loop":
                async for _ in session.ask("inner"):
                    pass
            elif wait == "its own turn":
                await rt.until(lambda: turns)
                await turns[0].result()
            else:
                await session.ask("inner").result()
        except LocalProtocolError as error:
            errors.append(error)
        return True

    async def delegate(call=None):
        async with talk(rt, tools=[Tool(as_tool(rt, ask_again), name="ask")]) as other:
            await answer(other, "/call ask", timeout=5)
        return True

    function = as_tool(rt, delegate if wait == "through another session" else ask_again)
    options = {"approve": function} if role == "approve" else {}
    tool = Tool(function if role == "tool" else lambda: True, name="ask")
    async with talk(rt, tools=[tool], **options) as session:
        turns.append(session.ask("/call ask", timeout=5))
        assert (await turns[0].result()).text == "true"
        assert await answer(session, "next") == "next"
        assert "inner" not in str(session.history)
    assert len(errors) == 1 and "cannot wait for a turn of its own session" in str(errors[0])


async def test_a_tool_may_queue_a_turn_that_is_awaited_once_the_tool_has_returned(rt):
    queued = []

    async def queue():
        queued.append((session.ask('/call half {"number": 3}'), contextvars.copy_context()))

    async with talk(rt, tools=[half, Tool(as_tool(rt, queue), name="queue")]) as session:
        await answer(session, "/call queue")
        [(turn, context)] = queued  # A task that the tool started would have this context.
        assert (await in_context(context, answer(session, "hi"))) == "hi"
        assert (await turn.result()).text == "1.5"


async def test_a_tool_can_close_its_own_session(rt):
    returned = []

    async def leave():
        await session.close()
        returned.append(True)

    tools = [Tool(as_tool(rt, leave), name="leave")]
    async with talk(rt, tools=tools, limits=Limits(close_timeout=30)) as session:
        with contextlib.suppress(ConnectionLost):
            await answer(session, "/loop 8 leave")
        await rt.until(lambda: returned and session.closed, 5)
    assert returned == [True]

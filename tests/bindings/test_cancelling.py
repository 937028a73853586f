"""Cancelling a wait stops the turn or the run, so that no tool starts afterwards."""

import asyncio
import dataclasses
import inspect
import random
import signal
import sys
import threading
from functools import partial

import anyio
import pytest

from jac_bindings._driver.runtime import threads
from jac_proto import Tool, ToolCall, ToolContext
from tests.bindings.support import KEY, answer, talk

on_asyncio = pytest.mark.parametrize("rt", ["asyncio"], indirect=True)
on_loops = pytest.mark.parametrize("rt", ["asyncio", "trio"], indirect=True)


async def cancel_when(rt, ready, function):
    """Run `function` until `ready()`, and then cancel it as a user of this runtime would.

    The exception is returned, because a program that keeps it also keeps the turn alive.
    """
    if rt.blocking:
        return await press_ctrl_c_when(ready, function)

    async def canceller():
        while not ready():
            await anyio.sleep(0.0005)
        group.cancel_scope.cancel()

    error = None
    async with anyio.create_task_group() as group:
        group.start_soon(canceller)
        try:
            await function()
        except anyio.get_cancelled_exc_class() as caught:
            error = caught
            raise
        group.cancel_scope.cancel()
    return error


async def press_ctrl_c_when(ready, function):
    """The signal counts only during a blocking wait. `test_ctrl_c.py` covers every other point."""
    if sys.platform == "win32":
        pytest.skip("needs pthread_kill")
    over = threading.Event()

    def on_signal(number, frame):
        if frame.f_code is threads._take.__code__ and not pressed:
            pressed.append(True)
            raise KeyboardInterrupt

    def press():
        while not (pressed or over.wait(0.0005)):
            if ready():
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    pressed, handler = [], signal.signal(signal.SIGINT, on_signal)
    (finger := threading.Thread(target=press)).start()
    try:
        await function()
    except KeyboardInterrupt as error:
        return error
    finally:
        over.set()
        finger.join()
        signal.signal(signal.SIGINT, handler)


async def read(turn):
    async for _ in turn:
        pass


async def result(turn):
    return await turn.result()


class Payments:
    """A tool whose first call lasts until it is released."""

    def __init__(self):
        self.contexts, self.release = [], threading.Event()

    def pay(self, context: ToolContext):
        self.contexts.append(context)
        self.release.wait(20)

    async def check_stopped(self, turn):
        assert [context.cancelled for context in self.contexts] == [True]
        self.release.set()
        assert (await turn.result()).finish_reason == "cancelled"
        assert len(self.contexts) == 1


@pytest.fixture
def payments():
    yield (payments := Payments())
    payments.release.set()


@pytest.mark.parametrize("wait", [result, read])
async def test_cancelling_a_wait_cancels_the_turn(rt, payments, wait):
    async with talk(rt, tools=[payments.pay]) as session:
        turn = session.ask("/loop 8 pay")
        assert await cancel_when(rt, lambda: payments.contexts, partial(wait, turn))
        await payments.check_stopped(turn)
        assert await answer(session, "next") == "next"


@pytest.mark.parametrize("wait", [result, read])
async def test_cancelling_the_wait_for_a_queued_turn_cancels_only_that_turn(rt, payments, wait):
    async with talk(rt, tools=[payments.pay]) as session:
        first, queued = session.ask("/call pay"), session.ask("/loop 8 pay")
        assert await cancel_when(rt, lambda: payments.contexts, partial(wait, queued))
        payments.release.set()
        assert (await first.result()).finish_reason == "stop"
        assert await answer(session, "next") == "next"
        assert len(payments.contexts) == 1


@on_loops
async def test_a_cancel_in_the_body_of_a_loop_cancels_the_turn(rt, payments):
    async def dawdle():
        async for _ in turn:
            await rt.sleep(20)

    async with talk(rt, tools=[payments.pay]) as session:
        turn = session.ask("/loop 8 pay")
        assert await cancel_when(rt, lambda: payments.contexts, dawdle)
        await payments.check_stopped(turn)


@on_loops
async def test_a_timeout_that_the_body_of_a_loop_handles_cancels_nothing(rt):
    paid = []
    async with talk(rt, tools=[Tool(lambda: paid.append(1), name="pay")]) as session:
        turn = session.ask("/loop 3 pay")
        async for _ in turn:
            with anyio.move_on_after(0):
                await rt.sleep(20)
            break
        assert (await turn.result()).finish_reason == "stop" and len(paid) == 3


async def wrapped(turn):
    async for event in turn:
        yield event


@on_asyncio
@pytest.mark.parametrize("hold", [aiter, wrapped])
@pytest.mark.parametrize("lives_on", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
async def test_no_tool_starts_once_the_task_of_a_held_loop_is_cancelled(
    rt, payments, hold, lives_on, is_async, monkeypatch
):
    async def dawdle():
        held.append(hold(turn))
        try:
            async for _ in held[0]:
                await rt.sleep(20)
        except asyncio.CancelledError:
            payments.release.set()
            if not lives_on:
                raise
            await rt.sleep(20)

    async def pay(context: ToolContext):
        await asyncio.to_thread(payments.pay, context)

    monkeypatch.setattr("jac_bindings._driver.client.jac_turns._CANCEL_GRACE", 0.05)
    async with talk(rt, tools=[pay if is_async else payments.pay]) as session:
        turn, held = session.ask("/loop 8 pay"), []
        task = asyncio.create_task(dawdle())
        await rt.until(lambda: payments.contexts)
        task.cancel()
        assert (await turn.result()).finish_reason == "cancelled"
        assert len(payments.contexts) == 1
        task.cancel()


@on_asyncio
async def test_approve_is_not_asked_once_the_task_of_a_held_loop_is_cancelled(rt, payments):
    async def dawdle():
        held.append(aiter(turn))
        async for event in held[0]:
            await rt.sleep(20 * isinstance(event, ToolCall))

    asked, held = [], []
    async with talk(rt, tools=[payments.pay], approve=lambda c: not asked.append(c)) as session:
        turn = session.ask("/loop 8 pay")
        task = asyncio.create_task(dawdle())
        await rt.until(lambda: payments.contexts)
        task.cancel()
        await asyncio.wait([task])
        payments.release.set()
        assert await answer(session, "next") == "next"
        assert ((await turn.result()).finish_reason, len(asked)) == ("cancelled", 1)


@on_asyncio
@pytest.mark.parametrize("withdrawn", [False, True])
async def test_a_tool_that_is_due_while_the_body_handles_a_cancel_still_runs(rt, withdrawn):
    paid = []

    async def loop():
        task = asyncio.current_task()
        async for _ in turn:
            if not paid[1:]:
                task.cancel()
                try:
                    await rt.sleep(20)
                except asyncio.CancelledError:
                    await rt.sleep(0.05)  # The next call comes during this clean-up.
                    if withdrawn:
                        task.uncancel()

    async with talk(rt, tools=[Tool(lambda: paid.append(1), name="pay")]) as session:
        turn = session.ask("/loop 3 pay")
        await asyncio.create_task(loop())
        assert (await turn.result()).finish_reason == "stop" and len(paid) == 3


async def test_leaving_a_turns_block_cancels_it(rt, payments):
    async with talk(rt, tools=[payments.pay]) as session:
        with pytest.raises(KeyboardInterrupt):
            async with session.ask("/loop 8 pay") as turn:
                async for _ in turn:
                    await rt.until(lambda: payments.contexts)
                    raise KeyboardInterrupt
        await payments.check_stopped(turn)


@on_asyncio
async def test_a_failing_sibling_in_a_task_group_cancels_the_turn(rt, payments):
    async def fail():
        await rt.until(lambda: payments.contexts)
        raise ValueError

    async with talk(rt, tools=[payments.pay]) as session:
        turn = session.ask("/loop 8 pay")
        with pytest.raises(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(turn.result())
                group.create_task(fail())
        await payments.check_stopped(turn)


@on_asyncio
async def test_a_task_that_is_cancelled_before_its_first_step_cancels_the_turn(rt):
    paid = []
    async with talk(rt, tools=[Tool(lambda: paid.append(1), name="pay")]) as session:
        turn = session.ask("/loop 8 pay")
        waiting = turn.result()
        assert inspect.iscoroutine(waiting)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(waiting, 0)
        assert (await turn.result()).cancelled and not paid


@on_asyncio
@pytest.mark.parametrize("wait", [result, read])
async def test_polling_a_shielded_task_lets_the_turn_run_on(rt, payments, wait):
    async with talk(rt, tools=[payments.pay]) as session:
        turn = session.ask("/loop 8 pay")
        task = asyncio.create_task(wait(turn))
        for _ in range(3):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(asyncio.shield(task), 0.005)
        payments.release.set()
        await task
        assert (await turn.result()).finish_reason == "stop" and len(payments.contexts) == 8


@dataclasses.dataclass
class Total:
    euros: int


@pytest.mark.parametrize("call", ["ask", "result", "run", "run's loop", "parse"])
async def test_no_tool_starts_after_a_cancel_at_a_random_moment(rt, call):
    """Each trial counts its progress in steps, and is cancelled at one that the seed picks."""
    chance, trials = random.Random(f"{rt.name} {call}"), []

    def model(request):
        if request.message.text == "next":
            yield "next"
            return
        steps = trials[int(request.message.text)]["steps"]
        for piece in ['{"euros"', ": ", "5}"]:
            steps.append("text")
            yield piece
        if request.tools and steps.count("text") < 12:
            yield from [ToolCall("pay"), ToolCall("pay")]
        else:
            hold.wait(20)  # So that no trial can end before it is cancelled.

    def has_reached(moment):
        return len(steps) >= moment

    def approve(call):
        steps.append("approve")
        return True

    async def pay_later():
        steps.append("pay")

    async def wait(number):
        if call in ("ask", "result"):
            turns.append(turn := session.ask(str(number)))
            await (read if call == "ask" else result)(turn)
        elif call == "parse":
            await client.parse(Total, input=str(number))
        else:
            kept.append(run := client.run(input=str(number), **options))
            await (result if call == "run" else read)(run)

    kept, turns = [], []
    async with rt.serve(model, keys=KEY) as server:
        for number in range(20):
            steps, hold = [], threading.Event()
            trials.append(trial := {"steps": steps})
            # The plain tool is written in C, so no thread can run between its start and its record.
            plain = partial(steps.append, "pay")
            pay = plain if rt.blocking or chance.random() < 0.5 else pay_later
            options = {
                "tools": [Tool(pay, name="pay", parameters={}, concurrent=chance.random() < 0.5)],
                "approve": chance.choice([None, approve]),
            }
            ready = partial(has_reached, chance.randrange(4 if call == "parse" else 19))
            async with (
                rt.connect(server.ws_url, api_key=KEY, **options) as session,
                rt.Responses(server.url, api_key=KEY, websocket=chance.random() < 0.5) as client,
            ):
                try:
                    kept.append(await cancel_when(rt, ready, partial(wait, number)))
                    trial["paid"] = steps.count("pay")
                finally:
                    hold.set()
                assert kept[-1], "the trial was not cancelled"
                if call in ("ask", "result"):
                    while turns:  # A turn that had not been cancelled would go on here.
                        await turns.pop().result()
                    assert await answer(session, "next") == "next"
                else:
                    assert (await client.create(input="next")).text == "next"
    assert [trial["steps"].count("pay") for trial in trials] == [trial["paid"] for trial in trials]
    assert call == "parse" or len({trial["paid"] for trial in trials}) > 1

"""The rules for tools that both protocols share, each run through both."""

import contextvars
import dataclasses
import json
import threading
from pathlib import Path

import pydantic
import pytest

from jac_bindings.models import Upstream, echo
from jac_proto import (
    Image,
    LocalProtocolError,
    SendFile,
    StoredFile,
    Tool,
    ToolCall,
    ToolContext,
    ToolError,
    ToolResult,
)
from jac_proto.responses import image_bytes
from tests.bindings.support import KEY

CHART = image_bytes(b"\x89PNG\r\n\x1a\n" + bytes(20))


@pytest.fixture(params=["jac", "responses"])
def converse(request, rt):
    """Runs one turn."""

    async def converse(model, **options):
        async with rt.serve(model, keys=KEY) as server:
            if request.param == "jac":
                async with rt.connect(server.ws_url, api_key=KEY, **options) as session:
                    await session.ask("hi").result()
            else:
                async with rt.Responses(server.url, api_key=KEY) as client:
                    await client.run(input="hi", **options).result()

    return converse


@pytest.fixture
def results(converse):
    """What a model sees after it has made these calls in one round."""

    async def results(calls, **options):
        seen = []

        def model(request):
            seen.extend(item for item in request.conversation if isinstance(item, ToolResult))
            yield from ["done"] if seen else calls

        await converse(model, **options)
        return seen

    return results


class Site(pydantic.BaseModel):
    name: str
    depth: int = pydantic.Field(gt=0)


async def test_pydantic_models_and_paths_go_in_and_out(results):
    def deepen(site: Site, log: Path, by: int = pydantic.Field(1, gt=0)):
        return {"sites": [Site(name=site.name, depth=site.depth + by)], "log": log.parent}

    given = {"site": '{"name": "a", "depth": "2"}', "log": "logs/a"}
    calls = [ToolCall("deepen", given), ToolCall("deepen", given | {"by": -1})]
    good, bad = await results(calls, tools=[deepen])
    assert json.loads(good.output) == {"sites": [{"name": "a", "depth": 3}], "log": "logs"}
    assert "greater than 0 - at `$.by`" in bad.output


async def test_the_model_sees_images_and_files_as_such(results, tmp_path):
    (path := tmp_path / "report.pdf").write_bytes(b"%PDF-1.7")
    holder = dataclasses.make_dataclass("Holder", ["chart", "count"])
    outputs = [
        CHART,
        ["Two finds:", CHART, SendFile(path)],
        SendFile(b"a,b", "table.csv"),
        {"best": holder(CHART, 2)},
        ({"count": 2}, CHART),
        StoredFile("kept.pdf", 8, "", path=path),
    ]
    calls = [ToolCall("give", {"n": n}) for n in range(len(outputs))]
    seen = await results(calls, tools=[Tool(lambda n: outputs[n], name="give")])
    shown = [
        [each.url if isinstance(each, Image) else (each.name, each.mime, each.data) for each in got]
        for got in (result.attachments for result in seen)
    ]
    assert list(zip((result.output for result in seen), shown, strict=True)) == [
        ("", [CHART.url]),
        ("Two finds:", [CHART.url, ("report.pdf", "application/pdf", b"%PDF-1.7")]),
        ("", [("table.csv", "text/csv", b"a,b")]),
        ('{"best":{"chart":"[attachment 1]","count":2}}', [CHART.url]),
        ('{"count":2}', [CHART.url]),
        ("", [("kept.pdf", "application/pdf", b"%PDF-1.7")]),
    ]


async def test_a_result_that_cannot_be_sent_is_an_error_for_the_model(results, tmp_path):
    (loop := []).append(loop)
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(33 * 2**20)
    outputs = {
        "needs a data:": Image("file:///chart.png"),
        "FileNotFoundError": SendFile(tmp_path / "missing"),
        "max_body_size": SendFile(tmp_path / "huge"),
        "need a name": SendFile(b"a"),
        "holds itself": loop,
    }
    calls = [ToolCall("give", {"cause": cause}) for cause in outputs]
    seen = await results(calls, tools=[Tool(lambda cause: outputs[cause], name="give")])
    for cause, result in zip(outputs, seen, strict=True):
        assert cause in result.output and not result.attachments


async def test_only_true_approves_and_the_model_is_told_of_a_refusal(results, caplog):
    verdicts = [True, False, 1, "yes", None, ToolError("not on Sundays"), KeyError("secret")]
    ran, asked = [], []

    def pay(n: int):
        ran.append(n)
        return "paid"

    def approve(call):
        asked.append(call.arguments["n"])
        if isinstance(verdict := verdicts[call.arguments["n"]], Exception):
            raise verdict
        return verdict

    calls = [ToolCall("pay", {"n": n}) for n in [*"0123456", "unfit"]]
    paid, *refused, own, failed, _ = await results(calls, tools=[pay], approve=approve)
    assert (ran, asked, paid.output) == ([0], list(range(7)), "paid")
    assert all("not approved" in result.output for result in refused)
    assert "not on Sundays" in own.output and "approval failed" in failed.output
    assert "secret" not in failed.output and "secret" in caplog.text


async def test_an_async_approve_is_awaited_or_runs_nothing_on_threads(rt, results):
    async def approve(call):
        return call.arguments["n"] == 1

    ran = []
    tools = [Tool(lambda n: ran.append(n), name="pay")]
    calls = [ToolCall("pay", {"n": n}) for n in (0, 1)]
    await results(calls, tools=tools, approve=lambda call: approve(call))
    if rt.blocking:
        with pytest.raises(LocalProtocolError, match="async `approve`"):
            await results(calls, tools=tools, approve=approve)
    else:
        await results(calls, tools=tools, approve=approve)
    assert ran == ([] if rt.blocking else [1, 1])


async def test_concurrent_tools_are_approved_one_at_a_time_and_then_run_together(results):
    barrier, desk = threading.Barrier(3, timeout=20), threading.Lock()

    def approve(call):
        if free := desk.acquire(blocking=False):
            threading.Event().wait(0.01)
            desk.release()
        return free

    meet = Tool(lambda: barrier.wait() >= 0, name="meet", concurrent=True)
    seen = await results([ToolCall("meet")] * 3, tools=[meet], approve=approve)
    assert [result.output for result in seen] == ["true"] * 3


async def test_a_tools_image_and_file_pass_through_the_gateway(rt, converse):
    seen = []

    def model(request):
        seen.extend(item for item in request.conversation if isinstance(item, ToolResult))
        yield "done" if seen else ToolCall("draw")

    draw = Tool(lambda: ["Here:", CHART, SendFile(b"%PDF-1.7", "a.pdf")], name="draw")
    async with rt.serve(model, keys=KEY) as upstream:
        await converse(Upstream(upstream.url, "any", api_key=KEY), tools=[draw])
    image, file = seen[0].attachments
    assert (seen[0].output, image.url, file.name, file.data) == (
        "Here:",
        CHART.url,
        "a.pdf",
        b"%PDF-1.7",
    )


async def test_an_exceptions_text_is_logged_and_stays_on_the_client(results, caplog):
    def fetch():
        raise OSError("cannot reach https://example.com/?key=secret")

    [result] = await results([ToolCall("fetch")], tools=[fetch])
    assert result.output.endswith("the tool failed with OSError") and "key=secret" in caplog.text


async def test_the_tool_gets_the_arguments_that_were_approved_and_they_are_checked_again(results):
    changes = [{"euros": 50}, {"euros": "40"}, {"euros": "many"}, {"tip": 1}]

    def pay(euros: int):
        return euros

    def approve(call):
        call.arguments.update(changes.pop(0))
        return True

    seen = await results([ToolCall("pay", {"euros": 900})] * 4, tools=[pay], approve=approve)
    assert [result.output for result in seen[:2]] == ["50", "40"]
    assert all("invalid arguments for pay" in result.output for result in seen[2:])


async def test_a_change_after_the_verdict_does_not_reach_the_tool(results):
    shown = []

    def pay(**arguments):
        shown[0].arguments["to"].append("mallory")
        return arguments["to"]

    [result] = await results(
        [ToolCall("pay", {"to": ["ann"]})],
        tools=[Tool(pay, parameters={})],
        approve=lambda call: shown.append(call) is None,
    )
    assert result.output == '["ann"]'


async def test_approve_may_take_a_context(results):
    def approve(call, context: ToolContext):
        return context.call_id == call.call_id and not context.cancelled

    tools = [Tool(lambda: "paid", name="pay")]
    assert (await results([ToolCall("pay")], tools=tools, approve=approve))[0].output == "paid"


USER = contextvars.ContextVar("user", default="nobody")


@pytest.mark.parametrize("protocol", ["jac", "responses"])
@pytest.mark.parametrize("kind", ["plain", "async", "hidden async"])
async def test_tools_and_approve_get_their_own_copy_of_the_askers_context(rt, protocol, kind):
    if rt.blocking and kind != "plain":
        pytest.skip("threads run no async function")
    seen = []

    def plain(call=None):
        seen.append(USER.get())
        USER.set("leaked")
        return True

    async def later(call=None):
        token = USER.set("mine")
        await rt.sleep(0)
        assert USER.get() == "mine"
        USER.reset(token)
        return plain()

    function = {"plain": plain, "async": later, "hidden async": lambda call=None: later()}[kind]
    options = {"tools": [Tool(function, name="who")], "approve": function}
    outside = USER.set("connect")
    async with (
        rt.serve(echo, keys=KEY) as server,
        rt.connect(server.ws_url, api_key=KEY, **options) as session,
        rt.Responses(server.url, api_key=KEY) as client,
    ):
        for user in "ann", "bob":
            USER.set(user)
            if protocol == "jac":
                turn = session.ask("/loop 2 who")
            else:
                turn = client.run(input="/loop 2 who", **options)
            USER.set("later")
            await turn.result()
    USER.reset(outside)
    assert seen == ["ann"] * 4 + ["bob"] * 4

"""The spans that `jac_bindings.otel` makes, as OpenTelemetry's own SDK exports them."""

import socket
from contextvars import copy_context

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from jac_bindings import otel
from jac_bindings._driver import spans
from jac_bindings.models import Upstream, echo
from jac_proto import HandshakeError, JacError, LocalProtocolError, ModelError, ModelRequest
from jac_proto.responses import StatusError
from tests.bindings.support import KEY, Endless, answer, talk

CALL = '/call look {"word": "classified"}'


class Trace:
    def __init__(self):
        self.provider, self.exporter = TracerProvider(), InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = self.provider.get_tracer("test")

    @property
    def spans(self):
        return self.exporter.get_finished_spans()

    def paths(self):
        """Each span's kind and name, after those of its ancestors."""
        by_id = {span.context.span_id: span for span in self.spans}

        def path(span):
            above = path(by_id[span.parent.span_id]) + " > " if span.parent else ""
            return f"{above}{span.kind.name.lower()} {span.name}"

        return sorted(map(path, self.spans))

    def tool(self):
        def look(word: str) -> str:
            with self.tracer.start_as_current_span("mine"):
                return word

        return look


@pytest.fixture
def trace():
    otel.instrument((trace := Trace()).provider)
    yield trace
    otel.uninstrument()
    assert "classified" not in "".join(span.to_json() for span in trace.spans)


async def test_one_trace_joins_a_turn_the_gateways_requests_and_a_tool(rt, trace):
    async with (
        rt.serve(echo, port=0, keys=KEY) as far,
        rt.serve(Upstream(far.url, "big", KEY), port=0, keys=KEY) as near,
        rt.connect(near.url, api_key=KEY, tools=[trace.tool()]) as session,
    ):
        result = await session.ask(CALL).result()
    turn = "client invoke_agent"
    assert trace.paths() == [
        turn,
        f"{turn} > internal execute_tool look",
        f"{turn} > internal execute_tool look > internal mine",
        *[f"{turn} > server chat"] * 2,
        *[f"{turn} > server chat > client chat big"] * 2,
        *[f"{turn} > server chat > client chat big > server chat big"] * 2,
    ]
    assert len({span.context.trace_id for span in trace.spans}) == 1
    assert all(span.status.is_ok for span in trace.spans)
    (facts,) = [span.attributes for span in trace.spans if not span.parent]
    assert facts["gen_ai.usage.output_tokens"] == result.usage.output_tokens > 0
    assert facts["jac.request.id"] == result.request_id
    assert facts["gen_ai.conversation.id"] == session.ready.session_id


@pytest.mark.parametrize("websocket", [False, True])
async def test_a_run_has_a_span_for_each_response_and_tool(rt, trace, websocket):
    async with (
        rt.serve(echo, port=0, keys=KEY) as server,
        rt.Responses(server.url, api_key=KEY, websocket=websocket) as client,
    ):
        with trace.tracer.start_as_current_span("app"):
            response = await client.run(model="m", input=CALL, tools=[trace.tool()]).result()
        await client.retrieve(response.id)
    run = "internal app > internal invoke_agent"
    assert trace.paths() == [
        "internal app",
        run,
        *[f"{run} > client chat m"] * 2,
        *[f"{run} > client chat m > server chat m"] * 2,
        f"{run} > internal execute_tool look",
        f"{run} > internal execute_tool look > internal mine",
    ]
    assert response.id in [span.attributes.get("gen_ai.response.id") for span in trace.spans]


async def test_a_failure_gives_its_type_and_not_its_text(rt, trace):
    def model(request):
        raise ModelError("classified", status=400)

    async with (
        rt.serve(model, port=0, keys=KEY) as server,
        rt.connect(server.url, api_key=KEY) as session,
        rt.Responses(server.url, api_key=KEY) as client,
    ):
        with pytest.raises(JacError):
            await answer(session, "hi")
        with pytest.raises(JacError):
            await client.create(input="hi")
    types = sorted(span.attributes["error.type"] for span in trace.spans if not span.status.is_ok)
    assert types == ["ModelError", "ModelError", "StatusError", "TurnError"]


async def test_work_that_is_given_up_still_ends_its_spans(rt, trace):
    async with (
        rt.serve(Endless(), port=0, keys=KEY) as server,
        rt.connect(server.url, api_key=KEY) as session,
        rt.Responses(server.url, api_key=KEY) as client,
    ):
        turn = session.ask("hi")
        async for _ in turn:
            break
        async with client.run(input="hi") as stream:
            async for _ in stream:
                break
    assert len(trace.paths()) == 5


async def test_nothing_is_made_once_it_is_off(rt, trace):
    otel.uninstrument()
    async with talk(rt) as session:
        assert await answer(session, "hi") == "hi"
    assert not trace.spans


async def test_turns_that_are_refused_or_still_queued_at_the_close_end_their_spans(rt, trace):
    async with (
        rt.serve(Endless(), port=0, keys=KEY) as server,
        rt.connect(server.url, api_key=KEY) as session,
    ):
        with pytest.raises(LocalProtocolError):
            session.ask("hi", request_id="not valid")
        turns = [session.ask("go") for _ in range(3)]
    assert trace.paths().count("client invoke_agent") == 1 + len(turns)


async def test_a_failed_request_has_its_error_and_its_id(rt, trace, tls):
    async with (
        rt.serve(echo, port=0, keys=KEY, ssl=tls[0]) as server,
        rt.Responses(server.url, api_key=KEY) as distrustful,
        rt.Responses(server.url, api_key=KEY, ssl=tls[1]) as client,
    ):
        with pytest.raises(HandshakeError):
            await distrustful.create(input="hi")
        with pytest.raises(StatusError) as failure:
            await client.create(input="hi", temperature="hot")
    first, second = [span.attributes for span in trace.spans]
    assert (first["error.type"], second["error.type"]) == ("HandshakeError", "StatusError")
    assert second["jac.request.id"] == failure.value.request_id


@pytest.mark.parametrize("hook", ["on_start", "on_end"])
async def test_a_processor_that_raises_fails_no_request(rt, trace, hook, caplog):
    setattr(faulty := SpanProcessor(), hook, lambda *args, **options: 1 / 0)
    trace.provider.add_span_processor(faulty)

    def look(word: str) -> str:
        return "found"

    async with (
        rt.serve(echo, port=0, keys=KEY) as server,
        rt.connect(server.url, api_key=KEY, tools=[look], reconnect=False) as session,
        rt.Responses(server.url, api_key=KEY) as client,
    ):
        assert "found" in (await session.ask(CALL, timeout=20).result()).text
        assert "found" in (await client.run(input=CALL, tools=[look], timeout=20).result()).text
    assert "ZeroDivisionError" in caplog.text
    caplog.clear()


def test_a_run_of_the_model_is_never_the_child_of_an_earlier_run(trace):
    """The task of one run starts the next that is queued, which so inherits its context."""
    request = ModelRequest(conversation=(), user="ann")

    def two_runs():
        (first := spans.tracer.reply(request)).enter()
        spans.tracer.reply(request).end()
        first.end()

    with trace.tracer.start_as_current_span("middleware"):
        copy_context().run(two_runs)
    assert trace.paths() == [
        "internal middleware",
        "internal middleware > server chat",
        "server chat",
    ]


@pytest.mark.parametrize("websocket", [False, True])
async def test_a_traceparent_is_no_credential(rt, trace, websocket):
    async with rt.serve(echo, port=0, keys=lambda key: "anyone") as server:

        def dial(host, port):
            return socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])))

        async with rt.Responses("http://model.test", dial=dial, websocket=websocket) as client:
            await client.create(input="hi")
    assert trace.paths() == ["client chat", "client chat > server chat"]

"""OpenTelemetry spans for turns, responses and tools. This needs the `otel` extra.

The names and attributes follow OpenTelemetry's conventions for generative AI. A span has ids, model
names and token counts, and never any content or an error's text.
"""

from contextvars import Context
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.trace import SpanKind, StatusCode, TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from jac_bindings._driver import spans
from jac_bindings._driver.runtime.base import log
from jac_proto._support.request_ids import TRACEPARENT
from jac_proto._transport.http.url import Url
from jac_proto.model import ModelRequest, ToolCall
from jac_proto.responses import Response, ResponseError
from jac_proto.responses.response import member
from jac_proto.session.client_turn import TurnResult

__all__ = ["instrument", "uninstrument"]

# The global propagator is not used, since it would also send baggage, which may be private.
_W3C = TraceContextTextMapPropagator()
_OURS = otel_context.create_key("jac-proto")  # This is set in a context that has a span of ours.
_LONGEST = 200  # Names and ids come from a peer, so they are cut to this many characters.


def instrument(provider: TracerProvider | None = None) -> None:
    """Make spans for every client and server in this process, and send `traceparent` with requests.

    Args:
        provider: Where the spans go. The default is OpenTelemetry's global provider.
    """
    spans.tracer = _Tracer(trace.get_tracer("jac-proto", tracer_provider=provider))


def uninstrument() -> None:
    """Start no more spans. Those that are open still end."""
    spans.tracer = None


class _Tracer:
    """The `spans.Tracer` for OpenTelemetry."""

    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer

    def turn(self, url: Url, model: str | None, session_id: str | None) -> "_Span":
        facts = _remote(url, model, "jac") | {"gen_ai.conversation.id": session_id}
        return self._start("invoke_agent", None, SpanKind.CLIENT, facts)

    def run(self, context: Context) -> "_Span":
        facts = {"gen_ai.provider.name": "openai"}
        return self._start("invoke_agent", None, SpanKind.INTERNAL, facts, _current(context))

    def response(self, url: Url, model: str | None, context: Context | None) -> "_Span":
        facts = _remote(url, model, "openai")
        return self._start("chat", model, SpanKind.CLIENT, facts, _current(context))

    def tool(self, call: ToolCall, context: Context) -> "_Span":
        facts = {
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.call_id,
            "gen_ai.tool.type": "function",
        }
        return self._start("execute_tool", call.name, SpanKind.INTERNAL, facts, _current(context))

    def reply(self, request: ModelRequest) -> "_Span":
        facts = {
            "gen_ai.provider.name": "jac" if request.over_jac else "openai",
            "gen_ai.request.model": request.model,
            "gen_ai.conversation.id": request.session_id,
            "jac.request.id": request.request_id,
        }
        # A run that was queued is started by the task of an earlier one, which is not its parent.
        parent = otel_context.Context() if otel_context.get_value(_OURS) else None
        if request.traceparent:
            parent = _W3C.extract({TRACEPARENT: request.traceparent})
        return self._start("chat", request.model, SpanKind.SERVER, facts, parent)

    def _start(
        self,
        operation: str,
        subject: str | None,
        kind: SpanKind,
        facts: dict[str, Any],
        parent: otel_context.Context | None = None,
    ) -> "_Span":
        name = f"{operation} {subject[:_LONGEST]}" if subject else operation
        attributes = _known({"gen_ai.operation.name": operation, **facts})
        try:
            return _Span(self._tracer.start_span(name, parent, kind, attributes))
        except Exception:
            log.exception("starting a span failed")
            return _Span(trace.NonRecordingSpan(trace.get_current_span(parent).get_span_context()))


class _Span:
    """The `spans.Span` for OpenTelemetry."""

    def __init__(self, span: trace.Span) -> None:
        self._span = span

    @property
    def traceparent(self) -> str | None:
        headers: dict[str, str] = {}
        _W3C.inject(headers, trace.set_span_in_context(self._span))
        return headers.get(TRACEPARENT)

    def enter(self) -> None:
        otel_context.attach(
            trace.set_span_in_context(self._span, otel_context.set_value(_OURS, True))
        )

    def end(
        self, result: Response | TurnResult | None = None, error: BaseException | None = None
    ) -> None:
        span = self._span
        if not span.is_recording():
            return
        span.set_attributes(_known(_outcome(result)))
        if isinstance(error, ResponseError):
            span.set_attributes(_known({"jac.request.id": error.request_id}))
        if error is not None:
            span.set_attribute("error.type", type(error).__qualname__)
            span.set_status(StatusCode.ERROR)
        try:
            span.end()
        except Exception:
            log.exception("ending a span failed")


def _current(context: Context | None) -> otel_context.Context | None:
    # A context cannot be entered twice at once, so a copy of it is asked.
    return None if context is None else context.copy().run(otel_context.get_current)


def _remote(url: Url, model: str | None, provider: str) -> dict[str, Any]:
    return {
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": model,
        "server.address": url.host,
        "server.port": url.port,
    }


def _outcome(result: Response | TurnResult | None) -> dict[str, Any]:
    if result is None:
        return {}
    facts: dict[str, Any] = {"jac.request.id": result.request_id}
    if isinstance(result, Response):
        facts |= {
            "gen_ai.response.id": result.id,
            "gen_ai.response.model": member(result.data, "model", str),
        }
    elif result.finish_reason:
        facts["gen_ai.response.finish_reasons"] = [result.finish_reason[:_LONGEST]]
    if usage := result.usage:
        facts["gen_ai.usage.input_tokens"] = usage.input_tokens
        facts["gen_ai.usage.output_tokens"] = usage.output_tokens
        facts["gen_ai.usage.cache_read.input_tokens"] = usage.cached_tokens or None
    return facts


def _known(facts: dict[str, Any]) -> dict[str, Any]:
    """Return the facts that have a value, with long texts cut short."""
    return {
        name: value[:_LONGEST] if isinstance(value, str) else value
        for name, value in facts.items()
        if value not in (None, "")
    }

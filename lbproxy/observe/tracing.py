"""OpenTelemetry: a span for each request, with one for each wait and each attempt inside it.

Only imported when tracing is on. It wraps the request's ticket, through which all of those pass.
"""

import os
import threading
from collections.abc import Mapping

from aiohttp import web
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from lbproxy import __version__
from lbproxy.dispatch.contract import KvTransferParams, Lease, Needs, Ticket
from lbproxy.dispatch.outcomes import Outcome
from lbproxy.scheduler.prompt import Prompt
from lbproxy.tenants.charge import Charge
from lbproxy.vllm.usage import Usage

_W3C = TraceContextTextMapPropagator()  # The only form that vLLM reads.
_LAST_EXPORT_SECONDS = 3.0
_OPERATIONS = {  # The convention's names. Other routes have none.
    "/v1/chat/completions": "chat",
    "/v1/chat/completions/batch": "chat",
    "/v1/messages": "chat",
    "/v1/responses": "chat",
    "/v1/completions": "text_completion",
    "/v1/embeddings": "embeddings",
    "/v2/embed": "embeddings",
}


class Tracing:
    """The tracer and its exporter, set up by the standard `OTEL_*` variables."""

    def __init__(self) -> None:
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "lbproxy"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter()))
        self._tracer = self._provider.get_tracer("lbproxy", __version__)

    def wrap(self, ticket: Ticket, request: web.BaseRequest) -> Ticket:
        is_probe = request.method != "POST" and not request.raw_path.startswith("/v1/")
        return ticket if is_probe else _TracedTicket(ticket, request, self._tracer)

    def close(self) -> None:
        """Send the last spans, unless the collector takes too long."""
        sender = threading.Thread(target=self._provider.shutdown, daemon=True)
        sender.start()
        sender.join(_LAST_EXPORT_SECONDS)


def _exporter() -> SpanExporter:
    if os.environ.get("OTEL_TRACES_EXPORTER") == "console":
        return ConsoleSpanExporter()
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol) == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


class _TracedTicket(Ticket):
    """A ticket that opens and closes spans around what the real one does."""

    __slots__ = ("_attempts", "_context", "_inner", "_method", "_prompt", "_span", "_tracer")

    def __init__(self, inner: Ticket, request: web.BaseRequest, tracer: trace.Tracer) -> None:
        self._inner, self.record, self._tracer = inner, inner.record, tracer
        self._method, caller = request.method, _W3C.extract(request.headers)
        attributes = {"http.request.method": request.method}
        self._span = tracer.start_span(request.method, caller, SpanKind.SERVER, attributes)
        self._context = trace.set_span_in_context(self._span)
        self._attempts: dict[int, Span] = {}
        self._prompt: Prompt | None = None
        if (ours := self._span.get_span_context()).is_valid:
            self.record.trace_id = trace.format_trace_id(ours.trace_id)

    async def charge(self, charge: Charge) -> dict[str, str]:
        return await self._inner.charge(charge)

    async def may_be_refused(self) -> bool:
        return await self._inner.may_be_refused()

    def note_output(self, lease: int, events: int) -> None:
        self._inner.note_output(lease, events)

    def return_transfer(self, params: KvTransferParams) -> None:
        self._inner.return_transfer(params)

    async def acquire(self, needs: Needs) -> Lease:
        self._prompt = self._prompt or needs.prompt
        wait = self._tracer.start_span("wait", self._context)
        try:
            lease = await self._inner.acquire(needs)
        finally:
            wait.end()
        attributes = {"lbproxy.backend": lease.endpoint.name, "lbproxy.reason": lease.reason}
        attempt = self._tracer.start_span("attempt", self._context, SpanKind.CLIENT, attributes)
        self._attempts[lease.number], lease.ticket = attempt, self
        headers: dict[str, str] = {}
        _W3C.inject(headers, trace.set_span_in_context(attempt))
        lease.traceparent = headers.get("traceparent")
        return lease

    def first_token(self, lease: int) -> None:
        self._attempts[lease].add_event("first token")
        self._inner.first_token(lease)

    def release(self, lease: int, outcome: Outcome, calls_tool: bool | None) -> None:
        attempt = self._attempts.pop(lease)
        attempt.set_attribute("lbproxy.outcome", outcome.value)
        if outcome.is_failure:
            attempt.set_status(StatusCode.ERROR)
        attempt.end()
        self._inner.release(lease, outcome, calls_tool)

    def close(self) -> None:
        record, span, usage = self.record, self._span, self.record.usage or Usage()
        prompt = self._prompt or record.asked
        attributes = {
            "gen_ai.operation.name": _OPERATIONS.get(record.route or ""),
            "gen_ai.request.model": prompt.model if prompt else None,
            "lbproxy.tenant": prompt.tenant if prompt else None,
            "http.route": record.route,
            "http.response.status_code": record.status,
            "error.type": record.error,
            "gen_ai.usage.input_tokens": usage.prompt,
            "gen_ai.usage.output_tokens": usage.output,
            "lbproxy.request_id": record.request_id,
            "lbproxy.alias": record.alias,
        }
        span.set_attributes(_without_none(attributes))
        span.update_name(f"{self._method} {record.route or ''}".strip())
        if record.status >= 500 or record.is_broken:
            span.set_status(StatusCode.ERROR)
        for unfinished in (*self._attempts.values(), span):
            unfinished.end()
        self._inner.close()


def _without_none(attributes: Mapping[str, str | int | None]) -> dict[str, str | int]:
    return {name: value for name, value in attributes.items() if value is not None}

import signal

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.backend import answer, fail
from tests.support.lab import chat, until

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
HEADERS = {"TraceParent": f"00-{TRACE}-{CALLER}-01", "tracestate": "a=b"}


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


async def test_spans_arrive_over_otlp_and_join_the_callers_trace_to_vllms(lab):
    seen = []

    def fail_first(request):
        seen.append(request)
        (fail(500) if len(seen) == 1 else answer)(request)

    collector = await lab.backend(behave=lambda request: request.reply(body=b""))
    backends = await lab.backends(2, behave=fail_first)
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    proxy = await lab.process(backends, env=variables, workers=2)
    await proxy.get("/health")
    await proxy.where(chat("a secret", stream=True), headers=HEADERS)
    proxy.process.send_signal(signal.SIGINT)  # What has not been sent yet goes at the end.
    await proxy.process.wait()

    (export,) = collector.requests
    (batch,) = ExportTraceServiceRequest.FromString(export.body).resource_spans
    assert (export.target, attributes(batch.resource)["service.name"]) == ("/v1/traces", "lbproxy")
    root, *parts = sorted(batch.scope_spans[0].spans, key=lambda span: span.start_time_unix_nano)
    assert (root.name, root.parent_span_id.hex()) == ("POST /v1/chat/completions", CALLER)
    assert attributes(root)["http.response.status_code"] == 200
    assert attributes(root)["gen_ai.request.model"] == "m"
    assert [span.name for span in parts] == ["wait", "attempt"] * 2
    assert {(span.trace_id.hex(), span.parent_span_id) for span in parts} == {(TRACE, root.span_id)}
    for span, request, outcome in zip(parts[1::2], seen, ("error", "served"), strict=True):
        assert request.header("traceparent") == [f"00-{TRACE}-{span.span_id.hex()}-01"]
        assert request.header("tracestate") == ["a=b"]
        assert attributes(span)["lbproxy.backend"] == request.backend.url
        assert attributes(span)["lbproxy.outcome"] == outcome
    assert f"trace_id={TRACE}" in proxy.log
    assert b"secret" not in export.body


async def test_off_it_is_not_even_imported(lab):
    backend = await lab.backend()
    proxy = await lab.process([backend], env={"PYTHONPROFILEIMPORTTIME": "1"})
    await proxy.where(chat(stream=True), headers=HEADERS)
    assert backend.requests[0].header("traceparent") == [HEADERS["TraceParent"]]
    await until(lambda: "estimated=true" in proxy.log)
    assert "lbproxy.proxy.handler" in proxy.log
    assert "opentelemetry" not in proxy.log


async def test_a_bad_variable_costs_only_the_traces(lab, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "0")
    proxy = await lab.proxy([backend := await lab.backend()])
    assert await proxy.where() == backend.url
    assert "Tracing is off" in caplog.text and "max_queue_size" in caplog.text

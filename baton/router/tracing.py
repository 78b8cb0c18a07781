"""OpenTelemetry traces. The router sees every stage of a request begin and end, so it writes all the spans."""

import time
from typing import Any

from msgspec import structs

from baton.errors import ConfigError
from baton.router.request import Request

# name, the moment it begins, the moment it ends, the worker that does it
_STAGES = (
    ("queue", "routed", "admitted", "decode_worker"),
    ("prefill", "admitted", "prefilled", "prefill_worker"),
    ("transfer", "first_offer", "delivered", "decode_worker"),
    ("decode", "first_token", "ended", "decode_worker"),
)


class Tracer:
    def __init__(self, endpoint: str) -> None:
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError as error:
            raise ConfigError("router.otlp_endpoint needs Baton's tracing extra: pip install '.[tracing]'") from error
        if not endpoint.startswith(("http://", "https://")):
            raise ConfigError(f"router.otlp_endpoint: expected a URL such as http://collector:4318, not {endpoint!r}")
        exporter = OTLPSpanExporter(endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces")
        self._provider = TracerProvider(resource=Resource.create({"service.name": "baton"}))
        self._provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=1000))
        self._tracer = self._provider.get_tracer("baton")

    def record(self, request: Request) -> None:
        """Call it when the request has ended."""
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        epoch = time.time() - time.monotonic()
        times = {name: int((epoch + moment) * 1e9) for name, moment in request.times.items()}
        served = {key: value for key, value in structs.asdict(request.served).items() if value is not None}
        attributes: dict[str, Any] = {f"baton.{key}": value for key, value in served.items()} | {
            "gen_ai.response.id": request.generation.request_id,
            "gen_ai.usage.input_tokens": request.job.prompt_length,
            "gen_ai.usage.output_tokens": len(request.reply),
        }
        caller = TraceContextTextMapPropagator().extract({"traceparent": request.generation.traceparent})
        root = self._tracer.start_span("route", caller, trace.SpanKind.SERVER, attributes, start_time=times["routed"])
        if request.error:
            root.set_status(trace.StatusCode.ERROR, str(request.error))
        for name, begins, ends, worker in _STAGES:
            if begins in times:
                where = {"baton.worker": served.get(worker, request.served.decode_worker)}
                span = self._tracer.start_span(name, trace.set_span_in_context(root), start_time=times[begins])
                span.set_attributes(where)
                span.end(times.get(ends, times["ended"]))
        root.end(times["ended"])

    def close(self) -> None:
        self._provider.shutdown()

"""Spans and logs. Spans cost next to nothing unless an OTLP endpoint is set."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tenure import v1 as pb
from tenure.rpc import Metadata

tracer = trace.get_tracer("tenure")
_propagator = TraceContextTextMapPropagator()


def context_of(traceparent: str) -> Context:
    return _propagator.extract({"traceparent": traceparent}, Context())


def traceparent_of(context: Context | None = None) -> str:
    """The W3C form of a context's span, or of the current one; empty if there is none."""
    carrier: dict[str, str] = {}
    _propagator.inject(carrier, context)
    return carrier.get("traceparent", "")


def traced(metadata: Metadata, context: Context | None = None) -> Metadata:
    """For a call that is to join the trace."""
    traceparent = traceparent_of(context)
    return (*metadata, ("traceparent", traceparent)) if traceparent else metadata


def stamp(events: list[pb.Event], traceparent: str) -> list[pb.Event]:
    for event in events if traceparent else ():
        event.trace_id = traceparent[3:35]
    return events


def mark_failed(span: trace.Span, kind: str) -> None:
    """Record the kind of a failure and not its message, which may quote content."""
    span.set_attribute("error.type", kind)
    span.set_status(trace.StatusCode.ERROR)


@contextmanager
def telemetry(role: str) -> Iterator[None]:
    logging.basicConfig(level=logging.INFO, format=f"%(asctime)s {role} %(levelname)s %(message)s")
    logging.getLogger("alembic").setLevel(logging.WARNING)
    if not _otlp_setting("ENDPOINT") or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        yield
        return

    # Imported here, as they would slow every start that does not trace.
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    transport = over_http if _otlp_setting("PROTOCOL").startswith("http") else over_grpc
    provider = TracerProvider(resource=Resource.create({"service.name": f"tenure-{role}"}))
    provider.add_span_processor(BatchSpanProcessor(transport.OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()


def _otlp_setting(name: str) -> str:
    general = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}", general)

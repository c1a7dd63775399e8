"""Spans. They cost next to nothing unless they are exported, and hold content only on request."""

import os
from collections.abc import Callable

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tenure import v1 as pb
from tenure.rpc import Metadata

OPERATION = "gen_ai.operation.name"
CONVERSATION = "gen_ai.conversation.id"
CAPTURES_CONTENT = os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT") == "true"
CONTENT_CHARACTERS = 4096  # A batch of spans must fit in a collector's 4 MiB.

tracer = trace.get_tracer("tenure")
_propagator = TraceContextTextMapPropagator()


def context_of(traceparent: str) -> Context:
    return (
        _propagator.extract({"traceparent": traceparent}, Context()) if traceparent else Context()
    )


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


def set_content(span: trace.Span, name: str, content: Callable[[], str]) -> None:
    if CAPTURES_CONTENT and span.is_recording():
        span.set_attribute(name, content()[:CONTENT_CHARACTERS])


def about_lease(lease: pb.Lease) -> dict[str, str | bool]:
    return {
        CONVERSATION: lease.session_id,
        "tenure.execution.id": lease.execution_id,
        "tenure.owner.id": lease.owner_id,
        "tenure.recovery": bool(lease.recovery_input_id),
    }

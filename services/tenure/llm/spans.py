"""The span of a model request, under OpenTelemetry's GenAI names. It holds no content."""

from opentelemetry import trace
from opentelemetry.context import Context

from tenure import v1 as pb
from tenure.hosting.models import Model
from tenure.hosting.telemetry import mark_failed, tracer

OPERATION = "gen_ai.operation.name"
CONVERSATION = "gen_ai.conversation.id"


def start_chat(parent: Context, session_id: str, model: Model) -> trace.Span:
    span = tracer.start_span(f"chat {model.id}", parent, trace.SpanKind.CLIENT)
    if span.is_recording():
        url = model.provider.base_url
        span.set_attributes(
            {
                OPERATION: "chat",
                CONVERSATION: session_id,
                "gen_ai.provider.name": model.provider_name,
                "gen_ai.request.model": model.id,
                "gen_ai.request.stream": True,
                "server.address": url.host or "",
                "server.port": url.port or 0,
            }
        )
    return span


def end_chat(span: trace.Span, finish: pb.Finish.ValueType, usage: pb.Usage) -> None:
    if span.is_recording():
        reason = pb.Finish.Name(finish).removeprefix("FINISH_").lower()
        span.set_attributes(
            {
                "gen_ai.response.finish_reasons": [reason],
                "gen_ai.usage.input_tokens": usage.input_tokens,
                "gen_ai.usage.output_tokens": usage.output_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
                "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
            }
        )
        if finish == pb.FINISH_ERROR:
            mark_failed(span, "model_error")
    span.end()

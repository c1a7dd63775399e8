"""The span and the metrics of a model request, under OpenTelemetry's GenAI names."""

import json
import time
from collections.abc import Iterable

from opentelemetry import trace
from opentelemetry.context import Context

from tenure import v1 as pb
from tenure.hosting import metrics
from tenure.hosting.models import Model
from tenure.hosting.telemetry import CONVERSATION, OPERATION, mark_failed, set_content, tracer

USAGE = {
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cache_read_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
    "cost_usd": "tenure.cost_usd",
}


class ChatSpan:
    def __init__(self, parent: Context, session_id: str, model: Model, said: Iterable[str]) -> None:
        """`said` is what the request adds to the conversation."""
        self._began = time.monotonic()
        self._about = {
            OPERATION: "chat",
            "gen_ai.provider.name": model.provider_name,
            "gen_ai.request.model": model.id,
        }
        url = model.provider.base_url
        attributes: dict[str, str | int] = {
            **self._about,
            CONVERSATION: session_id,
            "server.address": url.host or "",
            "server.port": url.port or 0,
        }
        self._span = tracer.start_span(
            f"chat {model.id}", parent, trace.SpanKind.CLIENT, attributes
        )
        set_content(self._span, "gen_ai.input.messages", lambda: _messages("user", said))

    def end(self, finish: pb.Finish.ValueType, usage: pb.Usage, parts: Iterable[pb.Part]) -> None:
        span, about = self._span, self._about
        if finish == pb.FINISH_ERROR:
            about["error.type"] = "model_error"
            mark_failed(span, about["error.type"])
        metrics.model_duration.record(time.monotonic() - self._began, about)
        if usage.input_tokens:
            metrics.tokens.record(usage.input_tokens, about | {"gen_ai.token.type": "input"})
            metrics.tokens.record(usage.output_tokens, about | {"gen_ai.token.type": "output"})
        if span.is_recording():
            reason = pb.Finish.Name(finish).removeprefix("FINISH_").lower()
            used = {USAGE[field.name]: amount for field, amount in usage.ListFields()}
            span.set_attributes(used | {"gen_ai.response.finish_reasons": [reason]})
            texts = (part.text for part in parts)
            set_content(span, "gen_ai.output.messages", lambda: _messages("assistant", texts))
        span.end()


def _messages(role: str, texts: Iterable[str]) -> str:
    parts = [{"type": "text", "content": text} for text in texts if text]
    return json.dumps([{"role": role, "parts": parts}] if parts else [])

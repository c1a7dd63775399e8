"""A scripted reply as each protocol streams it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from tenure.testing.rules import Json
from tenure.testing.script import Call

SIGNED = "signed:"  # A signature is this and the reasoning that it is for.

_item_numbers = itertools.count(1)


@dataclass
class Chat:
    server: str  # Its name in `SERVERS`, if it is a particular one.

    def begin_reasoning(self) -> Iterator[Json]:
        yield self._delta({"role": "assistant"})

    def reasoning(self, text: str) -> Iterator[Json]:
        if self.server == "mistral":
            thinking = {"type": "thinking", "thinking": [{"type": "text", "text": text}]}
            yield self._delta({"content": [thinking]})
        else:
            short = self.server in ("groq", "ollama", "openrouter")
            yield self._delta({"reasoning" if short else "reasoning_content": text})

    def text(self, piece: str) -> Iterator[Json]:
        yield self._delta({"content": piece})

    def call(self, index: int, call_id: str, call: Call) -> Iterator[Json]:
        first: Json = {"id": call_id, "function": {"name": call.name}}
        if self.server == "gemini" and index == 0:
            first["extra_content"] = {"google": {"thought_signature": SIGNED}}
        for rest in (first, {"function": {"arguments": call.arguments}}):
            yield self._delta({"tool_calls": [{"index": index, **rest}]})

    def end(self, finish: str, sent: int, written: int) -> Iterator[Json]:
        yield self._delta({}, finish) | {
            "usage": {"prompt_tokens": sent, "completion_tokens": written}
        }

    def _delta(self, delta: Json, finish: str | None = None) -> Json:
        return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


@dataclass
class Responses:
    server: str
    _text_begun = False

    def begin_reasoning(self) -> Iterator[Json]:
        item = {"type": "reasoning"}
        yield {"type": "response.output_item.added", "output_index": 0, "item": item}

    def reasoning(self, text: str) -> Iterator[Json]:
        yield {"type": "response.reasoning_summary_text.delta", "output_index": 0, "delta": text}
        yield self._done(0, {"type": "reasoning", "encrypted_content": SIGNED + text})

    def text(self, piece: str) -> Iterator[Json]:
        self._text_begun = True
        yield {"type": "response.output_text.delta", "output_index": 1, "delta": piece}

    def call(self, index: int, call_id: str, call: Call) -> Iterator[Json]:
        item = {"call_id": call_id, "name": call.name, "arguments": call.arguments}
        yield self._done(2 + index, {"type": "function_call", **item})

    def end(self, finish: str, sent: int, written: int) -> Iterator[Json]:
        if self._text_begun:
            yield self._done(1, {"type": "message"})
        status = "incomplete" if finish == "length" else "completed"
        usage = {"input_tokens": sent, "output_tokens": written}
        yield {"type": f"response.{status}", "response": {"status": status, "usage": usage}}

    def _done(self, index: int, item: Json) -> Json:
        item["id"] = f"item_{next(_item_numbers)}"
        return {"type": "response.output_item.done", "output_index": index, "item": item}


@dataclass
class Anthropic:
    server: str
    _text_begun = False

    def begin_reasoning(self) -> Iterator[Json]:
        yield self._start(0, {"type": "thinking", "thinking": ""})

    def reasoning(self, text: str) -> Iterator[Json]:
        yield self._delta(0, {"type": "thinking_delta", "thinking": text})
        yield self._delta(0, {"type": "signature_delta", "signature": SIGNED + text})

    def text(self, piece: str) -> Iterator[Json]:
        if not self._text_begun:
            self._text_begun = True
            yield self._start(1, {"type": "text", "text": ""})
        yield self._delta(1, {"type": "text_delta", "text": piece})

    def call(self, index: int, call_id: str, call: Call) -> Iterator[Json]:
        yield self._start(2 + index, {"type": "tool_use", "id": call_id, "name": call.name})
        yield self._delta(2 + index, {"type": "input_json_delta", "partial_json": call.arguments})

    def end(self, finish: str, sent: int, written: int) -> Iterator[Json]:
        reasons = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}
        usage = {"input_tokens": sent, "output_tokens": written}
        yield {
            "type": "message_delta",
            "delta": {"stop_reason": reasons.get(finish, finish)},
            "usage": usage,
        }
        yield {"type": "message_stop"}

    def _start(self, index: int, block: Json) -> Json:
        return {"type": "content_block_start", "index": index, "content_block": block}

    def _delta(self, index: int, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": index, "delta": delta}


STREAMS: dict[str, type[Chat | Responses | Anthropic]] = {
    "chat": Chat,
    "responses": Responses,
    "anthropic": Anthropic,
}

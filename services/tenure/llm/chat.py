"""OpenAI's Chat Completions, and the servers that imitate it."""

import json
import re

import orjson

from tenure import v1 as pb
from tenure.core.markup import escape, tagged
from tenure.llm.draft import CallDraft, Draft
from tenure.llm.errors import ModelError, stream_error
from tenure.llm.lowering import Assistant, Call, Entry, Json, Reasoning, Result, System, User
from tenure.llm.sse import EventReader, parse_json

PATH = "/chat/completions"
VALID_CALL_ID = re.compile(r"[!-~]{1,40}")
CLOSING = b"]}"

REASONING_FIELDS = ("reasoning_content", "reasoning")
FINISHES = {
    "length": pb.FINISH_LENGTH,
    "content_filter": pb.FINISH_CONTENT_FILTER,
    "tool_calls": pb.FINISH_TOOL_CALLS,
}


def opening(setup: pb.RequestSetup, system: str) -> bytes:
    """The body up to the first message of the history."""
    request: Json = {
        "model": setup.model_id,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if setup.max_output_tokens:
        request[setup.max_output_field] = setup.max_output_tokens
    if setup.tools:
        request["tools"] = [{"type": "function", "function": _function(t)} for t in setup.tools]
    request["messages"] = [{"role": "system", "content": system}] if system else []
    return orjson.dumps(request).removesuffix(CLOSING)


def _function(tool: pb.ToolDefinition) -> Json:
    parameters = orjson.Fragment(tool.parameters)
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


def append(body: bytearray, entry: Entry) -> None:
    match entry:
        case User(text):
            message: Json = {"role": "user", "content": text}
        case System(text):  # Many models' templates refuse a system message that is not the first.
            message = {"role": "user", "content": tagged("system-update", escape(text))}
        case Result(call_id, text):
            message = {"role": "tool", "tool_call_id": call_id, "content": text}
        case Assistant(blocks):
            message = _assistant(blocks)
    body += b"" if body.endswith(b"[") else b","
    body += orjson.dumps(message)


def _assistant(blocks: list[str | Reasoning | Call]) -> Json:
    text = "\n\n".join(block for block in blocks if isinstance(block, str))
    message: Json = {"role": "assistant", "content": text or None}
    for block in blocks:
        if isinstance(block, Call):
            function = {"name": block.name, "arguments": block.arguments}
            call = {"id": block.id, "type": "function", "function": function} | block.metadata
            message.setdefault("tool_calls", []).append(call)
        elif isinstance(block, Reasoning):
            # Reasoning goes back only the way it came: other fields are refused.
            if "details" in block.metadata:
                message["reasoning_details"] = block.metadata["details"]
            elif block.metadata.get("field") == "reasoning_content":
                message["reasoning_content"] = block.text
    return message


class Decoder:
    """Fills a draft from a stream's bytes."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._reader = EventReader()
        self._calls_by_index: dict[int | None, CallDraft] = {}
        self.done = False

    def feed(self, chunk: bytes) -> bool:
        """Return whether the answer moved on. Pings do not count."""
        moved = False
        try:
            for data in self._reader.feed(chunk):
                self.done |= data == b"[DONE]"
                if data and not self.done:
                    moved |= self._event(parse_json(data))
        except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
            message = f"the stream has a malformed event: {data[:200].decode(errors='replace')}"
            raise ModelError(message, transient=True) from None
        finally:
            self._draft.settle()
        return moved

    def end(self) -> None:
        """Servers omit the finish reason or `[DONE]`. A stream with neither was cut."""
        self.feed(b"\n\n")
        if not (self.done or self._draft.finish):
            raise ModelError("the stream ended before the answer did", transient=True)
        self._draft.finish = self._draft.finish or pb.FINISH_STOP

    def _event(self, event: Json) -> bool:
        if event.get("error"):
            raise stream_error(event)
        draft, moved = self._draft, False
        if usage := event.get("usage"):
            draft.usage = _usage(usage)
        for choice in event.get("choices") or ():
            if delta := choice.get("delta"):
                moved |= self._delta(delta)
            if finish := choice.get("finish_reason"):
                draft.finish = FINISHES.get(finish, pb.FINISH_STOP)
        return moved

    def _delta(self, delta: Json) -> bool:
        draft = self._draft
        if content := delta.get("content") or delta.get("refusal"):
            if isinstance(content, str):
                draft.text.pieces.append(content)
            else:  # Mistral sends a list of blocks.
                draft.text.pieces += [_text(block.get("text")) for block in content]
            if len(delta) == 1:
                return True
        if field := next((field for field in REASONING_FIELDS if delta.get(field)), None):
            draft.reasoning.pieces.append(_text(delta[field]))
            draft.reasoning_metadata["field"] = field
        for detail in (details := delta.get("reasoning_details") or ()):
            self._reasoning_detail(detail)
        for fragment in (fragments := delta.get("tool_calls") or ()):
            self._call_fragment(fragment)
        return bool(content or field or details or fragments)

    def _reasoning_detail(self, fragment: Json) -> None:
        """OpenRouter streams each signed block in fragments, and wants it back whole."""
        details = self._draft.reasoning_metadata.setdefault("details", [])
        self._draft.other_bytes += sum(len(str(value)) for value in fragment.values())
        last = details[-1] if details else {}
        same_block = all(last.get(key) == fragment.get(key) for key in ("type", "index"))
        if not (details and same_block) or "data" in fragment:
            details.append(fragment)
            return
        for key, value in fragment.items():
            if value:
                last[key] = _text(last.get(key)) + value if key in ("text", "summary") else value

    def _call_fragment(self, fragment: Json) -> None:
        function = fragment.get("function") or {}
        provider_id, name = _text(fragment.get("id")), _text(function.get("name"))
        index = fragment.get("index")
        call = self._calls_by_index.get(index)
        # Some servers give no index, or the same to every call. A name then begins the next.
        if call is None or (name and (index is None or provider_id not in ("", call.provider_id))):
            call = self._calls_by_index[index] = CallDraft()
            self._draft.calls.append(call)
        call.provider_id, call.name = call.provider_id or provider_id, call.name or name
        arguments = function.get("arguments") or ""
        call.arguments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))
        written = provider_id + name + call.arguments[-1]
        if extra := fragment.get("extra_content"):  # Gemini's thought signature.
            call.metadata["extra_content"] = extra
            written += str(extra)
        self._draft.other_bytes += len(written.encode(errors="replace"))


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _usage(usage: Json) -> pb.Usage:
    def count(table: Json | None, key: str) -> int:
        return min(max(int((table or {}).get(key) or 0), 0), 2**40)

    return pb.Usage(
        input_tokens=count(usage, "prompt_tokens"),
        output_tokens=count(usage, "completion_tokens"),
        cache_read_tokens=count(usage.get("prompt_tokens_details"), "cached_tokens"),
        reasoning_tokens=count(usage.get("completion_tokens_details"), "reasoning_tokens"),
    )

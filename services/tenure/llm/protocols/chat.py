"""OpenAI's Chat Completions, and the servers that imitate it."""

import json
import re

from tenure import v1 as pb
from tenure.core.files import PDF
from tenure.llm.draft import Block, Draft
from tenure.llm.errors import stream_error
from tenure.llm.lowering import Assistant, Call, Entry, Json, Media, Reasoning, Result, Text
from tenure.llm.protocols import base
from tenure.llm.protocols.base import described, media_of, openai_usage, text_of, user_text

REASONING_FIELDS = ("reasoning_content", "reasoning")
FINISHES = {"length": pb.FINISH_LENGTH, "content_filter": pb.FINISH_CONTENT_FILTER}


class Encoder(base.Encoder):
    def head(self, setup: pb.RequestSetup, system: str, session_id: str) -> tuple[Json, str]:
        request: Json = {
            "model": setup.model_id,
            "stream": True,
            "stream_options": {"include_usage": True},
            "messages": [{"role": "system", "content": system}] if system else [],
        }
        if setup.max_output_tokens:
            request[setup.max_output_field] = setup.max_output_tokens
        if setup.reasoning_effort:
            request["reasoning_effort"] = setup.reasoning_effort
        if not setup.tools_disabled:  # Not every server knows `tool_choice`.
            functions = (described(tool, "parameters") for tool in setup.tools)
            request["tools"] = [{"type": "function", "function": each} for each in functions]
        return request, "messages"

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Assistant):
            self._append(_assistant(entry))
        elif isinstance(entry, Result):
            self._append({"role": "tool", "tool_call_id": entry.call_id, "content": entry.text})
        elif media := media_of(entry):
            content = [{"type": "text", "text": user_text(entry)}, *map(_media, media)]
            self._append({"role": "user", "content": content})
        else:
            self._append({"role": "user", "content": user_text(entry)})


def _media(media: Media) -> Json:
    if media.mime_type == PDF:
        return {"type": "file", "file": {"filename": media.name, "file_data": media.url}}
    return {"type": "image_url", "image_url": {"url": media.url}}


def _assistant(said: Assistant) -> Json:
    text = "".join(block.text for block in said.blocks if isinstance(block, Text))
    message: Json = {"role": "assistant", "content": text or None}
    for block in said.blocks:
        if isinstance(block, Call):
            function = {"name": block.name, "arguments": block.arguments}
            call = {"id": block.id, "type": "function", "function": function}
            if "extra_content" in block.metadata:
                call["extra_content"] = block.metadata["extra_content"]
            message.setdefault("tool_calls", []).append(call)
        elif isinstance(block, Reasoning):
            # Reasoning goes back only the way it came: other fields are refused.
            if "details" in block.metadata and block.signature_holds:
                message["reasoning_details"] = block.metadata["details"]
            elif block.metadata.get("field") == "reasoning_content":
                message["reasoning_content"] = block.text
    return message


class Decoder(base.Decoder):
    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self._reasoning = draft.open("reasoning")
        draft.open("text")
        self._calls_by_index: dict[int | None, Block] = {}

    def take(self, event: Json) -> bool:
        if event.get("error"):
            raise stream_error(event)
        draft, moved = self._draft, False
        if usage := event.get("usage"):
            draft.usage = openai_usage(usage, "prompt_tokens", "completion_tokens")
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
                draft.text.pieces += [text_of(block.get("text")) for block in content]
            if len(delta) == 1:
                return True
        if field := next((field for field in REASONING_FIELDS if delta.get(field)), None):
            draft.reasoning.pieces.append(text_of(delta[field]))
            self._reasoning.metadata["field"] = field
        for detail in (details := delta.get("reasoning_details") or ()):
            self._reasoning_detail(detail)
        for fragment in (fragments := delta.get("tool_calls") or ()):
            self._call_fragment(fragment)
        return bool(content or field or details or fragments)

    def _reasoning_detail(self, fragment: Json) -> None:
        """OpenRouter streams each signed block in fragments, and wants it back whole."""
        details = self._reasoning.metadata.setdefault("details", [])
        self._draft.weigh(*fragment.values())
        last = details[-1] if details else {}
        same_block = all(last.get(key) == fragment.get(key) for key in ("type", "index"))
        if not (details and same_block) or "data" in fragment:
            details.append(fragment)
            return
        for key, value in fragment.items():
            if value:
                last[key] = text_of(last.get(key)) + value if key in ("text", "summary") else value

    def _call_fragment(self, fragment: Json) -> None:
        function = fragment.get("function") or {}
        provider_id, name = text_of(fragment.get("id")), text_of(function.get("name"))
        index = fragment.get("index")
        call = self._calls_by_index.get(index)
        # Some servers give no index, or the same to every call. A name then begins the next.
        if call is None or (name and (index is None or provider_id not in ("", call.provider_id))):
            call = self._calls_by_index[index] = self._draft.open("call")
        call.provider_id, call.name = call.provider_id or provider_id, call.name or name
        arguments = function.get("arguments") or ""
        call.arguments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))
        if extra := fragment.get("extra_content"):  # Gemini's thought signature.
            call.metadata["extra_content"] = extra
        self._draft.weigh(provider_id, name, call.arguments[-1], extra or "")


PROTOCOL = base.Protocol("/chat/completions", re.compile(r"[!-~]{1,40}"), Encoder, Decoder)

"""OpenAI's Chat Completions, and the servers that imitate it."""

import json
import re

from tenure import v1 as pb
from tenure.core import notes
from tenure.core.files import PDF
from tenure.core.quirks import Quirk
from tenure.llm.draft import Block, Draft
from tenure.llm.errors import stream_error
from tenure.llm.lowering import Assistant, Call, Entry, Hosted, Json, Media, Reasoning, Result, Text
from tenure.llm.protocols import base
from tenure.llm.protocols.base import CACHED, media_of, openai_usage, text_of, user_text

REASONING_FIELDS = ("reasoning_content", "reasoning")
CALL_ID, SHORT_CALL_ID = re.compile(r"[!-~]{1,40}"), re.compile(r"[A-Za-z0-9]{9}")
OTHER_FIELD = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
# What Gemini documents for calls that it did not make.
UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class Encoder(base.Encoder):
    def head(self, setup: pb.RequestSetup, system: str, session_id: str) -> tuple[Json, str]:
        quirks = self._quirks
        request: Json = {"model": setup.model_id, "stream": True}
        if Quirk.NO_STREAM_OPTIONS not in quirks:
            request["stream_options"] = {"include_usage": True}
        role = "user" if Quirk.NO_SYSTEM_ROLE in quirks else "system"
        request["messages"] = [{"role": role, "content": system}] if system else []
        if setup.max_output_tokens:
            field = setup.max_output_field
            field = OTHER_FIELD[field] if Quirk.OTHER_OUTPUT_FIELD in quirks else field
            request[field] = setup.max_output_tokens
        if effort := self._reasoning_options(setup)[0]:
            request["reasoning_effort"] = effort
        if system and Quirk.CACHE_CONTROL in quirks and Quirk.NO_CACHE_HINTS not in quirks:
            request["cache_control"] = CACHED
        if not setup.tools_disabled:  # Not every server knows `tool_choice`.
            functions = (self._described(tool, "parameters") for tool in setup.tools)
            request["tools"] = [{"type": "function", "function": each} for each in functions]
        return request, "messages"

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Assistant):
            self._append(self._assistant(entry))
        elif isinstance(entry, Result):
            self._append({"role": "tool", "tool_call_id": entry.call_id, "content": entry.text})
        elif media := media_of(entry):
            self._user([{"type": "text", "text": user_text(entry)}, *map(_media, media)])
        else:
            self._user(user_text(entry))

    def _user(self, content: str | list[Json]) -> None:
        last_role = self._last.get("role")
        if last_role == "tool" and Quirk.ALTERNATE_ROLES in self._quirks:
            self.add(Assistant([Text(notes.RESULTS_SEEN, {})]))
        if last_role == "user" and self._quirks & {Quirk.ALTERNATE_ROLES, Quirk.NO_SYSTEM_ROLE}:
            self._last["content"] = _joined(self._last["content"], content)
        else:
            self._append({"role": "user", "content": content})

    def _assistant(self, said: Assistant) -> Json:
        text = "".join(block.text for block in said.blocks if isinstance(block, Text | Hosted))
        no_text = "" if Quirk.STRING_CONTENT in self._quirks else None
        message: Json = {"role": "assistant", "content": text or no_text}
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
        if Quirk.REASONING_CONTENT in self._quirks:
            message.setdefault("reasoning_content", "")
        if Quirk.THOUGHT_SIGNATURES in self._quirks and "tool_calls" in message:
            message["tool_calls"][0].setdefault("extra_content", UNSIGNED)  # It signs the first.
        return message


def _joined(*contents: str | list[Json]) -> str | list[Json]:
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(map(str, contents))
    parts = ([{"type": "text", "text": c}] if isinstance(c, str) else c for c in contents)
    return [part for each in parts for part in each]


def _media(media: Media) -> Json:
    if media.mime_type == PDF:
        return {"type": "file", "file": {"filename": media.name, "file_data": media.url}}
    return {"type": "image_url", "image_url": {"url": media.url}}


class Decoder(base.Decoder):
    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self._reasoning = draft.open("reasoning")
        draft.open("text")
        self._calls_by_index: dict[int | None, Block] = {}

    def take(self, event: Json) -> bool:
        choices = event.get("choices") or ()
        if event.get("error") or (not choices and event.get("object") == "error"):
            raise stream_error(event)
        draft, moved = self._draft, False
        if usage := event.get("usage"):
            draft.usage = openai_usage(usage, "prompt_tokens", "completion_tokens")
        for choice in choices:
            if delta := choice.get("delta"):
                moved |= self._delta(delta)
            if choice.get("error"):
                raise stream_error(choice)
            if finish := choice.get("finish_reason"):
                # OpenRouter gives `stop` for some of its providers' failures.
                if native := text_of(choice.get("native_finish_reason")):
                    self._finish(native)
                self._finish(finish)
        return moved

    def _delta(self, delta: Json) -> bool:
        draft = self._draft
        if content := delta.get("content"):
            if isinstance(content, str):
                draft.text.pieces.append(content)
            else:
                self._content_blocks(content)
            if len(delta) == 1:
                return True
        if refusal := text_of(delta.get("refusal")):
            self._take_refusal(refusal)
        if field := next((field for field in REASONING_FIELDS if delta.get(field)), None):
            draft.reasoning.pieces.append(text_of(delta[field]))
            self._reasoning.metadata["field"] = field
        for detail in (details := delta.get("reasoning_details") or ()):
            self._reasoning_detail(detail)
        for fragment in (fragments := delta.get("tool_calls") or ()):
            self._call_fragment(fragment)
        self.at_work |= bool(field or details or fragments)
        return bool(content or refusal or field or details or fragments)

    def _content_blocks(self, blocks: list[Json]) -> None:
        """Mistral's form, which also carries its reasoning."""
        for block in blocks:
            if text := text_of(block.get("text")):
                self._draft.text.pieces.append(text)
            thoughts = (text_of(each.get("text")) for each in block.get("thinking") or ())
            self._draft.reasoning.pieces += filter(None, thoughts)

    def _reasoning_detail(self, fragment: Json) -> None:
        """OpenRouter streams each signed block in fragments, and wants it back whole."""
        details = self._reasoning.metadata.setdefault("details", [])
        last = details[-1] if details else {}
        same_block = all(last.get(key) == fragment.get(key) for key in ("type", "index"))
        if not (details and same_block) or "data" in fragment:
            details.append(fragment)
            self._draft.weigh(fragment)
            return
        for key, value in fragment.items():
            if value and key in ("text", "summary"):
                last[key] = text_of(last.get(key)) + value
                self._draft.weigh(value)
            elif value and value != last.get(key):
                last[key] = value
                self._draft.weigh(key, value)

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


def _valid_call_id(setup: pb.RequestSetup) -> re.Pattern[str]:
    return SHORT_CALL_ID if Quirk.SHORT_CALL_IDS in setup.quirks else CALL_ID


PROTOCOL = base.Protocol("/chat/completions", _valid_call_id, Encoder, Decoder)

"""OpenAI's Responses, with nothing stored at the provider."""

import re

from tenure import v1 as pb
from tenure.core.files import PDF
from tenure.llm.draft import Block, Draft, Kind
from tenure.llm.errors import stream_error
from tenure.llm.lowering import Assistant, Call, Entry, Json, Media, Reasoning, Result, Text
from tenure.llm.protocols import base
from tenure.llm.protocols.base import described, media_of, openai_usage, text_of, user_text

KINDS: dict[str, Kind] = {"message": "text", "reasoning": "reasoning", "function_call": "call"}
INCOMPLETE = {"content_filter": pb.FINISH_CONTENT_FILTER}


class Encoder(base.Encoder):
    def head(self, setup: pb.RequestSetup, system: str, session_id: str) -> tuple[Json, str]:
        functions = (described(tool, "parameters") for tool in setup.tools)
        request: Json = {
            "model": setup.model_id,
            "stream": True,
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": session_id[-64:],
            "tools": [{"type": "function", "strict": False, **each} for each in functions],
            "input": [],
        }
        if system:
            request["instructions"] = system
        if setup.max_output_tokens:
            request["max_output_tokens"] = setup.max_output_tokens
        if setup.reasoning_effort:
            request["reasoning"] = {"effort": setup.reasoning_effort, "summary": "auto"}
        if setup.tools_disabled:
            request["tool_choice"] = "none"
        return request, "input"

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Assistant):
            # Reasoning with nothing after it is refused. Hosted calls would need storage.
            items = list(filter(None, map(_item, entry.blocks)))
            while items[-1]["type"] == "reasoning":
                items.pop()
            for item in items:
                self._append(item)
        elif isinstance(entry, Result):
            self._append(
                {"type": "function_call_output", "call_id": entry.call_id, "output": entry.text}
            )
        else:
            content = [{"type": "input_text", "text": user_text(entry)}]
            content += map(_media, media_of(entry))
            self._append({"type": "message", "role": "user", "content": content})


def _media(media: Media) -> Json:
    if media.mime_type == PDF:
        return {"type": "input_file", "filename": media.name, "file_data": media.url}
    return {"type": "input_image", "image_url": media.url, "detail": "auto"}


def _item(block: object) -> Json | None:
    """Without the items' own ids, which the provider would look up or pair."""
    match block:
        case Text(text, metadata):
            content = [{"type": "output_text", "text": text}]
            phase = {"phase": metadata["phase"]} if "phase" in metadata else {}
            return {"type": "message", "role": "assistant", "content": content, **phase}
        case Call(call_id, name, arguments):
            return {
                "type": "function_call",
                "call_id": call_id,
                "name": name,
                "arguments": arguments,
            }
        case Reasoning(text, {"encrypted_content": sealed}, signature_holds=True):
            summary = [{"type": "summary_text", "text": text}] if text else []
            return {"type": "reasoning", "summary": summary, "encrypted_content": sealed}
        case Reasoning(text, {"in_clear": True}):
            content = [{"type": "reasoning_text", "text": text}]
            return {"type": "reasoning", "summary": [], "content": content}
    return None


class Decoder(base.Decoder):
    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self._blocks: dict[object, Block] = {}

    def take(self, event: Json) -> bool:
        draft = self._draft
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                self._block(event, "text")
                draft.text.pieces.append(text_of(event["delta"]))
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta" as kind:
                block = self._block(event, "reasoning")
                if kind == "response.reasoning_text.delta":
                    block.metadata["in_clear"] = True
                draft.reasoning.pieces.append(text_of(event["delta"]))
            case "response.function_call_arguments.delta":
                self._block(event, "call").arguments.append(text_of(event["delta"]))
                draft.weigh(event["delta"])
            case "response.output_item.added" | "response.output_item.done" as kind:
                self._take_item(event, done=kind.endswith("done"))
            case "response.completed" | "response.incomplete":
                self._finish(event["response"])
            case "response.failed":
                raise stream_error(event["response"])
            case "error":
                raise stream_error(event)
            case kind:  # A hosted tool's progress counts; a keep-alive does not.
                return "_call" in str(kind)
        return True

    def _block(self, event: Json, kind: Kind) -> Block:
        # llama.cpp names an item only by its id, and a call by its call's.
        item = event.get("item", {})
        key = event.get(
            "output_index", event.get("item_id") or item.get("id") or item.get("call_id")
        )
        if (kind, key) not in self._blocks:
            self._blocks[kind, key] = self._draft.open(kind)
        return self._blocks[kind, key]

    def _take_item(self, event: Json, *, done: bool) -> None:
        item = event["item"]
        block = self._block(event, KINDS.get(item["type"], "hosted"))
        block.provider_id, block.name = text_of(item.get("call_id")), text_of(item.get("name"))
        if block.kind == "hosted":
            block.name = text_of(item["type"])
        if done:  # Only now is `encrypted_content` whole.
            if block.kind == "call" and not block.arguments:
                self._draft.weigh(item.get("arguments"))
            if item.get("arguments"):
                block.arguments = [text_of(item["arguments"])]
            block.metadata |= {
                key: item[key] for key in ("phase", "encrypted_content") if item.get(key)
            }
            self._draft.weigh(block.provider_id, block.name, block.metadata)

    def _finish(self, response: Json) -> None:
        self.done = True
        self._draft.usage = openai_usage(
            response.get("usage") or {}, "input_tokens", "output_tokens"
        )
        if response.get("status") == "incomplete":
            reason = (response.get("incomplete_details") or {}).get("reason", "")
            self._draft.finish = INCOMPLETE.get(reason, pb.FINISH_LENGTH)


PROTOCOL = base.Protocol("/responses", re.compile(r"[!-~]{1,64}"), Encoder, Decoder)

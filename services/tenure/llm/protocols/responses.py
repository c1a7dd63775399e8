"""OpenAI's Responses, with nothing stored at the provider."""

import re

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.files import PDF
from tenure.core.quirks import Quirk
from tenure.llm.draft import Block, Draft, Kind
from tenure.llm.errors import stream_error
from tenure.llm.lowering import Assistant, Call, Entry, Hosted, Json, Media, Reasoning, Result, Text
from tenure.llm.protocols import base
from tenure.llm.protocols.base import media_of, openai_usage, text_of, user_text

KINDS: dict[str, Kind] = {"message": "text", "reasoning": "reasoning", "function_call": "call"}
CALL_ID = re.compile(r"[!-~]{1,64}")
HOSTED_BYTES = 64 * limits.KIB  # An item that is larger, as with a generated image, keeps its name.


class Encoder(base.Encoder):
    def head(self, setup: pb.RequestSetup, system: str, session_id: str) -> tuple[Json, str]:
        request: Json = {"model": setup.model_id, "stream": True, "store": False}
        if Quirk.NO_REASONING_OPTIONS not in self._quirks:
            request["include"] = ["reasoning.encrypted_content"]
        if Quirk.NO_CACHE_HINTS not in self._quirks:
            request["prompt_cache_key"] = session_id[-64:]
        functions = (self._described(tool, "parameters") for tool in setup.tools)
        request["tools"] = [{"type": "function", "strict": False, **each} for each in functions]
        request["input"] = []
        # The newest models put `instructions` after the input, where no cache reaches it.
        if system and self._revision and Quirk.NO_SYSTEM_ROLE not in self._quirks:
            request["input"].append({"type": "message", "role": "system", "content": system})
        elif system:
            request["instructions"] = system
        if setup.max_output_tokens:
            request["max_output_tokens"] = setup.max_output_tokens
        effort, summary = self._reasoning_options(setup)
        if effort:
            request["reasoning"] = {"effort": effort}
        if summary or (effort and not self._revision):
            request.setdefault("reasoning", {})["summary"] = "auto"
        if setup.tools_disabled:
            request["tool_choice"] = "none"
        return request, "input"

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Assistant):
            for item in self._items(entry):
                self._append(item)
        elif isinstance(entry, Result):
            self._append(
                {"type": "function_call_output", "call_id": entry.call_id, "output": entry.text}
            )
        else:
            content = [{"type": "input_text", "text": user_text(entry)}]
            content += map(_media, media_of(entry))
            self._append({"type": "message", "role": "user", "content": content})

    def _items(self, said: Assistant) -> list[Json]:
        """The provider pairs reasoning with the item after it by their ids. So an answer goes back
        whole, with its reasoning and all its ids, or else with neither."""
        blocks = [block for block in said.blocks if not isinstance(block, Hosted) or block.text]
        if any(isinstance(block, Hosted) for block in blocks):  # They would need storage.
            blocks = [block for block in blocks if not isinstance(block, Reasoning)]
        items = [(item, block.metadata) for block in blocks if (item := _item(block))]
        while items[-1][0]["type"] == "reasoning":  # With nothing after it, it is refused.
            items.pop()
        whole = any(item["type"] == "reasoning" and "id" in stored for item, stored in items)
        for item, stored in items:
            has_id = whole and "id" in stored
            if has_id:
                item["id"] = stored["id"]
            if item["type"] == "message" and has_id:
                item["status"], item["content"][0]["annotations"] = "completed", []
            elif item["type"] == "message" and self._revision:
                item["content"] = item["content"][0]["text"]
        return [item for item, _ in items]


def _media(media: Media) -> Json:
    if media.mime_type == PDF:
        return {"type": "input_file", "filename": media.name, "file_data": media.url}
    return {"type": "input_image", "image_url": media.url, "detail": "auto"}


def _item(block: object) -> Json | None:
    match block:
        case Text(text, metadata) | Hosted(metadata, text):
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
        self._text_streams = False

    def take(self, event: Json) -> bool:
        draft = self._draft
        match event.get("type"):
            case "response.output_text.delta":
                self._block(event, "text")
                draft.text.pieces.append(text_of(event["delta"]))
                self._text_streams = True
            case "response.refusal.delta":
                self._take_refusal(text_of(event["delta"]))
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
                self.at_work = True
            case "response.completed" | "response.incomplete" | "response.failed" as kind:
                self._end(event["response"], kind.removeprefix("response."))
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
        self._draft.weigh(block.provider_id, block.name)
        if done:  # Only now is `encrypted_content` whole.
            if arguments := text_of(item.get("arguments")):
                self._draft.weigh(arguments[sum(map(len, block.arguments)) :])  # What is new.
                block.arguments = [arguments]
            if block.kind == "hosted":
                block.metadata = item if len(str(item)) <= HOSTED_BYTES else {}
            elif block.kind == "text" and not self._text_streams:  # Some servers send it whole.
                texts = (text_of(part.get("text")) for part in item.get("content") or ())
                self._draft.text.pieces += filter(None, texts)
            kept = ("id", "phase", "encrypted_content")
            block.metadata |= {key: item[key] for key in kept if item.get(key)}
            self._draft.weigh(block.metadata)

    def _end(self, response: Json, status: str) -> None:
        usage = response.get("usage") or {}
        self._draft.usage = openai_usage(usage, "input_tokens", "output_tokens")
        status = response.get("status") or status
        if status == "failed" or response.get("error"):
            raise stream_error({"error": response.get("error")})
        self._finish(text_of((response.get("incomplete_details") or {}).get("reason")))
        self._finish(status)
        self.done = True


PROTOCOL = base.Protocol("/responses", lambda _: CALL_ID, Encoder, Decoder)

"""Anthropic's Messages."""

import re
from collections.abc import Iterator

import orjson

from tenure import v1 as pb
from tenure.core.files import PDF
from tenure.core.quirks import Quirk
from tenure.llm.draft import Block, Draft, Kind
from tenure.llm.errors import stream_error
from tenure.llm.lowering import Assistant, Call, Entry, Hosted, Json, Media, Reasoning, Result, Text
from tenure.llm.protocols import base
from tenure.llm.protocols.base import CACHED, count_of, media_of, text_of, user_text
from tenure.llm.sse import parse_json

KINDS: dict[str, Kind] = {
    "text": "text",
    "thinking": "reasoning",
    "redacted_thinking": "reasoning",
    "tool_use": "call",
}
CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")


class Encoder(base.Encoder):
    def head(self, setup: pb.RequestSetup, system: str, session_id: str) -> tuple[Json, str]:
        request: Json = {
            "model": setup.model_id,
            "stream": True,
            "max_tokens": setup.max_output_tokens,
            "tools": [self._described(tool, "input_schema") for tool in setup.tools],
            "messages": [],
        }
        if system:  # A summary has none, and its request is never sent again.
            request["system"] = [{"type": "text", "text": system}]
            if Quirk.NO_CACHE_HINTS not in self._quirks:
                # One mark ends what sessions share. The other, at the top, moves with the history.
                request["system"][0]["cache_control"] = request["cache_control"] = CACHED
        effort, summary = self._reasoning_options(setup)
        if effort or summary:
            request["thinking"] = {"type": "adaptive"}
        if summary:
            request["thinking"]["display"] = "summarized"
        if effort:
            request["output_config"] = {"effort": effort}
        if setup.tools_disabled:
            request["tool_choice"] = {"type": "none"}
        return request, "messages"

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Assistant):
            self._say("assistant", self._content(entry))
        elif isinstance(entry, Result):
            result = {"tool_use_id": entry.call_id, "content": entry.text, "is_error": entry.failed}
            self._say("user", [{"type": "tool_result", **result}])
        else:
            text = {"type": "text", "text": user_text(entry)}
            self._say("user", [text, *map(_media, media_of(entry))])

    def _say(self, role: str, content: list[Json]) -> None:
        """Roles alternate, and all of a turn's results must be in the one message after it."""
        if role == self._last.get("role"):
            self._last["content"] += content
        else:
            self._append({"role": role, "content": content})

    def _content(self, said: Assistant) -> list[Json]:
        content = list(_blocks(said))
        # Signed thinking must go back as it came. Otherwise, text after a call is refused.
        if not (self._revision and any(block["type"].endswith("thinking") for block in content)):
            content.sort(key=lambda block: block["type"] == "tool_use")
        return content


def _media(media: Media) -> Json:
    source = {"type": "base64", "media_type": media.mime_type, "data": media.base64}
    return {"type": "document" if media.mime_type == PDF else "image", "source": source}


def _blocks(said: Assistant) -> Iterator[Json]:
    hosted = [block.metadata for block in said.blocks if isinstance(block, Hosted)]
    # A call that the provider never finished is refused once anything follows it.
    begun, ended = ({text_of(raw.get(key)) for raw in hosted} for key in ("id", "tool_use_id"))
    paired = begun & ended - {""}
    for block in said.blocks:
        match block:
            case Hosted(raw) if text_of(raw.get("id", raw.get("tool_use_id"))) in paired:
                yield raw
            case Hosted() if paired:
                continue
            case Text(text) | Hosted(_, text) if text:
                yield {"type": "text", "text": text}
            case Reasoning(text, {"signature": signature}, signature_holds=True):
                yield {"type": "thinking", "thinking": text, "signature": signature}
            case Reasoning(_, {"redacted": data}, signature_holds=True):
                yield {"type": "redacted_thinking", "data": data}
            case Call(call_id, name, arguments):
                call = {"id": call_id, "name": name, "input": orjson.Fragment(arguments)}
                yield {"type": "tool_use", **call}


class Decoder(base.Decoder):
    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self._blocks: dict[int, Block] = {}
        self._usage: Json = {}

    def take(self, event: Json) -> bool:
        match event.get("type"):
            case "content_block_delta":
                self._delta(self._blocks[event["index"]], event["delta"])
            case "content_block_start":
                self._blocks[event["index"]] = self._start(event["content_block"])
                self.at_work = True
            case "content_block_stop":
                block = self._blocks[event["index"]]
                if block.kind == "hosted" and (written := "".join(block.arguments)):
                    block.metadata["input"] = parse_json(written.encode(errors="replace"))
            case "message_start":
                self._count(event["message"].get("usage"))
                return False
            case "message_delta":
                self._count(event.get("usage"))
                if reason := event["delta"].get("stop_reason"):
                    details = event["delta"].get("stop_details") or {}
                    why = (text_of(details.get(key)) for key in ("category", "explanation"))
                    self._finish(reason, " - ".join(filter(None, why)))
            case "message_stop":
                self.done = True
            case "error":
                raise stream_error(event)
            case _:
                return False
        return True

    def _start(self, opened: Json) -> Block:
        block = self._draft.open(KINDS.get(opened["type"], "hosted"))
        block.provider_id = text_of(opened.get("id"))
        block.name = text_of(opened.get("name") or opened["type"])
        if block.kind == "hosted":
            block.metadata = opened
        elif "data" in opened:
            block.metadata["redacted"] = opened["data"]
        self._draft.weigh(block.provider_id, block.name, block.metadata)
        self._delta(block, opened if block.kind != "hosted" else {})
        return block

    def _delta(self, block: Block, delta: Json) -> None:
        if text := text_of(delta.get("text")):
            self._draft.text.pieces.append(text)
        elif thinking := text_of(delta.get("thinking")):
            self._draft.reasoning.pieces.append(thinking)
        elif written := text_of(delta.get("partial_json")):
            block.arguments.append(written)
            self._draft.weigh(written)
        if signature := text_of(delta.get("signature")):
            block.metadata["signature"] = block.metadata.get("signature", "") + signature
            self._draft.weigh(signature)

    def _count(self, usage: Json | None) -> None:
        self._usage |= {key: value for key, value in (usage or {}).items() if value is not None}
        read = count_of(self._usage, "cache_read_input_tokens")
        written = count_of(self._usage, "cache_creation_input_tokens")
        self._draft.usage = pb.Usage(
            input_tokens=count_of(self._usage, "input_tokens") + read + written,
            output_tokens=count_of(self._usage, "output_tokens"),
            cache_read_tokens=read,
            cache_write_tokens=written,
            reasoning_tokens=count_of(self._usage.get("output_tokens_details"), "thinking_tokens"),
        )


def _headers(key: str) -> dict[str, str]:
    return {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})


PROTOCOL = base.Protocol("/messages", lambda _: CALL_ID, Encoder, Decoder, _headers)

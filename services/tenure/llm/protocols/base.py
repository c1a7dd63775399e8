"""What the protocols have in common."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import orjson

from tenure import v1 as pb
from tenure.core import notes
from tenure.core.markup import escape, tagged
from tenure.core.quirks import Quirk
from tenure.llm.draft import Draft
from tenure.llm.errors import MESSAGE_CHARACTERS, ModelError
from tenure.llm.finishes import BEST_FIRST, finish_of
from tenure.llm.lowering import Entry, Json, Media, System, User
from tenure.llm.sse import EventReader, parse_json

CACHED = {"type": "ephemeral"}
PLAIN_SCHEMA_DEPTH = 10


class Encoder:
    """A body whose last member is the list of messages, so that it grows at its end."""

    def __init__(self, setup: pb.RequestSetup, system: str, session_id: str) -> None:
        self._revision, self._quirks = setup.revision, set(setup.quirks)
        request, list_key = self.head(setup, system, session_id)
        extra = json.loads(setup.extra_body or "{}")
        # Tools that the provider runs itself come beside ours. Other fields override ours.
        ours, theirs = request.pop("tools", []), extra.pop("tools", [])
        if ours:
            request["tools"] = ours + theirs
        first = request.pop(list_key)
        fields = {key: value for key, value in (request | extra).items() if key != list_key}
        # The last message stays open, since the next entry may have to join it. The bytes before
        # it never change, so they are hashed only once.
        self._closed = bytearray(orjson.dumps(fields | {list_key: []}).removesuffix(b"]}"))
        self._closed_hash = hashlib.sha256(self._closed)
        self._last: Json = {}
        self._ending = b""
        for item in first:
            self._append(item)

    def head(self, setup: pb.RequestSetup, system: str, session_id: str) -> tuple[Json, str]:
        """The request without its history, and the key of the list that will hold that."""
        raise NotImplementedError

    def add(self, entry: Entry) -> None:
        raise NotImplementedError

    def body(self) -> bytes:
        self._ending = (orjson.dumps(self._last) if self._last else b"") + b"]}"
        return b"".join((self._closed, self._ending))

    def hash(self) -> bytes:
        whole = self._closed_hash.copy()
        whole.update(self._ending)
        return whole.digest()

    def _append(self, item: Json) -> None:
        if self._last:
            closed = orjson.dumps(self._last) + b","
            self._closed += closed
            self._closed_hash.update(closed)
        self._last = item

    def _described(self, tool: pb.ToolDefinition, schema_key: str) -> Json:
        schema: object = orjson.Fragment(tool.parameters)
        if Quirk.PLAIN_SCHEMAS in self._quirks:
            schema = plain_schema(json.loads(tool.parameters))
        return {"name": tool.name, "description": tool.description, schema_key: schema}

    def _reasoning_options(self, setup: pb.RequestSetup) -> tuple[str, bool]:
        """The effort to ask for, if any, and whether to ask for a summary of the thinking."""
        if Quirk.NO_REASONING_OPTIONS in self._quirks:
            return "", False
        summary = setup.show_thinking and Quirk.NO_THINKING_SUMMARY not in self._quirks
        return setup.reasoning_effort, summary


def plain_schema(schema: object, depth: int = 0) -> Json:
    """The part of a JSON Schema that every server takes. Of several types, the first stands."""
    given = schema if isinstance(schema, dict) and depth < PLAIN_SCHEMA_DEPTH else {}
    for choices in (given.get("anyOf"), given.get("oneOf")):
        if isinstance(choices, list) and choices and isinstance(choices[0], dict):
            given = choices[0] | given
    kind = given.get("type", "object" if "properties" in given else "string")
    plain: Json = {
        "type": text_of(kind[0] if isinstance(kind, list) and kind else kind) or "string"
    }
    if description := text_of(given.get("description")):
        plain["description"] = description
    if plain["type"] == "array":
        plain["items"] = plain_schema(given.get("items"), depth + 1)
    if isinstance(properties := given.get("properties"), dict):
        plain["properties"] = {name: plain_schema(s, depth + 1) for name, s in properties.items()}
        if isinstance(required := given.get("required"), list):
            plain["required"] = [name for name in properties if name in required]
    return plain


def user_text(entry: User | System) -> str:
    """Many models refuse, or ignore, a system message that is not the first."""
    if isinstance(entry, System):
        return tagged("system-update", escape(entry.text))
    if entry.agents:
        return f"{entry.text}\n\n[{notes.AGENTS_MENTIONED} {', '.join(entry.agents)}]"
    return entry.text


def media_of(entry: User | System) -> Sequence[Media]:
    return entry.media if isinstance(entry, User) else ()


class Decoder:
    """Fills a draft from a stream's bytes."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._reader = EventReader()
        self.done = False
        # The model has begun something that it may work on for long without a word, as when its
        # thinking is hidden or a call's arguments are sent whole. Pings then show that it lives.
        self.at_work = False

    def take(self, event: Json) -> bool:
        """Return whether the answer moved on. Pings do not count."""
        raise NotImplementedError

    def feed(self, chunk: bytes) -> bool:
        moved = False
        try:
            for data in self._reader.feed(chunk):
                self.done |= data == b"[DONE]"
                if data and not self.done:
                    moved |= self.take(parse_json(data))
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError, OverflowError):
            event = data[:MESSAGE_CHARACTERS].decode(errors="replace")
            raise ModelError(f"the stream has a malformed event: {event}", transient=True) from None
        finally:
            self._draft.settle()
        return moved

    def end(self) -> None:
        """Servers omit the finish reason or the last event. A stream with neither was cut."""
        self.feed(b"\n\n")
        self._draft.settle(last=True)
        if not (self.done or self._draft.finish):
            raise ModelError("the stream ended before the answer did", transient=True)
        self._draft.finish = self._draft.finish or pb.FINISH_STOP

    def _finish(self, reason: str, explanation: str = "") -> None:
        """Of several reasons the worst stands: `stop` may follow a refusal or a cut."""
        finish = finish_of(reason)
        if BEST_FIRST.index(finish) > BEST_FIRST.index(self._draft.finish):
            self._draft.finish = finish
            self._draft.why_declined = f"{reason} {explanation}".strip()

    def _take_refusal(self, piece: str) -> None:
        """OpenAI streams the explanation of a refusal in pieces, in place of the text."""
        draft = self._draft
        said = draft.why_declined if draft.finish == pb.FINISH_CONTENT_FILTER else ""
        draft.finish = pb.FINISH_CONTENT_FILTER
        draft.why_declined = (said + piece)[:MESSAGE_CHARACTERS]


def text_of(value: object) -> str:
    return value if isinstance(value, str) else ""


def count_of(table: Json | None, key: str) -> int:
    return min(max(int((table or {}).get(key) or 0), 0), 2**40)


def openai_usage(usage: Json, sent: str, written: str) -> pb.Usage:
    input_tokens, output_tokens = count_of(usage, sent), count_of(usage, written)
    reasoning_tokens = count_of(usage.get(f"{written}_details"), "reasoning_tokens")
    # xAI and Gemini leave reasoning out of the output. Their totals have it.
    hidden = count_of(usage, "total_tokens") - input_tokens - output_tokens
    if input_tokens and hidden > 0:
        output_tokens, reasoning_tokens = output_tokens + hidden, reasoning_tokens or hidden
    elif reasoning_tokens > output_tokens and "total_tokens" not in usage:
        output_tokens += reasoning_tokens
    cost = usage.get("cost")  # OpenRouter's, in dollars.
    return pb.Usage(
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cost_usd=cost if isinstance(cost, float) and 0 < cost < 1e6 else 0,
        cache_read_tokens=count_of(usage.get(f"{sent}_details"), "cached_tokens"),
        cache_write_tokens=count_of(usage.get(f"{sent}_details"), "cache_write_tokens"),
        reasoning_tokens=reasoning_tokens,
    )


@dataclass(frozen=True)
class Protocol:
    path: str
    valid_call_id: Callable[[pb.RequestSetup], re.Pattern[str]]
    encoder: type[Encoder]
    decoder: type[Decoder]
    headers: Callable[[str], dict[str, str]] = lambda key: (
        {"authorization": f"Bearer {key}"} if key else {}
    )

"""What the protocols have in common."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import orjson

from tenure import v1 as pb
from tenure.core import notes
from tenure.core.markup import escape, tagged
from tenure.llm.draft import Draft
from tenure.llm.errors import ModelError
from tenure.llm.lowering import Entry, Json, Media, System, User
from tenure.llm.sse import EventReader, parse_json


class Encoder:
    """A body whose last member is the list of messages, so that it grows at its end."""

    def __init__(self, setup: pb.RequestSetup, system: str, session_id: str) -> None:
        request, list_key = self.head(setup, system, session_id)
        extra = json.loads(setup.extra_body or "{}")
        # Tools that the provider runs itself come beside ours. Other fields override ours.
        ours, theirs = request.pop("tools", []), extra.pop("tools", [])
        if ours:
            request["tools"] = ours + theirs
        first = request.pop(list_key)
        fields = {key: value for key, value in (request | extra).items() if key != list_key}
        self._body = bytearray(orjson.dumps(fields | {list_key: first}).removesuffix(b"]}"))

    def head(self, setup: pb.RequestSetup, system: str, session_id: str) -> tuple[Json, str]:
        """The request without its history, and the key of the list that will hold that."""
        raise NotImplementedError

    def add(self, entry: Entry) -> None:
        raise NotImplementedError

    def body(self) -> bytes:
        return b"".join((self._body, b"]}"))

    def _append(self, item: Json) -> None:
        self._body += b"" if self._body.endswith(b"[") else b","
        self._body += orjson.dumps(item)


def user_text(entry: User | System) -> str:
    """Many models refuse, or ignore, a system message that is not the first."""
    if isinstance(entry, System):
        return tagged("system-update", escape(entry.text))
    if entry.agents:
        return f"{entry.text}\n\n[{notes.AGENTS_MENTIONED} {', '.join(entry.agents)}]"
    return entry.text


def media_of(entry: User | System) -> Sequence[Media]:
    return entry.media if isinstance(entry, User) else ()


def described(tool: pb.ToolDefinition, schema_key: str) -> Json:
    schema = orjson.Fragment(tool.parameters)
    return {"name": tool.name, "description": tool.description, schema_key: schema}


class Decoder:
    """Fills a draft from a stream's bytes."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._reader = EventReader()
        self.done = False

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
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
            message = f"the stream has a malformed event: {data[:200].decode(errors='replace')}"
            raise ModelError(message, transient=True) from None
        finally:
            self._draft.settle()
        return moved

    def end(self) -> None:
        """Servers omit the finish reason or the last event. A stream with neither was cut."""
        self.feed(b"\n\n")
        if not (self.done or self._draft.finish):
            raise ModelError("the stream ended before the answer did", transient=True)
        self._draft.finish = self._draft.finish or pb.FINISH_STOP


def text_of(value: object) -> str:
    return value if isinstance(value, str) else ""


def count_of(table: Json | None, key: str) -> int:
    return min(max(int((table or {}).get(key) or 0), 0), 2**40)


def openai_usage(usage: Json, sent: str, written: str) -> pb.Usage:
    return pb.Usage(
        input_tokens=count_of(usage, sent),
        output_tokens=count_of(usage, written),
        cache_read_tokens=count_of(usage.get(f"{sent}_details"), "cached_tokens"),
        cache_write_tokens=count_of(usage.get(f"{sent}_details"), "cache_write_tokens"),
        reasoning_tokens=count_of(usage.get(f"{written}_details"), "reasoning_tokens"),
    )


@dataclass(frozen=True)
class Protocol:
    path: str
    valid_call_id: re.Pattern[str]
    encoder: type[Encoder]
    decoder: type[Decoder]
    headers: Callable[[str], dict[str, str]] = lambda key: (
        {"authorization": f"Bearer {key}"} if key else {}
    )
    default_output: int = 0  # Where a request must name a limit.

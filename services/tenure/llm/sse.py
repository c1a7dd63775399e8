"""Server-sent events, from bytes that may be split anywhere."""

import json
from typing import Any

import orjson

from tenure.core import limits
from tenure.llm.errors import ModelError

MAX_LINE_BYTES = 8 * limits.ANSWER_BYTES


class EventReader:
    """Gives each event's data. Only a line feed ends a line: U+2028 is legal inside JSON."""

    def __init__(self) -> None:
        self._partial_line = bytearray()
        self._data = b""

    def feed(self, chunk: bytes) -> list[bytes]:
        lines = chunk.split(b"\n")
        rest = lines.pop()
        if self._partial_line and lines:
            lines[0] = bytes(self._partial_line + lines[0])
            self._partial_line.clear()
        self._partial_line += rest
        if len(self._partial_line) + len(self._data) > MAX_LINE_BYTES:
            raise ModelError("the stream has an event of over 16 MiB")

        events = []
        data = self._data
        for line in lines:
            if line.startswith(b"data:"):
                data += line[5:]
            elif data and line in (b"", b"\r"):
                events.append(data.strip())
                data = b""
        self._data = data
        return events


def parse_json(data: bytes) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        # orjson refuses half of a surrogate pair, which a delta may end in.
        return json.loads(data.decode(errors="replace"))

"""A log as JSON Lines.

    {"content": {...}}                 a piece, before the events that need it
    {"id": ..., "seq": ..., ...}       an event
    {"checks": [...]}                  a CRC-32 of each line since the last such
    {"end": true}

An event with fields that this release does not know also has `protobuf`, with all of its bytes.
"""

import base64
import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import orjson
from google.protobuf import json_format
from google.protobuf.message import DecodeError

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.core.formats import from_later_release

Json = dict[str, Any]

END = b'{"end":true}\n'
LINE_BYTES = 64 * 2**20


def lines_of(frame: pb.HistoryResponse) -> Iterator[bytes]:
    lines = [{"content": json_format.MessageToDict(piece)} for piece in frame.contents]
    lines += [_event_line(event) for batch in frame.batches for event in batch.events]
    for line in [*lines, {"checks": list(map(_check, lines))}]:
        yield orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)


def frames_in(lines: Iterable[bytes]) -> Iterator[pb.HistoryResponse]:
    """Each has passed its checks. That the export is whole is known only at the end."""
    unchecked: list[tuple[int, Json]] = []
    last_seqs: dict[str, int] = {}
    number, ended = 0, False
    for number, text in enumerate(lines, 1):
        if not (text := text.removeprefix(b"\xef\xbb\xbf").strip()):
            continue
        line = _parse(number, text)
        if ended := "end" in line:
            _compare(unchecked, [], number)
        elif "checks" in line:
            _compare(unchecked, line["checks"], number)
            yield _frame(unchecked, last_seqs)
            unchecked = []
        else:
            unchecked.append((number, line))
    if not (ended and last_seqs):
        raise _damaged(number + 1, "the export is cut off here" if number else "the file is empty")


def _event_line(event: pb.Event) -> Json:
    line: Json = json_format.MessageToDict(event, always_print_fields_with_no_presence=True)
    if from_later_release([event]):
        line["protobuf"] = base64.b64encode(event.SerializeToString()).decode()
    return line


def _check(line: Json) -> int:
    """Of the values, so that spaces, line ends and the order of keys may change."""
    return zlib.crc32(orjson.dumps(_plain(line), option=orjson.OPT_SORT_KEYS))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return (
        int(value)
        if isinstance(value, float) and abs(value) < 2**53 and value.is_integer()
        else value
    )


def _parse(number: int, text: bytes) -> Json:
    try:
        line = orjson.loads(text)
    except orjson.JSONDecodeError:
        raise _damaged(number, "it is not whole JSON in UTF-8") from None
    if not isinstance(line, dict) or not isinstance(line.get("checks", []), list):
        raise _damaged(number, "it is not a line of an export")
    return line


def _compare(lines: list[tuple[int, Json]], checks: list[object], number: int) -> None:
    for line, check in itertools.zip_longest(lines, checks):
        if line is None or _check(line[1]) != check:
            problem = "it was changed or added, or a line before it is missing"
            raise _damaged(line[0] if line else number, problem)


def _frame(lines: list[tuple[int, Json]], last_seqs: dict[str, int]) -> pb.HistoryResponse:
    frame = pb.HistoryResponse()
    for number, line in lines:
        try:
            if "content" in line:
                json_format.ParseDict(line["content"], frame.contents.add())
                continue
            event = (
                pb.Event.FromString(base64.b64decode(line["protobuf"]))
                if "protobuf" in line
                else json_format.ParseDict(line, pb.Event())
            )
        except (json_format.ParseError, DecodeError, ValueError, TypeError) as error:
            raise _damaged(number, f"a later release may have written it: {error}"[:300]) from None
        if event.seq not in (0, expected := last_seqs.get(event.session_id, -1) + 1):
            raise _damaged(number, f"event {expected} is missing before it")
        last_seqs[event.session_id] = event.seq
        if not frame.batches or event.seq == 0:
            frame.batches.add()
        frame.batches[-1].events.append(event)
    return frame


def _damaged(number: int, problem: str) -> TenureError:
    return TenureError(pb.ERROR_REASON_UNDECODABLE, f"line {number}: {problem}")

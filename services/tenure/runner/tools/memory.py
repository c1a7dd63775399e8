"""`recall` and `skill`: what the model can look up beside its files."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from pydantic import Field

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.errors import TenureError
from tenure.core.files import TEXT
from tenure.core.hosted import hosted_text
from tenure.core.text import one_line
from tenure.runner.tools.base import Scope, Tool, ToolError

HITS = 20
SNIPPET_CHARACTERS = 300
NOTICE_BYTES = 200


class LoadSkill(Tool):
    """Load a skill's instructions, by the name under which it is offered."""

    tool_name = "skill"
    read_only = True

    name: str

    async def run(self, scope: Scope) -> str:
        skills = await scope.library.skills()
        if self.name not in skills:
            raise ToolError(f"There is no such skill. On offer: {', '.join(skills) or 'none'}.")
        return (
            f"{skills[self.name].text}\n\n[This skill's files are in {skills[self.name].folder}.]"
        )


@dataclass(frozen=True)
class Record:
    """One thing that was said or done. If its text is stored apart, this has only its ends."""

    seq: int
    label: str
    text: str
    stored: str = ""


class Recall(Tool):
    """Search or read this session's whole history, including what is summarized or was left out.

    `query` finds the entries that hold all of its words. `seq` or `output` reads one entry, or with
    `query`, searches within it.
    """

    tool_name = "recall"
    read_only = True

    query: str = Field("", max_length=1000)
    seq: int | None = Field(None, ge=0, lt=2**62, description="An entry's number, from a search.")
    output: str = Field("", pattern="^([0-9a-f]{64})?$", description="A stored output's handle.")
    offset: int = Field(0, ge=0, description="The character of the entry to read from.")

    async def run(self, scope: Scope) -> str:
        words = self.query.lower().split()
        if self.seq is None and not self.output:
            if not words:
                raise ToolError("Give a query, a seq or an output.")
            return await self._search(scope, words)
        text = await self._entry(scope)
        if words:
            return await scope.in_thread(_lines_with, text, words)
        if self.offset and self.offset >= len(text):
            raise ToolError(f"The entry has only {len(text)} characters.")
        room = scope.output_bytes - NOTICE_BYTES
        part = text[self.offset : self.offset + room].encode()[:room].decode(errors="ignore")
        part = "".join(part.splitlines(keepends=True)[: limits.SHOWN_OUTPUT_LINES - 2])
        end = self.offset + len(part)
        return (
            part if end >= len(text) else f"{part}\n[It goes on at offset={end}, of {len(text)}.]"
        )

    async def _entry(self, scope: Scope) -> str:
        if self.seq is None:
            return await _whole(scope, Record(0, "", "", self.output))
        events = await scope.library.log.events.page(scope.library.session, self.seq - 1, items=1)
        record = _record(events[0]) if events else None
        if record is None:
            raise ToolError(f"There is no entry {self.seq}.")
        return await _whole(scope, record)

    async def _search(self, scope: Scope, words: list[str]) -> str:
        hits: list[str] = []
        found = 0
        async for record in _records(scope):
            text = await _whole(scope, record)
            is_long = len(text) > limits.SHOWN_OUTPUT_BYTES
            at = await scope.in_thread(_find, text, words) if is_long else _find(text, words)
            if at >= 0:
                found += 1
                hits.append(f"seq {record.seq} [{record.label}]: {_around(text, at)}")
                if len(hits) > HITS:  # The oldest and the newest say most.
                    del hits[HITS // 2]
        if found > HITS:
            hits.insert(HITS // 2, f"[{found - HITS} more between these; add words to narrow it.]")
        return "\n".join(hits) or "Nothing matches."


async def _records(scope: Scope) -> AsyncIterator[Record]:
    """All but earlier recalls, which would match every query that they once answered."""
    library, recalls = scope.library, set[str]()
    async for event in library.log.events.between(library.session, -1):
        scope.stop.check()
        calls = (part.tool for part in event.answer_ended.parts)
        recalls.update(call.id for call in calls if call.name == Recall.tool_name)
        if event.tool_ended.call_id not in recalls and (record := _record(event)):
            yield record
        for file in event.input_admitted.input.files:
            if file.mime_type == TEXT:
                label = f"attachment {file.name}, output={file.content.hash}"
                yield Record(event.seq, label, "", file.content.hash)


def _record(event: pb.Event) -> Record | None:
    match event.WhichOneof("body"):
        case "input_admitted":
            return Record(event.seq, "user", event.input_admitted.input.text)
        case "answer_ended":
            texts = [
                hosted_text(part, most=None)
                if part.HasField("hosted_tool")
                else part.text or part.reasoning or f"{part.tool.name}({part.tool.arguments})"
                for part in event.answer_ended.parts
                if part.tool.name != Recall.tool_name
            ]
            return Record(event.seq, "assistant", "\n".join(texts))
        case "tool_ended":
            result = event.tool_ended.result
            text = f"{result.error}\n{result.output}" if result.error else result.output
            return Record(event.seq, "tool result", text, result.full_output.hash)
    return None


async def _whole(scope: Scope, record: Record) -> str:
    if not record.stored:
        return record.text
    try:
        data = await scope.library.log.contents.whole(scope.library.session.id, record.stored)
    except TenureError as error:
        raise ToolError(f"The stored output cannot be read: {error}") from None
    return await scope.in_thread(data.decode, "utf-8", "replace")


def _find(text: str, words: list[str]) -> int:
    """Where the words stand together, or else the longest of them; -1 if one is missing."""
    lowered = text.lower()
    if not all(word in lowered for word in words):
        return -1
    together = lowered.find(" ".join(words))
    return together if together >= 0 else lowered.find(max(words, key=len))


def _around(text: str, at: int) -> str:
    start = max(0, at - SNIPPET_CHARACTERS // 3)
    return "…" * (start > 0) + one_line(
        text[start : start + SNIPPET_CHARACTERS], SNIPPET_CHARACTERS
    )


def _lines_with(text: str, words: list[str]) -> str:
    hits: list[str] = []
    offset = 0
    for line in text.splitlines(keepends=True):
        if (at := _find(line, words)) >= 0:
            if len(hits) == 5 * HITS:
                return "\n".join([*hits, "[There are more; add words to narrow it.]"])
            hits.append(f"offset {offset}: {_around(line, at)}")
        offset += len(line)
    return "\n".join(hits) or "Nothing matches."

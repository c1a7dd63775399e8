"""History in a form that knows no protocol. Each rule about what a model may be shown is here."""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson

from tenure import v1 as pb
from tenure.core import notes
from tenure.core.compaction.checkpoint import render_checkpoint
from tenure.core.files import TEXT, file_label, files_in
from tenure.core.history import is_spoken
from tenure.core.ids import TOOL_NAME
from tenure.core.markup import escape, tagged

Json = dict[str, Any]

NO_OUTPUT = "(no output)"


@dataclass(slots=True)
class Media:
    """An image or a PDF."""

    name: str
    mime_type: str
    base64: str

    @property
    def url(self) -> str:
        return f"data:{self.mime_type};base64,{self.base64}"


@dataclass(slots=True)
class User:
    text: str
    media: Sequence[Media] = ()
    agents: Sequence[str] = ()


@dataclass(slots=True)
class System:
    """In the middle of a conversation."""

    text: str


@dataclass(slots=True)
class Text:
    text: str
    metadata: Json


@dataclass(slots=True)
class Reasoning:
    text: str
    metadata: Json
    signature_holds: bool  # All that came before it is as it was when it was signed.


@dataclass(slots=True)
class Hosted:
    """The call or the result of a tool that the provider ran."""

    metadata: Json


@dataclass(slots=True)
class Call:
    id: str
    name: str
    arguments: str  # Always a JSON object.
    metadata: Json


@dataclass(slots=True)
class Assistant:
    blocks: list[Text | Reasoning | Hosted | Call] = field(default_factory=list)


@dataclass(slots=True)
class Result:
    call_id: str
    text: str
    failed: bool


Entry = User | System | Assistant | Result


class Lowering:
    """Lowers the messages of one request, in order. Each must have all its results."""

    def __init__(
        self, model: str, valid_call_id: re.Pattern[str], signed_from_seq: int, media_from_seq: int
    ) -> None:
        self._signed_from_seq, self._media_from_seq = signed_from_seq, media_from_seq
        self._model = model
        self._valid_call_id = valid_call_id
        self._used_call_ids: set[str] = set()

    def lower(self, message: pb.Message, contents: Mapping[str, bytes]) -> Iterator[Entry]:
        """`contents` has the bytes of the message's files, by hash."""
        if not is_spoken(message):
            return
        files = list(files_in(message))
        refused = message.seq < self._media_from_seq
        match message.WhichOneof("body"):
            case "assistant":
                yield from self._answer(message.assistant, message.seq >= self._signed_from_seq)
                if files:  # Not every protocol has room for them in a result.
                    yield _user(notes.FILES_OF_CALLS, files, contents, refused)
            case "compaction":
                yield _user(render_checkpoint(message.compaction), files, contents, refused)
            case "system":
                yield System(message.system.text)
            case "shell":
                output = _result_text(message.shell.call.result)
                yield User(f"Shell command: {message.shell.command}\n\n{output}")
            case "synthetic":
                yield User(message.synthetic.text)
            case "user":
                said = _user(message.user.text, files, contents, refused)
                said.agents = message.user.agents
                yield said

    def _answer(self, answer: pb.AssistantMessage, signature_holds: bool) -> list[Entry]:
        same_model = answer.model == self._model
        # A signature is good only for its own model, and only on a block that ended.
        replayable = same_model and not answer.HasField("error")
        said, results = Assistant(), []
        for part in answer.parts:
            stored = part.provider_metadata if replayable else ""
            metadata = json.loads(stored) if stored else {}
            if part.HasField("tool"):
                call = self._call(part.tool, metadata)
                said.blocks.append(call)
                results.append(
                    Result(call.id, _result_text(part.tool.result), bool(part.tool.result.error))
                )
            elif part.HasField("reasoning") and same_model:
                if part.reasoning or metadata:
                    said.blocks.append(Reasoning(part.reasoning, metadata, signature_holds))
            elif part.HasField("hosted_tool") and metadata:
                said.blocks.append(Hosted(metadata))
            elif part.reasoning.strip():
                said.blocks.append(Text(f"{part.reasoning}\n\n", {}))
            elif part.text.strip():
                said.blocks.append(Text(part.text, metadata))
        # No protocol takes an answer that is only reasoning.
        spoke = any(isinstance(block, Text | Call) for block in said.blocks)
        return [said, *results] if spoke else []

    def _call(self, call: pb.ToolCall, metadata: Json) -> Call:
        theirs = call.provider_id
        usable = theirs not in self._used_call_ids and self._valid_call_id.fullmatch(theirs)
        call_id = theirs if usable else call.id
        self._used_call_ids.add(call_id)
        # Servers refuse a history with a malformed call. Its result says what was wrong with it.
        name = call.name if TOOL_NAME.fullmatch(call.name) else "invalid_tool"
        arguments = call.arguments if is_json_object(call.arguments) else "{}"
        return Call(call_id, name, arguments, metadata)


def _user(
    text: str, files: Iterable[pb.File], contents: Mapping[str, bytes], media_refused: bool
) -> User:
    texts, media = [text], []
    for file in files:
        data, label = contents[file.content.hash], escape(file_label(file))
        if file.mime_type == TEXT:
            texts.append(
                f"{label}\n{tagged('attachment', escape(data.decode('utf-8-sig', 'replace')))}"
            )
        elif media_refused:
            texts.append(f"{label} {notes.MEDIA_REFUSED}")
        else:
            texts.append(label)
            media.append(
                Media(file.name or "file", file.mime_type, base64.b64encode(data).decode())
            )
    return User("\n\n".join(texts), media)


def is_json_object(text: str) -> bool:
    try:
        return isinstance(orjson.loads(text), dict)
    except orjson.JSONDecodeError:
        return False


def _result_text(result: pb.ToolResult) -> str:
    if result.error:
        return f"Error: {result.error}\n{result.output}".rstrip("\n")
    return result.output if result.output.strip() else NO_OUTPUT

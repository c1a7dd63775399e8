"""History in a form that knows no protocol. Each rule about what a model may be shown is here."""

import base64
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import orjson

from tenure import v1 as pb
from tenure.core import notes
from tenure.core.compaction.checkpoint import render_checkpoint
from tenure.core.files import TEXT, file_label, files_in
from tenure.core.history import is_spoken
from tenure.core.hosted import hosted_text
from tenure.core.ids import TOOL_NAME
from tenure.core.markup import escape, tagged
from tenure.core.quirks import Quirk

Json = dict[str, Any]

# A change to what a given history becomes, here or in an encoder, needs a new revision, and must
# leave the earlier ones as they are: `tenure explain` rebuilds each turn by the one that it had.
#   1: short stand-ins for unusable call ids; providers' tools as text; Anthropic's blocks in their
#      order; Responses' items as its SDK has them.
REVISION = 1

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

    metadata: Json  # Empty if it cannot go back as it came.
    text: str = ""  # What then stands in for it.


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


@dataclass(slots=True)
class MediaFilter:
    """Is shown a request's files in order, and says which of them are given only by name."""

    refused_before_seq: int
    too_many: int  # This many more are over the bound on a request's bytes.

    def why_not(self, message: pb.Message, file: pb.File) -> str:
        if file.mime_type == TEXT:
            return ""
        self.too_many -= 1
        if message.seq < self.refused_before_seq:
            return notes.MEDIA_REFUSED
        return notes.MEDIA_LEFT_OUT if self.too_many >= 0 else ""


class Lowering:
    """Lowers the messages of one request, in order. Each must have all its results."""

    def __init__(
        self,
        model: str,
        setup: pb.RequestSetup,
        valid_call_id: re.Pattern[str],
        signed_from_seq: int = 0,
        media_from_seq: int = 0,
    ) -> None:
        self._model, self._revision, self._quirks = model, setup.revision, set(setup.quirks)
        self._signed_from_seq = signed_from_seq
        self._media = MediaFilter(media_from_seq, setup.media_left_out)
        self._valid_call_id = valid_call_id
        self._used_call_ids: set[str] = set()

    def wanted(self, messages: Iterable[pb.Message]) -> set[str]:
        """The hashes of the files that `lower` will need, if it is given these messages next."""
        files = [(message, file) for message in messages for file in files_in(message)]
        media = copy(self._media) if files else self._media
        return {file.content.hash for message, file in files if not media.why_not(message, file)}

    def lower(self, message: pb.Message, contents: Mapping[str, bytes]) -> Iterator[Entry]:
        """`contents` has the bytes of the message's files, by hash."""
        if not is_spoken(message):
            return
        match message.WhichOneof("body"):
            case "assistant":
                yield from self._answer(message.assistant, message.seq >= self._signed_from_seq)
                if any(files_in(message)):  # Not every protocol has room for them in a result.
                    yield self._user(notes.FILES_OF_CALLS, message, contents)
            case "compaction":
                yield self._user(render_checkpoint(message.compaction), message, contents)
            case "system":
                yield System(message.system.text)
            case "shell":
                output = _result_text(message.shell.call.result)
                yield User(f"Shell command: {message.shell.command}\n\n{output}")
            case "synthetic":
                yield User(message.synthetic.text)
            case "user":
                said = self._user(message.user.text, message, contents)
                said.agents = message.user.agents
                yield said

    def _answer(self, answer: pb.AssistantMessage, signature_holds: bool) -> list[Entry]:
        same_model = answer.model == self._model
        no_reasoning = Quirk.NO_PAST_REASONING in self._quirks or (
            Quirk.OWN_REASONING_ONLY in self._quirks and not same_model
        )
        # A signature is good only for its own model, and only on a block that ended.
        replayable = same_model and not (no_reasoning or answer.HasField("error"))
        said, results = Assistant(), []
        for part in answer.parts:
            stored = part.provider_metadata if replayable else ""
            metadata = _writable(stored) if stored else {}
            if part.HasField("tool"):
                call = self._call(part.tool, metadata)
                said.blocks.append(call)
                results.append(
                    Result(call.id, _result_text(part.tool.result), bool(part.tool.result.error))
                )
            elif part.HasField("hosted_tool"):
                text = f"{hosted_text(part)}\n\n" if self._revision else ""
                said.blocks.append(Hosted(metadata, text))
            elif part.HasField("text"):
                said.blocks += [Text(part.text, metadata)] if part.text.strip() else []
            elif no_reasoning:
                continue
            elif same_model and (part.reasoning or metadata):
                said.blocks.append(Reasoning(part.reasoning, metadata, signature_holds))
            elif part.reasoning.strip():
                said.blocks.append(Text(f"{part.reasoning}\n\n", {}))
        # No protocol takes an answer that is only reasoning.
        spoke = any(
            isinstance(block, Text | Call) or (isinstance(block, Hosted) and block.text)
            for block in said.blocks
        )
        return [said, *results] if spoke else []

    def _call(self, call: pb.ToolCall, metadata: Json) -> Call:
        theirs = call.provider_id
        usable = theirs not in self._used_call_ids and self._valid_call_id.fullmatch(theirs)
        call_id = theirs if usable else _short_id(call.id) if self._revision else call.id
        self._used_call_ids.add(call_id)
        # Servers refuse a history with a malformed call. Its result says what was wrong with it.
        name = call.name if TOOL_NAME.fullmatch(call.name) else "invalid_tool"
        arguments = call.arguments if is_json_object(call.arguments) else "{}"
        return Call(call_id, name, arguments, metadata)

    def _user(self, text: str, message: pb.Message, contents: Mapping[str, bytes]) -> User:
        texts, media = [text], []
        for file in files_in(message):
            label = escape(file_label(file))
            if why_not := self._media.why_not(message, file):
                texts.append(f"{label} {why_not}")
            elif file.mime_type == TEXT:
                attached = contents[file.content.hash].decode("utf-8-sig", "replace")
                texts.append(f"{label}\n{tagged('attachment', escape(attached))}")
            else:
                texts.append(label)
                encoded = base64.b64encode(contents[file.content.hash]).decode()
                media.append(Media(file.name or "file", file.mime_type, encoded))
        return User("\n\n".join(texts), media)


def _short_id(call_id: str) -> str:
    """Nine letters or digits, which is all that Mistral takes, and which every server does."""
    return base64.b32encode(hashlib.sha256(call_id.encode()).digest()[:10])[:9].decode()


def _writable(stored: str) -> Json:
    """Metadata is the provider's own. What cannot be put in a request, such as a value that is
    nested hundreds deep, is dropped."""
    try:
        metadata = json.loads(stored)
        orjson.dumps([[[[metadata]]]])  # As deep as it will lie in the request.
    except (ValueError, TypeError, RecursionError):
        return {}
    return metadata if isinstance(metadata, dict) else {}


def is_json_object(text: str) -> bool:
    try:
        return isinstance(orjson.loads(text), dict)
    except orjson.JSONDecodeError:
        return False


def _result_text(result: pb.ToolResult) -> str:
    if result.error:
        return f"Error: {result.error}\n{result.output}".rstrip("\n")
    return result.output if result.output.strip() else NO_OUTPUT

"""History in a form that knows no protocol. Each rule about what a model may be shown is here."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import orjson

from tenure import v1 as pb
from tenure.core.compaction.checkpoint import render_checkpoint
from tenure.core.history import is_spoken

Json = dict[str, Any]

NO_OUTPUT = "(no output)"
TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


@dataclass(slots=True)
class User:
    text: str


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

    def __init__(self, model: str, valid_call_id: re.Pattern[str], signed_from_seq: int) -> None:
        self._signed_from_seq = signed_from_seq
        self._model = model
        self._valid_call_id = valid_call_id
        self._used_call_ids: set[str] = set()

    def lower(self, message: pb.Message) -> Iterator[Entry]:
        if not is_spoken(message):
            return
        if message.HasField("assistant"):
            yield from self._answer(message.assistant, message.seq >= self._signed_from_seq)
        elif message.HasField("compaction"):
            yield User(render_checkpoint(message.compaction))
        elif message.HasField("system"):
            yield System(message.system.text)
        else:
            yield User(message.user.text or message.synthetic.text)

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
        return [said, *results]

    def _call(self, call: pb.ToolCall, metadata: Json) -> Call:
        theirs = call.provider_id
        usable = theirs not in self._used_call_ids and self._valid_call_id.fullmatch(theirs)
        call_id = theirs if usable else call.id
        self._used_call_ids.add(call_id)
        # Servers refuse a history with a malformed call. Its result says what was wrong with it.
        name = call.name if TOOL_NAME.fullmatch(call.name) else "invalid_tool"
        arguments = call.arguments if is_json_object(call.arguments) else "{}"
        return Call(call_id, name, arguments, metadata)


def is_json_object(text: str) -> bool:
    try:
        return isinstance(orjson.loads(text), dict)
    except orjson.JSONDecodeError:
        return False


def _result_text(result: pb.ToolResult) -> str:
    if result.error:
        return f"Error: {result.error}\n{result.output}".rstrip("\n")
    return result.output if result.output.strip() else NO_OUTPUT

"""An answer while it streams, in a form that knows no protocol."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.ids import new_id
from tenure.core.text import well_formed
from tenure.llm.lowering import is_json_object

CUT_CALL = "The answer reached its length limit in the middle of this call, so it was not run."


class Prose:
    """Text that arrives in pieces, which may split a surrogate pair."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.utf8 = bytearray()

    def settle(self, *, last: bool = False) -> bool:
        """Move the pieces into `utf8`, but for a half pair whose other half may follow."""
        if not self.pieces:
            return False
        text = "".join(self.pieces)
        self.pieces.clear()
        if not text.isascii():
            if not last and "\ud800" <= text[-1] <= "\udbff":
                self.pieces.append(text[-1])
                text = text[:-1]
            text = well_formed(text)
        self.utf8 += text.encode()
        return True

    def whole(self) -> str:
        self.settle(last=True)
        return self.utf8.decode()

    def cut(self, size: int) -> None:
        self.pieces.clear()
        self.utf8[:] = self.utf8[:size].decode(errors="ignore").encode()


@dataclass
class CallDraft:
    provider_id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)


class Draft:
    def __init__(self, on_prose: Callable[[], None] = lambda: None) -> None:
        self.text, self.reasoning = Prose(), Prose()
        self.reasoning_metadata: dict[str, Any] = {}
        self.calls: list[CallDraft] = []
        self.other_bytes = 0  # Of calls and metadata.
        self.too_large = False
        self.finish = pb.FINISH_UNSPECIFIED
        self.usage = pb.Usage()
        self._on_prose = on_prose

    def settle(self) -> None:
        grew = self.text.settle() | self.reasoning.settle()
        size = len(self.text.utf8) + len(self.reasoning.utf8) + self.other_bytes
        if size > limits.ANSWER_BYTES or len(self.calls) > limits.ANSWER_CALLS:
            self.too_large, self.finish = True, pb.FINISH_LENGTH
            self.reasoning.cut(limits.ANSWER_BYTES)
            self.text.cut(limits.ANSWER_BYTES - len(self.reasoning.utf8))
            self.reasoning_metadata.clear()
            self.calls.clear()
        if grew:
            self._on_prose()

    def prose_parts(self) -> list[pb.Part]:
        """What is kept of an answer that was cut: half a call is never run."""
        parts = []
        if (reasoning := self.reasoning.whole()) or self.reasoning_metadata:
            metadata = _dump(self.reasoning_metadata)
            parts.append(pb.Part(reasoning=reasoning, provider_metadata=metadata))
        if text := self.text.whole():
            parts.append(pb.Part(text=text))
        return parts

    def call_parts(self) -> list[pb.Part]:
        return [
            pb.Part(
                tool=pb.ToolCall(
                    id=new_id("call"),
                    provider_id=well_formed(call.provider_id),
                    name=well_formed(call.name),
                    arguments=well_formed("".join(call.arguments)),
                ),
                provider_metadata=_dump(call.metadata),
            )
            for call in self.calls
        ]


def cut_call(ended: pb.AnswerEnded) -> pb.ToolCall | None:
    """The call whose arguments the output limit cut, if it cut one."""
    if ended.finish != pb.FINISH_LENGTH or not ended.parts or not ended.parts[-1].HasField("tool"):
        return None
    last = ended.parts[-1].tool
    return None if is_json_object(last.arguments) else last


def _dump(metadata: dict[str, Any]) -> str:
    return well_formed(json.dumps(metadata, ensure_ascii=False)) if metadata else ""

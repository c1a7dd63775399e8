"""An answer while it streams, in a form that knows no protocol."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.ids import new_id
from tenure.core.text import well_formed
from tenure.llm.errors import CutAnswer, Declined, EmptyAnswer, ModelError
from tenure.llm.lowering import Json, is_json_object
from tenure.llm.think_tags import ThinkTags

CUT_CALL = "The answer reached its length limit in the middle of this call, so it was not run."
# How open models' templates end a call. A server with no parser for them leaves that in the text.
CALL_ENDINGS = ("</tool_call>", "</function>", "</function_calls>")

Kind = Literal["text", "reasoning", "call", "hosted"]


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


@dataclass(slots=True)
class Block:
    kind: Kind
    start: int = 0  # Where its text or reasoning begins. It runs to the next block of its kind.
    provider_id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    metadata: Json = field(default_factory=dict)


class Draft:
    """All text is one buffer and all reasoning another, which is how watchers read them."""

    def __init__(self, on_prose: Callable[[], None] = lambda: None) -> None:
        self.text, self.reasoning = Prose(), Prose()
        self.blocks: list[Block] = []
        self.too_large = False
        self.finish = pb.FINISH_UNSPECIFIED
        self.why_declined = ""  # Set if the finish is the content filter's.
        self.usage = pb.Usage()
        self._think_tags = ThinkTags()
        self._tagged_reasoning: Block | None = None
        self._prose = {"text": self.text, "reasoning": self.reasoning}
        self._calls = self._other_bytes = 0
        self._on_prose = on_prose

    def open(self, kind: Kind) -> Block:
        block = Block(kind)
        self._sort_out_reasoning(last=True)
        if prose := self._prose.get(kind):
            if prose.settle(last=True):
                self._on_prose()
            block.start = len(prose.utf8)
        self._calls += kind == "call"
        self._other_bytes += 16
        self.blocks.append(block)
        return block

    def weigh(self, *values: object) -> None:
        """Count something that is kept beside the prose towards the answer's size."""
        self._other_bytes += sum(len(str(value).encode(errors="replace")) for value in values)

    def settle(self, *, last: bool = False) -> None:
        self._sort_out_reasoning(last=last)
        grew = self.text.settle()
        if self.reasoning.pieces:
            grew = self.reasoning.settle()
        size = len(self.text.utf8) + len(self.reasoning.utf8) + self._other_bytes
        if size > limits.ANSWER_BYTES or self._calls > limits.ANSWER_CALLS:
            self.too_large, self.finish = True, pb.FINISH_LENGTH
            self.reasoning.cut(limits.ANSWER_BYTES)
            self.text.cut(limits.ANSWER_BYTES - len(self.reasoning.utf8))
            self.blocks = [Block("reasoning"), Block("text")]
        if grew:
            self._on_prose()

    def judge(self, *, with_calls: bool) -> None:
        """Settle the finish of an answer that has ended, or raise `ModelError` if it is no good."""
        if self.too_large:
            raise ModelError("the answer is over the limit of 2 MiB, or of 512 calls")
        self.check_not_declined()
        if self._calls and with_calls:  # Whatever the reason given: some say `stop` after calls.
            self.finish = self.finish if self.finish == pb.FINISH_LENGTH else pb.FINISH_TOOL_CALLS
            return
        spoke = self.text.whole().strip()
        if self.finish == pb.FINISH_LENGTH:
            raise CutAnswer("the answer stopped at the output limit")
        if self.finish == pb.FINISH_TOOL_CALLS and not self._calls:
            raise EmptyAnswer("the answer announced a tool call, and had none")
        if with_calls and (spoke.endswith(CALL_ENDINGS) or spoke.startswith("[TOOL_CALLS]")):
            raise EmptyAnswer("the answer has a tool call as text, which the server did not parse")
        phases = {str(block.metadata.get("phase")) for block in self.blocks if block.kind == "text"}
        if spoke.endswith("</think>") or (with_calls and phases == {"commentary"}):
            raise EmptyAnswer("the answer was only reasoning or commentary")
        # After the provider's own tools, a model that has said nothing is asked to go on.
        if not (spoke or (with_calls and any(block.kind == "hosted" for block in self.blocks))):
            raise EmptyAnswer("the answer was empty")
        paused = with_calls and (self.finish == pb.FINISH_PAUSED or not spoke)
        self.finish = pb.FINISH_PAUSED if paused else pb.FINISH_STOP

    def check_not_declined(self) -> None:
        if self.finish == pb.FINISH_CONTENT_FILTER:
            raise Declined(f"the answer was refused: {self.why_declined}")

    def _sort_out_reasoning(self, *, last: bool) -> None:
        """Move what the text begins with between think tags to a block of its own, before it."""
        if self._think_tags.passed or not (self.text.pieces or self._think_tags.held):
            return
        reasoning, text = self._think_tags.split("".join(self.text.pieces), last=last)
        self.text.pieces[:] = [text] if text else []
        if reasoning and self._tagged_reasoning is None:
            self.reasoning.settle(last=True)
            self._tagged_reasoning = Block("reasoning", start=len(self.reasoning.utf8))
            earlier = (at for at, block in enumerate(self.blocks, 1) if block.kind == "reasoning")
            self.blocks.insert(max(earlier, default=0), self._tagged_reasoning)
        if reasoning:
            self.reasoning.pieces.append(reasoning)

    def parts(self, *, with_calls: bool) -> list[pb.Part]:
        """An answer that was cut is kept without its calls: half a call is never run."""
        parts, ends = [], {}
        self._sort_out_reasoning(last=True)
        for kind, prose in self._prose.items():
            prose.settle(last=True)
            ends[kind] = len(prose.utf8)
        for block in reversed(self.blocks):
            part = pb.Part(provider_metadata=_dump(block.metadata))
            if block.kind in ends:
                said = self._prose[block.kind].utf8[block.start : ends[block.kind]].decode()
                ends[block.kind] = block.start
                if said or (block.kind == "reasoning" and block.metadata):
                    setattr(part, block.kind, said)
            elif block.kind == "hosted":
                part.hosted_tool = well_formed(block.name)
            elif with_calls:
                part.tool.id, part.tool.name = new_id("call"), well_formed(block.name)
                part.tool.provider_id = well_formed(block.provider_id)
                part.tool.arguments = well_formed("".join(block.arguments))
            if part.HasField("body"):
                parts.append(part)
        return parts[::-1]


def cut_call(ended: pb.AnswerEnded) -> pb.ToolCall | None:
    """The call whose arguments the output limit cut, if it cut one."""
    if ended.finish != pb.FINISH_LENGTH or not ended.parts or not ended.parts[-1].HasField("tool"):
        return None
    last = ended.parts[-1].tool
    return None if is_json_object(last.arguments) else last


def _dump(metadata: Json) -> str:
    if metadata:
        with suppress(RecursionError):
            return well_formed(json.dumps(metadata, ensure_ascii=False))
    return ""

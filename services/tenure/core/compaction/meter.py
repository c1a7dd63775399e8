"""The size of the next request."""

from collections.abc import Iterable, Iterator

from tenure import v1 as pb
from tenure.core.compaction import Count
from tenure.core.compaction.checkpoint import render_checkpoint
from tenure.core.files import file_tokens, files_in
from tenure.core.history import History

# What a protocol wraps around each text: a role, an id, some punctuation.
FRAME_TOKENS = 12


class Meter:
    """Starts from what the provider last reported, and counts only what has come since."""

    def __init__(self, count: Count) -> None:
        self._count = count
        self._counted: dict[int, int] = {}  # By the seq of a message.

    def estimate(
        self,
        history: History,
        model: str,
        budget: pb.Budget,
        coming: Iterable[str] = (),
        files: Iterable[pb.File] = (),
        *,
        new_epoch: bool = False,
    ) -> int:
        """`coming` and `files` are about to be added. Far past the window, it stops counting."""
        messages, tokens = history.messages, budget.overhead
        if (reported := history.reported) and reported.model == model and not new_epoch:
            answer = messages[reported.index]
            tokens = reported.tokens + self._sum(_results(answer.assistant), files_in(answer))
            messages = messages[reported.index + 1 :]
        if len(self._counted) > len(history.messages):  # A checkpoint has replaced them.
            self._counted.clear()

        enough = 2 * budget.context or float("inf")
        for message in messages:
            if tokens < enough and not (new_epoch and message.HasField("system")):
                if message.seq not in self._counted:
                    self._counted[message.seq] = self._sum(_texts(message), files_in(message))
                tokens += self._counted[message.seq]
        for text in coming:
            if tokens < enough:
                tokens += self._sum([text])
        return tokens + self._sum((), files)

    def _sum(self, texts: Iterable[str], files: Iterable[pb.File] = ()) -> int:
        tokens = sum(self._count(text) + FRAME_TOKENS for text in texts if text)
        return tokens + sum(map(file_tokens, files))


def overhead_of(setup: pb.RequestSetup, baseline: str, count: Count) -> int:
    tools = (f"{tool.name} {tool.description} {tool.parameters}" for tool in setup.tools)
    return sum(count(text) + FRAME_TOKENS for text in (setup.system_prompt, baseline, *tools))


def _texts(message: pb.Message) -> Iterator[str]:
    if message.HasField("compaction"):
        yield render_checkpoint(message.compaction)
    elif message.HasField("shell"):
        yield f"{message.shell.command} {message.shell.call.result.output}"
    yield message.user.text or message.synthetic.text or message.system.text
    for part in message.assistant.parts:
        yield part.text or part.reasoning or part.tool.name + part.tool.arguments
        if part.HasField("hosted_tool"):
            yield part.provider_metadata
    yield from _results(message.assistant)


def _results(answer: pb.AssistantMessage) -> Iterator[str]:
    for part in answer.parts:
        if part.HasField("tool"):
            yield f"{part.tool.result.error} {part.tool.result.output}"

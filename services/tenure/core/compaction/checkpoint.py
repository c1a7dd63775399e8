"""What a checkpoint keeps beside its summary, and how a model is shown it."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from tenure import v1 as pb
from tenure.core import limits, notes
from tenure.core.compaction import Count
from tenure.core.compaction.serialize import SEPARATOR, serialize
from tenure.core.files import file_tokens
from tenure.core.markup import escape, tagged
from tenure.core.text import well_formed

RULE_CHARACTERS = 1000
RULE_TOKENS = 4000
FILE_TOKENS = 2000
# A checkpoint that is made from a prepared summary may fill the request up to this share of the
# threshold. More, and the next would be due at once.
PREPARED_SHARE = 0.85
# The recent text, however large the window: a checkpoint is one event, which has a limit.
RECENT_BYTES = limits.MIB


@dataclass(frozen=True)
class Entry:
    message: pb.Message
    text: str


@dataclass(frozen=True)
class Selection:
    """A history, split into what is summarized and what is kept."""

    previous: pb.CompactionMessage | None
    head: list[Entry]
    recent: list[Entry]
    # What the user said from this event on is not carried word for word, unless it is pinned.
    doubted_from_seq: float = math.inf

    def to_summarize(self) -> tuple[list[str], str]:
        """What the earlier summary does not yet cover, and that summary."""
        previous = self.previous or pb.CompactionMessage()
        conversation = list(filter(None, [previous.recent, *(entry.text for entry in self.head)]))
        # With nothing new, only the summary is left to shorten, as for a smaller model.
        return (
            (conversation, previous.summary) if conversation else ([escape(previous.summary)], "")
        )


def select(
    messages: Sequence[pb.Message], budget: pb.Budget, count: Count, *, needed: bool = True
) -> Selection | None:
    """Keep whole messages from the newest back. One that does not fit is never kept in part.

    A checkpoint that is `needed` is made even if all would be kept, since it also cuts tool output.
    """
    previous = next((m.compaction for m in messages if m.HasField("compaction")), None)
    entries = _entries(messages)
    # However much `keep` asks for, a checkpoint must leave the request below the threshold.
    room = min(budget.keep, budget.threshold - budget.overhead - budget.summary_output)
    cut, least = len(entries), int(needed and previous is None)
    bytes_left = RECENT_BYTES
    while cut > least:
        text = entries[cut - 1].text
        bytes_left -= len((text + SEPARATOR).encode())
        if bytes_left < 0 or (room := room - count(text)) < 0:
            break
        cut -= 1
    if cut or (previous and (entries or needed)):
        return Selection(previous, entries[:cut], entries[cut:])
    return None


def select_after_refusal(messages: Sequence[pb.Message]) -> Selection:
    """For a history with some text that the provider may be refusing.

    The only words that are kept as they are, are prompts that a model has since answered. If a
    checkpoint like that has been refused too, they go as well.
    """
    answers = [message for message in messages if message.HasField("assistant")]
    previous = next((m.compaction for m in messages if m.HasField("compaction")), None)
    answered = (answer.seq for answer in answers if not answer.assistant.HasField("error"))
    doubted_from_seq = max(answered, default=0)
    if previous and not (doubted_from_seq or previous.recent):
        pinned = [rule for rule in previous.rules if rule.pinned]
        previous = pb.CompactionMessage(summary=previous.summary, rules=pinned)
    return Selection(previous, _entries(messages), [], doubted_from_seq)


def _entries(messages: Sequence[pb.Message]) -> list[Entry]:
    return [Entry(message, text) for message in messages if (text := serialize(message))]


def cut_at(selection: Selection, seq: int) -> Selection:
    """The same history, with the messages up to `seq` as its head."""
    entries = selection.head + selection.recent
    cut = sum(entry.message.seq <= seq for entry in entries)
    return Selection(selection.previous, entries[:cut], entries[cut:])


def make_checkpoint(
    selection: Selection, summary: str, budget: pb.Budget, count: Count
) -> pb.CompactionMessage:
    # An update that was kept here would outlast its epoch, and contradict the next.
    recent = (entry.text for entry in selection.recent if not entry.message.HasField("system"))
    return pb.CompactionMessage(
        summary=summary,
        recent=SEPARATOR.join(recent),
        rules=_rules(selection, min(RULE_TOKENS, budget.context // 16), count),
        changed_files=_changed_files(selection, min(FILE_TOKENS, budget.context // 32), count),
        files=_unseen_files(selection),
    )


def leaves_room(checkpoint: pb.CompactionMessage, budget: pb.Budget, count: Count) -> bool:
    if len(checkpoint.recent.encode()) > RECENT_BYTES:
        return False
    tokens = budget.overhead + count(render_checkpoint(checkpoint))
    tokens += sum(map(file_tokens, checkpoint.files))
    return tokens <= budget.threshold * PREPARED_SHARE


def render_checkpoint(checkpoint: pb.CompactionMessage) -> str:
    blocks = [notes.CHECKPOINT_OPENING, tagged("summary", escape(checkpoint.summary))]
    if rules := [rule.text for rule in checkpoint.rules if not rule.in_recent]:
        blocks += [notes.CHECKPOINT_RULES, *(tagged("user-said", escape(rule)) for rule in rules)]
    if checkpoint.changed_files:
        blocks.append(tagged("changed-files", escape("\n".join(checkpoint.changed_files))))
    blocks.append(tagged("recent-context", checkpoint.recent))
    return (
        f"{tagged('conversation-checkpoint', SEPARATOR.join(blocks))}\n{notes.CHECKPOINT_CLOSING}"
    )


def _rules(selection: Selection, room: int, count: Count) -> list[pb.Rule]:
    """All that is pinned and, of the user's short messages, the first and then the newest."""
    earlier = selection.previous.rules if selection.previous else []
    rules = [pb.Rule(text=rule.text, pinned=rule.pinned) for rule in earlier]
    for entries, in_recent in ((selection.head, False), (selection.recent, True)):
        for message in (entry.message for entry in entries if entry.message.HasField("user")):
            user, trusted = message.user, message.seq < selection.doubted_from_seq
            if user.pinned or (
                trusted and len(user.text) <= RULE_CHARACTERS and user.text != notes.CONTINUE
            ):
                rules.append(pb.Rule(text=user.text, pinned=user.pinned, in_recent=in_recent))

    short = [index for index, rule in enumerate(rules) if not rule.pinned]
    # Of equal ones the newest counts, as it may overrule what came between.
    newest_first = sorted({rules[index].text: index for index in short[1:]}.values(), reverse=True)
    chosen: set[int] = set()
    for index in short[:1] + newest_first:
        room -= count(rules[index].text) + 8
        if chosen and room < 0:
            break
        chosen.add(index)
    return [rule for index, rule in enumerate(rules) if rule.pinned or index in chosen]


def _unseen_files(selection: Selection) -> list[pb.File]:
    """Text cannot stand in for a file that the model has yet to look at."""
    files = list(selection.previous.files) if selection.previous else []
    for entry in selection.head + selection.recent:
        files = [] if entry.message.HasField("assistant") else [*files, *entry.message.user.files]
    return files


def _changed_files(selection: Selection, room: int, count: Count) -> list[str]:
    paths = list(selection.previous.changed_files) if selection.previous else []
    for entry in selection.head + selection.recent:
        for call in (part.tool for part in entry.message.assistant.parts):
            if call.name in ("write", "edit") and call.state == pb.TOOL_STATE_COMPLETED:
                with suppress(ValueError, KeyError):
                    paths.append(well_formed(json.loads(call.arguments)["path"]))
    kept = []
    for path in dict.fromkeys(reversed(paths)):
        if (room := room - count(path) - 1) < 0:
            break
        kept.append(path)
    return kept[::-1]

"""One compaction, from the history as it stands to a checkpoint or a failure."""

import asyncio
import math
from collections.abc import Callable

from tenure import v1 as pb
from tenure.compaction.preparer import Preparer
from tenure.compaction.summarizer import Summarizer
from tenure.core import notes
from tenure.core.compaction import checkpoint as checkpoints
from tenure.core.compaction.checkpoint import Selection
from tenure.core.compaction.serialize import SEPARATOR
from tenure.core.history import is_marker
from tenure.core.ids import new_id
from tenure.core.plan import abandon_compaction
from tenure.core.summary import birth_of
from tenure.faults import fault_point
from tenure.hosting import metrics
from tenure.hosting.telemetry import stamp, traceparent_of
from tenure.llm.errors import ModelError
from tenure.llm.tokens import count_tokens
from tenure.store.journal import Journal
from tenure.store.prepared import Basis


class Overtaken(Exception):
    """A turn or a checkpoint has come since the runner asked."""


class Compaction:
    def __init__(
        self, job: pb.CompactionJob, journal: Journal, summarizer: Summarizer, preparer: Preparer
    ) -> None:
        self._job, self._journal = job, journal
        self._summarizer, self._preparer = summarizer, preparer
        self._message_id = new_id("msg")

    async def run(
        self, reason: pb.CompactionReason.ValueType, *, only_if_prepared: bool = False
    ) -> pb.CompactionResult:
        job, history = self._job, self._journal.history
        automatic = reason == pb.COMPACTION_REASON_AUTO
        self._check_position()
        if not job.budget.context:
            return _declined(f"the window of {job.model} is unknown; set its `context`")
        started = pb.CompactionStarted(message_id=self._message_id, reason=reason)
        if history.maybe_refused and not automatic:
            rescue = await asyncio.to_thread(checkpoints.select_after_refusal, history.messages)
            return await self._summarize(started, rescue, *rescue.to_summarize())
        selection = await asyncio.to_thread(
            checkpoints.select, history.messages, job.budget, count_tokens, needed=automatic
        )
        if selection is None:
            return _declined("there is nothing to compact: the whole history is recent")

        birth = birth_of(self._journal.session)
        basis = Basis(job.session_id, birth, history.checkpoint_seq, job.model)
        state, prepared = await self._preparer.outcome(basis, wait=not only_if_prepared)
        if only_if_prepared and state in ("missing", "preparing"):
            await self._preparer.begin(basis, selection, self._summarizer)
            return pb.CompactionResult()

        if prepared is None:
            return await self._summarize(started, selection, *selection.to_summarize())
        since = [entry.text for entry in selection.head if entry.message.seq > prepared.cut_seq]
        checkpoint = self._checkpoint(
            checkpoints.cut_at(selection, prepared.cut_seq), prepared.summary
        )
        # A user or a provider that asks for a checkpoint gets no more than `keep`.
        roomy = automatic and history.refused_by != job.model
        if not since or (roomy and checkpoints.leaves_room(checkpoint, job.budget, count_tokens)):
            return await self._end(checkpoint, started)
        return await self._summarize(started, selection, since, prepared.summary)

    async def _summarize(
        self, started: pb.CompactionStarted, selection: Selection, texts: list[str], prior: str
    ) -> pb.CompactionResult:
        await self._commit(pb.PHASE_UNKNOWN, started, list)
        by_user = started.reason == pb.COMPACTION_REASON_MANUAL
        try:
            summary = await self._summarizer.summarize(texts, prior, insist=by_user)
            checkpoint = self._checkpoint(selection, summary)
            if selection.doubted_from_seq < math.inf:  # The last request has failed.
                await self._drop_refused_pins(checkpoint)
        except ModelError as error:
            failure = error.failure(self._summarizer.model, pb.ERROR_REASON_COMPACTION_FAILED)
            failed = pb.CompactionFailed(
                message_id=self._message_id, error=failure, usage=self._summarizer.usage
            )
            await self._commit(
                pb.PHASE_CONTINUE, None, lambda: [pb.Event(compaction_failed=failed)]
            )
            metrics.compactions.add(1, {"tenure.outcome": "failed"})
            # A user who asked has now been told that it failed.
            again = error.transient and not by_user
            retry_after_s = (error.delay_s or 0) if again else None
            return pb.CompactionResult(error=failure, retry_after_s=retry_after_s)
        return await self._end(checkpoint, None)

    async def _drop_refused_pins(self, checkpoint: pb.CompactionMessage) -> None:
        """Nothing else takes out a pinned input, so one that is refused would end the session."""
        pins = [rule.text for rule in checkpoint.rules if rule.pinned]
        if refused := await self._summarizer.refused_among(pins):
            kept = [rule for rule in checkpoint.rules if rule.text not in refused]
            checkpoint.ClearField("rules")
            checkpoint.rules.extend(kept)
            if notes.REFUSED_PART not in checkpoint.summary:
                checkpoint.summary += SEPARATOR + notes.REFUSED_PART

    async def _end(
        self, checkpoint: pb.CompactionMessage, started: pb.CompactionStarted | None
    ) -> pb.CompactionResult:
        def ending() -> list[pb.Event]:
            ended = pb.CompactionEnded(
                message_id=self._message_id,
                checkpoint=checkpoint,
                usage=self._summarizer.usage,
                carry=self._journal.history.carry(),  # The inbox may have grown meanwhile.
            )
            return [pb.Event(compaction_ended=ended)]

        await self._commit(pb.PHASE_CONTINUE, started, ending)
        fault_point("after_checkpoint")
        metrics.compactions.add(1, {"tenure.outcome": "prepared" if started else "waited_for"})
        return pb.CompactionResult(compacted=True)

    async def _commit(
        self,
        phase: pb.Phase.ValueType,
        started: pb.CompactionStarted | None,
        rest: Callable[[], list[pb.Event]],
    ) -> None:
        """Without `started`, this compaction must be the open one."""
        while True:
            self._check_position()
            history = self._journal.history
            if started:
                events = [
                    *abandon_compaction(history),
                    pb.Event(compaction_started=started),
                    *rest(),
                ]
            elif history.open_compaction == self._message_id:
                events = rest()
            else:
                raise Overtaken
            if await self._journal.commit(stamp(events, traceparent_of()), phase):
                return

    def _checkpoint(self, selection: Selection, summary: str) -> pb.CompactionMessage:
        budget = self._job.budget
        checkpoint = checkpoints.make_checkpoint(selection, summary, budget, count_tokens)
        refused_again = self._journal.history.overflows > 1  # The files may be the cause.
        if checkpoint.files and (
            refused_again or not checkpoints.leaves_room(checkpoint, budget, count_tokens)
        ):
            checkpoint.ClearField("files")
        return checkpoint

    def _check_position(self) -> None:
        """Only clients may have written since the runner asked: they add nothing to summarize."""
        history = self._journal.history
        said = (message for message in history.messages if not is_marker(message))
        if history.in_turn or any(message.seq > self._job.seq for message in said):
            raise Overtaken


def _declined(why: str) -> pb.CompactionResult:
    return pb.CompactionResult(
        error=pb.Failure(reason=pb.ERROR_REASON_COMPACTION_FAILED, message=why)
    )

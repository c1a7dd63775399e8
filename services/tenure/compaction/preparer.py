"""Makes summaries in the background. That changes no phase, and adds only its usage to a log."""

import asyncio
import logging
from contextlib import suppress

from opentelemetry import context as otel_context

from tenure import v1 as pb
from tenure.compaction.summarizer import Summarizer
from tenure.concurrency import Background, first_of
from tenure.core.compaction.checkpoint import Selection
from tenure.core.errors import TenureError
from tenure.core.ids import new_id
from tenure.hosting.telemetry import tracer
from tenure.llm.errors import ModelError
from tenure.store.commit import Commit
from tenure.store.log import Log
from tenure.store.prepared import Basis, Prepared, PreparedSummaries
from tenure.store.sessions import Head

# If a replica dies, another takes over its summaries after this long.
HOLD_S = 6
POLL_S = 0.05

log = logging.getLogger(__name__)


class Preparer:
    def __init__(self, store: PreparedSummaries, log: Log, background: Background) -> None:
        self._store, self._log = store, log
        self._background = background

    async def begin(self, basis: Basis, selection: Selection, summarizer: Summarizer) -> None:
        preparer_id = new_id("preparer")
        if await self._store.hold(basis, preparer_id, HOLD_S):
            work = self._prepare(
                basis, preparer_id, selection, summarizer, otel_context.get_current()
            )

            async def prepare() -> None:
                await first_of(work, self._keep_hold(basis, preparer_id))
                await self._account(basis, summarizer)  # For the passes before it went stale.

            self._background.spawn(prepare())

    async def outcome(self, basis: Basis, *, wait: bool) -> tuple[str, Prepared | None]:
        """With `wait`, never `preparing`: waiting for a summary is quicker than making another."""
        while (found := await self._store.find(basis))[0] == "preparing" and wait:
            await asyncio.sleep(POLL_S)
        return found

    async def _prepare(
        self,
        basis: Basis,
        preparer_id: str,
        selection: Selection,
        summarizer: Summarizer,
        parent: otel_context.Context,
    ) -> None:
        prepared = None
        with tracer.start_as_current_span("prepare_summary", parent):
            try:
                summary = await summarizer.summarize(*selection.to_summarize())
                cut_seq = selection.head[-1].message.seq if selection.head else -1
                prepared = Prepared(summary, cut_seq)
            except ModelError:  # The compaction itself tries again, and records the error.
                log.warning("could not prepare a summary", extra={"session_id": basis.session_id})
        await self._account(basis, summarizer)
        with suppress(TenureError):
            await self._store.finish(basis, preparer_id, prepared)

    async def _account(self, basis: Basis, summarizer: Summarizer) -> None:
        usage, summarizer.usage = summarizer.usage, pb.Usage()

        async def commit(head: Head) -> Commit:
            return Commit(
                head.session, [pb.Event(summary_prepared=pb.SummaryPrepared(usage=usage))]
            )

        if usage.ByteSize():
            with suppress(TenureError):
                await self._log.amend(basis.session_id, None, commit, birth=basis.birth)

    async def _keep_hold(self, basis: Basis, preparer_id: str) -> None:
        """Returns when the summary has become stale, or another's."""
        held = True
        while held:
            await asyncio.sleep(HOLD_S / 3)
            with suppress(TenureError):
                held = await self._store.hold(basis, preparer_id, HOLD_S)

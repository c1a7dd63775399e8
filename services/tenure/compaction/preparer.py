"""Makes summaries in the background. Nothing here touches a log or a phase."""

import asyncio
import logging
from contextlib import suppress

from opentelemetry import context as otel_context

from tenure.compaction.summarizer import Summarizer
from tenure.concurrency import Background, first_of
from tenure.core.compaction.checkpoint import Selection
from tenure.core.errors import TenureError
from tenure.core.ids import new_id
from tenure.hosting.telemetry import tracer
from tenure.llm.errors import ModelError
from tenure.store.prepared import Basis, Prepared, PreparedSummaries

# If a replica dies, another takes over its summaries after this long.
HOLD_S = 6
POLL_S = 0.05

log = logging.getLogger(__name__)


class Preparer:
    def __init__(self, store: PreparedSummaries, background: Background) -> None:
        self._store = store
        self._background = background

    async def begin(self, basis: Basis, selection: Selection, summarizer: Summarizer) -> None:
        preparer_id = new_id("preparer")
        if await self._store.hold(basis, preparer_id, HOLD_S):
            work = self._prepare(
                basis, preparer_id, selection, summarizer, otel_context.get_current()
            )
            self._background.spawn(first_of(work, self._keep_hold(basis, preparer_id)))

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
                prepared = Prepared(summary, summarizer.usage, cut_seq)
            except ModelError:  # The compaction itself tries again, and records the error.
                log.warning("could not prepare a summary for session %s", basis.session_id)
        with suppress(TenureError):
            await self._store.finish(basis, preparer_id, prepared)

    async def _keep_hold(self, basis: Basis, preparer_id: str) -> None:
        """Returns when the summary has become stale, or another's."""
        held = True
        while held:
            await asyncio.sleep(HOLD_S / 3)
            with suppress(TenureError):
                held = await self._store.hold(basis, preparer_id, HOLD_S)

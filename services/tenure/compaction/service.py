"""`CompactionService`. The proto documents the calls."""

import asyncio
import logging

from tenure import v1 as pb
from tenure.compaction.compaction import Compaction, Overtaken
from tenure.compaction.preparer import Preparer
from tenure.compaction.summarizer import Summarizer
from tenure.core.compaction.budget import Pressure, pressure
from tenure.core.compaction.checkpoint import select
from tenure.core.compaction.meter import Meter
from tenure.core.errors import TenureError
from tenure.core.history import History
from tenure.core.summary import birth_of
from tenure.hosting.config_files import ConfigFile
from tenure.hosting.models import resolve_model
from tenure.llm.providers import Providers
from tenure.llm.tokens import count_tokens
from tenure.store.commit import Claim
from tenure.store.journal import Journal, LeaseLost
from tenure.store.log import Log
from tenure.store.prepared import Basis
from tenure.store.tokens import Caller

log = logging.getLogger(__name__)


class CompactionService:
    def __init__(
        self, log: Log, config: ConfigFile, providers: Providers, preparer: Preparer
    ) -> None:
        self._log, self._config = log, config
        self._providers, self._preparer = providers, preparer

    async def compact_if_needed(
        self, request: pb.CompactIfNeededRequest, _: Caller
    ) -> pb.CompactIfNeededResponse:
        manual = request.reason == pb.COMPACTION_REASON_MANUAL
        reason = pb.COMPACTION_REASON_MANUAL if manual else pb.COMPACTION_REASON_AUTO
        result = await self._compact(
            request.job, reason, if_needed=not manual, only_if_prepared=request.only_if_prepared
        )
        return pb.CompactIfNeededResponse(result=result)

    async def compact_after_overflow(
        self, request: pb.CompactAfterOverflowRequest, _: Caller
    ) -> pb.CompactAfterOverflowResponse:
        result = await self._compact(request.job, pb.COMPACTION_REASON_AUTO, if_needed=False)
        return pb.CompactAfterOverflowResponse(result=result)

    async def prepare_summary(
        self, request: pb.PrepareSummaryRequest, _: Caller
    ) -> pb.PrepareSummaryResponse:
        job = request.job
        session = (await self._log.sessions.head(job.session_id, birth=job.birth)).session
        basis = Basis(session.id, birth_of(session), session.checkpoint_seq, job.model)
        if job.budget.context and (await self._preparer.outcome(basis, wait=False))[0] == "missing":
            # Up to the runner's position, where no turn is open.
            session.last_seq = min(session.last_seq, job.seq)
            history = await self._log.fold(session)
            selection = await asyncio.to_thread(select, history.messages, job.budget, count_tokens)
            if selection and not history.in_turn:
                await self._preparer.begin(basis, selection, self._summarizer(job, history))
        return pb.PrepareSummaryResponse()

    async def _compact(
        self,
        job: pb.CompactionJob,
        reason: pb.CompactionReason.ValueType,
        *,
        if_needed: bool,
        only_if_prepared: bool = False,
    ) -> pb.CompactionResult:
        journal = Journal(self._log, job.session_id, Claim(job.execution_id, job.owner_id))
        try:
            await journal.load()
            if if_needed:
                tokens = await asyncio.to_thread(
                    Meter(count_tokens).estimate, journal.history, job.model, job.budget
                )
                if pressure(job.budget, tokens) not in (Pressure.DUE, Pressure.FULL):
                    return pb.CompactionResult()
            compaction = Compaction(
                job, journal, self._summarizer(job, journal.history), self._preparer
            )
            return await compaction.run(reason, only_if_prepared=only_if_prepared)
        except Overtaken:
            return pb.CompactionResult()
        except LeaseLost:
            log.info(
                "dropped a compaction: its lease has ended", extra={"session_id": job.session_id}
            )
            raise TenureError(pb.ERROR_REASON_LEASE_LOST, "the runner's lease has ended") from None

    def _summarizer(self, job: pb.CompactionJob, history: History) -> Summarizer:
        model = resolve_model(self._config.current(), job.model)
        return Summarizer(self._providers, model, job, history.remedies.in_force(job.model))

"""The runner's side of compaction: when to call the service, and how long to keep trying."""

from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto

import grpc
from opentelemetry.context import Context

from tenure import v1 as pb
from tenure.concurrency import Background
from tenure.core.compaction.budget import Pressure, guess_context, pressure, share_out, stuck
from tenure.core.compaction.meter import Meter
from tenure.core.errors import TenureError
from tenure.core.history import History
from tenure.core.summary import birth_of
from tenure.hosting.telemetry import traced
from tenure.llm.errors import ModelError, retrying
from tenure.rpc import Metadata, decode_error, is_transient
from tenure.runner.agent import Setup
from tenure.runner.offloading import TokenCounter
from tenure.v1.compaction_service_pb2_grpc import CompactionServiceStub

PREPARE_TIMEOUT_S = 10
# Many passes of a slow model fit in this. Behind a proxy, nothing else finds a frozen replica.
COMPACT_TIMEOUT_S = 1800


class Need(Enum):
    IF_PREPARED = auto()  # Due, but the turn fits and need not wait for a summary.
    DUE = auto()  # Due; if it fails, the turn goes on.
    FULL = auto()
    OVERFLOW = auto()
    MANUAL = auto()


class CompactionClient:
    def __init__(
        self, channel: grpc.aio.Channel, credentials: Metadata, background: Background
    ) -> None:
        self._stub = CompactionServiceStub(channel)
        self._credentials = credentials
        self._background = background

    def prepare(self, job: pb.CompactionJob, parent: Context) -> None:
        async def ask() -> None:
            request = pb.PrepareSummaryRequest(job=job)
            with suppress(grpc.aio.AioRpcError):  # It is asked for again when compaction is due.
                await self._stub.PrepareSummary(
                    request, metadata=traced(self._credentials, parent), timeout=PREPARE_TIMEOUT_S
                )

        self._background.spawn(ask())

    async def compact(
        self, job: pb.CompactionJob, need: Need, max_attempts: int, parent: Context
    ) -> pb.CompactionResult:
        """Where the turn cannot go on without it, a transient failure is tried again."""
        results: list[pb.CompactionResult] = []

        async def attempt() -> None:
            results.append(result := await self._call(job, need, parent))
            if result.HasField("retry_after_s"):
                raise ModelError("", transient=True, delay_s=result.retry_after_s or None)

        with suppress(ModelError):
            await retrying(attempt, 1 if need in (Need.IF_PREPARED, Need.DUE) else max_attempts)
        return results[-1]

    async def _call(
        self, job: pb.CompactionJob, need: Need, parent: Context
    ) -> pb.CompactionResult:
        metadata = traced(self._credentials, parent)
        try:
            if need is Need.OVERFLOW:
                overflow = pb.CompactAfterOverflowRequest(job=job)
                return (
                    await self._stub.CompactAfterOverflow(
                        overflow, metadata=metadata, timeout=COMPACT_TIMEOUT_S
                    )
                ).result
            request = pb.CompactIfNeededRequest(
                job=job,
                reason=pb.COMPACTION_REASON_MANUAL
                if need is Need.MANUAL
                else pb.COMPACTION_REASON_AUTO,
                only_if_prepared=need is Need.IF_PREPARED,
            )
            return (
                await self._stub.CompactIfNeeded(
                    request, metadata=metadata, timeout=COMPACT_TIMEOUT_S
                )
            ).result
        except grpc.aio.AioRpcError as broken:
            error = decode_error(broken, "the compaction service")
            failure = pb.Failure(reason=pb.ERROR_REASON_COMPACTION_FAILED, message=str(error))
            return pb.CompactionResult(
                error=failure, retry_after_s=0 if is_transient(error) else None
            )


class Compactor:
    """For one execution. Between two turns it tries once for each change, so it never loops."""

    def __init__(self, client: CompactionClient, lease: pb.Lease) -> None:
        self._client, self._lease = client, lease
        self._counter = TokenCounter(lease.session_id)
        self._meter = Meter(self._counter.count)
        self._pressure = Pressure.LOW
        self._prepared_for: tuple[int, str] | None = None
        self._tried: dict[str, pb.CompactionResult] = {}  # By model, since the last turn began.
        self._served: dict[int, pb.CompactionResult] = {}  # By the seq of a user's request.

    async def need(
        self,
        history: History,
        setup: Setup,
        events: Sequence[pb.Event],
        texts: Sequence[str],
        files: Sequence[pb.File],
    ) -> Need | None:
        """What must happen before a turn that adds these. Raises if nothing can make it fit."""
        self._pressure, refused = Pressure.LOW, history.refused_by == setup.model.name
        if not (setup.budget.auto or refused):
            return None
        budget, kinds = setup.budget, {event.WhichOneof("body") for event in events}
        tokens = await self._estimate(history, setup, texts, files, "context_started" in kinds)
        self._pressure = pressure(budget, tokens)
        if not (refused or self._pressure in (Pressure.DUE, Pressure.FULL)):
            return None
        if budget.context and budget.overhead > budget.threshold:
            raise TenureError.of(stuck(budget, tokens))
        tried = self._tried.get(setup.model.name)
        if tried is None or "input_promoted" in kinds:
            if refused:
                return Need.OVERFLOW
            if self._pressure is Pressure.FULL:
                return Need.FULL
            return Need.IF_PREPARED if budget.background else Need.DUE
        if tokens <= budget.ceiling or not budget.context:
            return None
        if cause := tried.error.message:
            message = f"the history does not fit the window, and compaction failed: {cause}"
            raise TenureError(pb.ERROR_REASON_COMPACTION_FAILED, message)
        raise TenureError.of(stuck(budget, tokens))

    async def compact(
        self, need: Need, seq: int, history: History, setup: Setup, parent: Context
    ) -> None:
        request_seq, attempts = history.request_seq, setup.model.provider.max_attempts
        tokens = await self._estimate(history, setup)
        job = self._job(seq, setup)
        if not job.budget.context:
            output = setup.request.max_output_tokens
            job.budget.MergeFrom(share_out(guess_context(tokens), output, setup.compaction))
        result = await self._client.compact(job, need, attempts, parent)
        if need is Need.MANUAL:
            self._served = {request_seq: result}
        else:
            self._tried = {setup.model.name: result}

    def unsettled(self, history: History) -> pb.Event | None:
        """The end of a user's request that the service declined or never answered."""
        if (result := self._served.get(history.request_seq)) is None:
            return None
        return pb.Event(compaction_failed=pb.CompactionFailed(error=result.error))

    def turn_started(
        self, session: pb.Session, seq: int, history: History, setup: Setup, parent: Context
    ) -> None:
        self._tried = {}
        basis = (history.checkpoint_seq, setup.model.name)
        if self._pressure is Pressure.RISING and self._prepared_for != basis:
            self._prepared_for = basis
            job = self._job(seq - 1, setup)
            job.birth = birth_of(session)  # The lease may be over by the time that it is begun.
            self._client.prepare(job, parent)

    async def _estimate(
        self,
        history: History,
        setup: Setup,
        texts: Sequence[str] = (),
        files: Sequence[pb.File] = (),
        new_epoch: bool = False,
    ) -> int:
        """It also counts the overhead of the setup's budget."""

        def estimate() -> int:
            model, budget = setup.model.name, setup.counted_budget()
            return self._meter.estimate(history, model, budget, texts, files, new_epoch=new_epoch)

        return await self._counter.run(estimate, other_bytes=setup.uncounted_bytes)

    def _job(self, seq: int, setup: Setup) -> pb.CompactionJob:
        return pb.CompactionJob(
            session_id=self._lease.session_id,
            execution_id=self._lease.execution_id,
            owner_id=self._lease.owner_id,
            seq=seq,
            model=setup.model.name,
            budget=setup.counted_budget(),
        )

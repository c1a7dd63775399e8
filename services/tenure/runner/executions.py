"""The executions of this runner, each from its lease's arrival to its release."""

import asyncio
import logging
from collections.abc import Callable, Collection

from tenure import v1 as pb
from tenure.concurrency import Background, Bell, first_of
from tenure.core.summary import owes_work
from tenure.hosting import metrics
from tenure.runner.execution import Execution, Runtime
from tenure.runner.link import OwnershipLink
from tenure.store.journal import LeaseLost

# After the drain's deadline, how long stopped work has to commit.
LAST_COMMITS_S = 3
# With this many sessions running, processor time is worth more than a few milliseconds.
BUSY_SESSIONS = 16

log = logging.getLogger(__name__)


class Executions:
    def __init__(
        self,
        runtime: Runtime,
        link: OwnershipLink,
        background: Background,
        wake: Callable[[pb.Session], None],
    ) -> None:
        self._runtime = runtime
        self._link = link
        self._background = background
        self._wake = wake
        self._held: dict[str, tuple[Execution, asyncio.Task[None]]] = {}
        self._given_up: set[str] = set()
        self._one_ended = Bell()

    @property
    def ids(self) -> Collection[str]:
        return self._held.keys()

    def is_busy(self) -> bool:
        return len(self._held) >= BUSY_SESSIONS

    def session_ids(self) -> set[str]:
        return {execution.lease.session_id for execution, _ in self._held.values()}

    def take(self, lease: pb.Lease) -> None:
        """Start the lease's execution or, if it runs, have it read its log anew."""
        if held := self._held.get(lease.execution_id):
            held[0].nudge(reread=True)
        elif self._link.trusted and lease.execution_id not in self._given_up:
            execution = Execution(self._runtime, lease)
            task = self._background.spawn(self._run(execution))
            task.add_done_callback(lambda _: self._ended(lease, task))
            self._held[lease.execution_id] = execution, task
            metrics.leases.add(1)

    def reconsider(self, *, reread: bool = False) -> None:
        for execution, _ in self._held.values():
            execution.nudge(reread=reread)

    def abort(self, execution_ids: Collection[str]) -> None:
        for execution_id in execution_ids:
            execution, task = self._held.get(execution_id, (None, None))
            if execution and task and not (execution.leaving or task.cancelling()):
                log.warning("lost the lease", extra=execution.about)
                execution.shut_down()  # A cancelled query can take seconds to end.
                task.cancel()

    async def drain(self, deadline_s: float, hurry: asyncio.Event) -> None:
        """Let turns end and hand their sessions over. At the deadline, stop what still runs."""
        self.reconsider()
        await first_of(self._until_empty(), hurry.wait(), timeout_s=deadline_s)
        for execution, _ in self._held.values():
            execution.shut_down()
        await first_of(self._until_empty(), timeout_s=LAST_COMMITS_S)

    async def _until_empty(self) -> None:
        while self._held:
            await self._one_ended.wait()

    async def _run(self, execution: Execution) -> None:
        try:
            with self._runtime.folds.in_use(execution.lease.session_id):
                session = await execution.run()
        except LeaseLost:
            raise asyncio.CancelledError from None
        if owes_work(session):
            self._wake(session)

    def _ended(self, lease: pb.Lease, task: asyncio.Task[None]) -> None:
        del self._held[lease.execution_id]
        metrics.leases.add(-1)
        self._one_ended.ring()
        if task.cancelled() or task.exception():
            # If the lease still stands, the next renewal would keep it alive with nobody on it.
            self._given_up.add(lease.execution_id)
            release = self._background.spawn(self._link.release(lease.execution_id))
            release.add_done_callback(lambda _: self._given_up.remove(lease.execution_id))

"""Gets a session that owes work to a runner at once, instead of at the next scan."""

from tenure import v1 as pb
from tenure.concurrency import Background, Batcher
from tenure.runner.executions import Executions
from tenure.runner.folds import Folds
from tenure.runner.link import OwnershipLink
from tenure.runner.peers import Peers
from tenure.runner.relays import Relays
from tenure.store.sessions import Head


class Dispatcher:
    def __init__(
        self,
        link: OwnershipLink,
        peers: Peers,
        relays: Relays,
        folds: Folds,
        background: Background,
        executions: Executions,
    ) -> None:
        self._link = link
        self._peers = peers
        self._relays = relays
        self._folds = folds
        self._background = background
        self._executions = executions
        self._acquire = Batcher(self._acquire_all, is_busy=executions.is_busy)

    def wake(self, session: pb.Session) -> None:
        self._acquire(session)

    def tell_owner(self, lease: pb.Lease) -> None:
        """Start the lease's execution, or have it read its log anew."""
        if lease.owner_id == self._link.owner_id:
            self._executions.take(lease)
        elif lease.owner_address:
            self._background.spawn(self._peers.at(lease.owner_address).run(lease))

    async def _acquire_all(self, sessions: list[pb.Session]) -> list[None]:
        by_id = {session.id: session for session in sessions}
        for each in by_id.values():
            self._folds.read_ahead(each)
        for lease in await self._link.acquire(list(by_id)):
            self.tell_owner(lease)
            if session := by_id.get(lease.session_id):
                self._relays.track(Head(session, lease))
        return [None] * len(sessions)

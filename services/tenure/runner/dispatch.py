"""Gets a session that owes work to a runner at once, instead of at the next scan."""

from collections.abc import Callable

from tenure import v1 as pb
from tenure.concurrency import Background, Batcher
from tenure.runner.link import OwnershipLink
from tenure.runner.peers import Peers
from tenure.runner.relays import Relays


class Dispatcher:
    def __init__(
        self,
        link: OwnershipLink,
        peers: Peers,
        relays: Relays,
        background: Background,
        take: Callable[[pb.Lease], None],
    ) -> None:
        self._link = link
        self._peers = peers
        self._relays = relays
        self._background = background
        self._take = take
        self._acquire = Batcher(self._acquire_all)

    def wake(self, session: pb.Session) -> None:
        self._acquire(session)

    def tell_owner(self, lease: pb.Lease) -> None:
        """Start the lease's execution, or have it read its log anew."""
        if lease.owner_id == self._link.owner_id:
            self._take(lease)
        elif lease.owner_address:
            self._background.spawn(self._peers.at(lease.owner_address).run(lease))

    async def _acquire_all(self, sessions: list[pb.Session]) -> list[None]:
        last_seqs = {session.id: session.last_seq for session in sessions}
        for lease in await self._link.acquire(list(last_seqs)):
            self.tell_owner(lease)
            if (last_seq := last_seqs.get(lease.session_id)) is not None:
                self._relays.track(lease.session_id, last_seq, lease.owner_id, lease.owner_address)
        return [None] * len(sessions)

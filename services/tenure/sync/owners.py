"""Asking peers what has become of the sessions that are copies here."""

import asyncio
from collections.abc import Sequence

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.sync.sides import Here, Side

COPIES_AT_ONCE = 100


async def find_owner(session_id: str, here: Here, peers: Sequence[Side]) -> Side | None:
    """The peer that runs the session, or else one that has handed it to this workspace."""
    ours = (await here.locate(session_id)).session
    if not (ours.copy or ours.split_seq):
        return None
    theirs = await asyncio.gather(*(_session_at(peer, session_id) for peer in peers))
    # The owner may have passed it on. Any other peer's session only has the same id.
    owners = {ours.workspace, *(session.workspace for session in theirs if session.copy)}
    giver = None
    for peer, session in zip(peers, theirs, strict=True):
        if session.copy:
            if session.workspace == here.workspace:
                giver = peer
        elif session.id and (session.workspace in owners or not ours.copy):
            return peer
    return giver


async def _session_at(peer: Side, session_id: str) -> pb.Session:
    try:
        return (await peer.locate(session_id)).session
    except TenureError:
        return pb.Session()


class DeletedOriginals:
    """Finds the copies that are at work for good, since a peer sends no word of a deletion."""

    def __init__(self, here: Here) -> None:
        self._here = here
        self._after = ""
        self._found: set[str] = set()  # Since it last began again.
        self.ids: set[str] = set()

    async def check_some(self, peer: Side, workspaces: Sequence[str]) -> None:
        """Each call asks about the next few copies, and after the last begins again."""
        here, after = self._here, self._after
        tips = await here.exchange.copies_at_work(here.project, workspaces, after, COPIES_AT_ONCE)
        answers = await asyncio.gather(*(peer.locate(tip.session_id) for tip in tips))
        self._after = tips[-1].session_id if len(tips) == COPIES_AT_ONCE else ""
        if not after:
            self._found = set()
        for tip, answer in zip(tips, answers, strict=True):
            original = answer.session
            # No copy is longer than the log that its owner runs, so the id has been used again.
            reused = not (original.copy or original.split_seq) and original.last_seq < tip.last_seq
            if reused or not original.id:
                self._found.add(tip.session_id)
        self.ids = self.ids | self._found if self._after else set(self._found)

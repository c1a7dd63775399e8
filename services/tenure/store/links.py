"""The peers that a deployment follows, and which replica follows each."""

from typing import Final, NamedTuple

from tenure import v1 as pb
from tenure.store.database import Database

HOLD: Final = """
update sync_link set holder_id = %(holder_id)s, held_until = now() + %(hold_s)s * interval '1 s'
where (project, peer) in (
    select project, peer from sync_link where holder_id = %(holder_id)s or held_until < now()
    for update skip locked
)
returning project, peer
"""


class LinkKey(NamedTuple):
    project: str
    peer: str


class Links:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, project: str, peers: list[str]) -> None:
        await self._database.fetch(
            "insert into sync_link (project, peer) select %s, unnest(%s::text[])"
            " on conflict do nothing",
            (project, peers),
        )

    async def remove(self, project: str, peers: list[str]) -> None:
        """No peers means all."""
        await self._database.fetch(
            "delete from sync_link where project = %s and (%s or peer = any(%s::text[]))",
            (project, not peers, peers),
        )

    async def hold(self, holder_id: str, hold_s: float) -> list[LinkKey]:
        """Keep those that this replica has, and take those that none has."""
        rows = await self._database.fetch(HOLD, {"holder_id": holder_id, "hold_s": hold_s})
        return list(map(LinkKey._make, rows))

    async def report(self, holder_id: str, key: LinkKey, link: pb.Link) -> None:
        await self._database.fetch(
            "update sync_link set report = %s where (project, peer, holder_id) = (%s, %s, %s)",
            (link.SerializeToString(), *key, holder_id),
        )

    async def reports(self, project: str) -> dict[str, pb.Link]:
        rows = await self._database.fetch(
            "select peer, report, held_until > now() from sync_link where project = %s", [project]
        )
        links = {}
        for peer, report, held in rows:
            link = links[peer] = pb.Link.FromString(report)
            link.peer, link.state = peer, (held and link.state) or pb.LINK_STATE_CONNECTING
        return links

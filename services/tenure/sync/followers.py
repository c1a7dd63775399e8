"""This replica's share of the follow loops. Postgres says which there are, and who has each."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

from tenure import v1 as pb
from tenure.concurrency import Background, Bell
from tenure.core.errors import TenureError
from tenure.hosting.config import ConfigFile
from tenure.store.links import LinkKey, Links
from tenure.sync.follower import Follower
from tenure.sync.sides import Here

# For a moment two replicas may follow one peer. That is harmless: a replay is safe to repeat.
HOLD_S = 3
ROUND_S = 0.5
SWEEP_S = 60


class Followers:
    def __init__(
        self, holder_id: str, links: Links, here: Here, config: ConfigFile, background: Background
    ) -> None:
        self._holder_id, self._links, self._here = holder_id, links, here
        self._config, self._background = config, background
        self._held: dict[LinkKey, tuple[Follower, asyncio.Task[None]]] = {}
        self._due = Bell()

    @property
    def links(self) -> dict[LinkKey, pb.Link]:
        return {key: follower.link for key, (follower, _) in self._held.items()}

    def look_now(self) -> None:
        self._due.ring()

    async def keep_forever(self) -> None:
        swept_at = 0.0
        while True:
            with suppress(TenureError):
                if self._held or self._config.current().peers:
                    await self._round()
                if time.monotonic() > swept_at + SWEEP_S:
                    await self._here.exchange.drop_old_pieces()
                    swept_at = time.monotonic()
            await self._due.wait(ROUND_S)

    async def _round(self) -> None:
        ours = await self._links.hold(self._holder_id, HOLD_S)
        for key in self._held.keys() - ours:
            self._held.pop(key)[1].cancel()
        for key in ours:
            if key not in self._held:
                follower = Follower(
                    replace(self._here, project=key.project), self._config, key.peer
                )
                self._held[key] = follower, self._background.spawn(follower.follow_forever())
            await self._links.report(self._holder_id, key, self._held[key][0].link)

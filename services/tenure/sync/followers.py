"""This replica's share of the follow loops. Postgres says which there are, and who has each."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

from tenure import v1 as pb
from tenure.concurrency import Background, Bell
from tenure.core.errors import TenureError
from tenure.hosting import metrics
from tenure.hosting.config_files import ConfigFile
from tenure.store.links import LinkKey, Links
from tenure.sync.follower import Follower
from tenure.sync.sides import Here

# For a moment two replicas may follow one peer. That is harmless: a replay is safe to repeat.
HOLD_S = 3
ROUND_S = 1
SWEEP_S = 60


class Followers:
    def __init__(
        self, holder_id: str, links: Links, here: Here, config: ConfigFile, background: Background
    ) -> None:
        self._holder_id, self._links, self._here = holder_id, links, here
        self._config, self._background = config, background
        self._held: dict[LinkKey, tuple[Follower, asyncio.Task[None]]] = {}
        self._due = Bell()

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
            link, about = (
                self._held[key][0].link,
                {"tenure.project": key.project, "tenure.peer": key.peer},
            )
            await self._links.report(self._holder_id, key, link)
            if link.HasField("heard_time"):
                # While the peer is silent, the copy may be as old as that silence.
                silent_s = time.time() - link.heard_time.ToMilliseconds() / 1000
                connected = link.state != pb.LINK_STATE_CONNECTING
                metrics.sync_lag.set(
                    link.lag.ToMilliseconds() / 1000 if connected else silent_s, about
                )
                metrics.sync_behind.set(link.events_behind, about)

"""Keeps the hub informed of watched sessions that run elsewhere, or nowhere.

Events and deltas come straight from the owner. A poll of Postgres finds out who that is, and
notices what no owner would tell: a prompt to an idle session, a takeover, a deletion.
"""

import asyncio
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from tenure import v1 as pb
from tenure.core import ids
from tenure.core.errors import TenureError, session_not_found
from tenure.core.summary import birth_of
from tenure.runner.hub import Hub, LiveAnswer
from tenure.runner.peers import Peer, Peers
from tenure.store.sessions import Head, Sessions

POLL_S = 0.25
POLLED_AT_ONCE = 500  # Decoding many more would hold up the event loop.
COPY_POLL_S = 0.03  # No owner tells of a copy's events.


class Relay:
    def __init__(self, hub: Hub, peer: Peer, session: pb.Session, owner_id: str) -> None:
        self._hub, self._peer, self._session = hub, peer, session
        self._seq, self.birth = session.last_seq, birth_of(session)
        self.owner_id: str | None = owner_id
        self._live: LiveAnswer | None = None
        self._follow = peer.relay.follow(session.id, self._seq, self._take, self.birth)

    def close(self) -> None:
        self._peer.relay.unfollow(self._follow)
        self._hub.end_answer(self._session.id, self._live)
        self.owner_id = None

    def _take(self, update: pb.Update) -> None:
        if update.HasField("event"):
            self._seq = update.event.seq
            self._hub.announce(self._session, [update.event])
        elif update.HasField("delta"):
            delta = update.delta
            if self._live is None or self._live.message_id != delta.message_id:
                self._live = LiveAnswer(self.birth, delta.message_id, self._seq)
                self._hub.begin_answer(self._session.id, self._live)
            self._live.text += delta.text.encode()
            self._live.reasoning += delta.reasoning.encode()
            self._hub.answer_grew(self._session.id, self._live)
        else:
            self.close()


class Relays:
    def __init__(self, owner_id: str, hub: Hub, sessions: Sessions, peers: Peers) -> None:
        self._owner_id = owner_id
        self._hub = hub
        self._sessions = sessions
        self._peers = peers
        self._relays: dict[str, Relay] = {}

    def track(self, head: Head) -> None:
        """Relay a session from its owner, if anyone watches it and that is another runner."""
        session, lease = head.session, head.lease
        relay = self._relays.get(session.id)
        if relay and lease and (relay.owner_id, relay.birth) == (lease.owner_id, birth_of(session)):
            return
        self._close(session.id)
        elsewhere = lease and lease.owner_address and lease.owner_id != self._owner_id
        if lease and elsewhere and session.id in self._hub.listeners:
            peer = self._peers.at(lease.owner_address)
            self._relays[session.id] = Relay(self._hub, peer, session, lease.owner_id)

    async def poll_forever(self, running_here: Callable[[], Collection[str]]) -> None:
        while True:
            began, pause_s = time.monotonic(), POLL_S
            elsewhere = self._hub.listeners.keys() - running_here()
            for session_id in self._relays.keys() - elsewhere:
                self._close(session_id)
            if elsewhere := set(filter(ids.NAME.fullmatch, elsewhere)):
                with suppress(TenureError):
                    pause_s = COPY_POLL_S if await self._poll(elsewhere) else POLL_S
            await self._peers.close_idle()
            # However many sessions are watched, polling takes at most a fifth of the time.
            await asyncio.sleep(min(max(pause_s, 4 * (time.monotonic() - began)), 2))

    async def _poll(self, session_ids: set[str]) -> bool:
        """Return whether any of them is a copy."""
        wanted = list(session_ids)
        parts = (wanted[at : at + POLLED_AT_ONCE] for at in range(0, len(wanted), POLLED_AT_ONCE))
        return any([await self._poll_some(part) for part in parts])

    async def _poll_some(self, session_ids: list[str]) -> bool:
        listeners = {each: list(self._hub.listeners.get(each, ())) for each in session_ids}
        heads = await self._sessions.heads(list(listeners))
        for (session_id, following), head in zip(listeners.items(), heads, strict=True):
            # Whoever came after the question may know of a session that it did not find.
            for listener in self._hub.listeners.get(session_id, set()).intersection(following):
                if head:
                    listener.advance(birth_of(head.session), head.session.last_seq)
                else:
                    listener.fail(session_not_found(session_id).failure)
            if head:
                self.track(head)
        return any(head and head.session.copy for head in heads)

    def _close(self, session_id: str) -> None:
        if relay := self._relays.pop(session_id, None):
            relay.close()

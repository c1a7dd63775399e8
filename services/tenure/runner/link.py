"""The runner's side of the lease protocol."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from typing import Protocol

import grpc

from tenure import v1 as pb
from tenure.concurrency import Background, Bell
from tenure.faults import fault_point
from tenure.rpc import UNDELIVERED, Metadata
from tenure.v1.ownership_service_pb2_grpc import OwnershipServiceStub

HEARTBEAT_S = 1
# A replica that answers no heartbeat for this long is given up for another.
SILENCE_S = 4
FIRST_ANSWER_S = 1.5
RETRY_S = 0.1
CALL_TIMEOUT_S = 3
# Work stops when this share of the lease has passed, so it has stopped before a successor starts.
TRUSTED_SHARE = 0.9
# Leases are renewed after this share. A stall may take all that lies between the two.
RENEW_SHARE = 0.1

log = logging.getLogger(__name__)


class Holder(Protocol):
    @property
    def ids(self) -> Collection[str]: ...
    def take(self, lease: pb.Lease) -> None: ...
    def abort(self, execution_ids: Collection[str]) -> None: ...
    def reconsider(self, *, reread: bool = False) -> None: ...


class OwnershipLink:
    def __init__(
        self, channel: grpc.aio.Channel, credentials: Metadata, identity: pb.AttachRequest
    ) -> None:
        self._stub = OwnershipServiceStub(channel)
        self._credentials = credentials
        self._heartbeat = identity
        self._beat_now, self._renew_now = Bell(), Bell()
        self._trusted_until = 0.0
        self._stream_up = False
        self.owner_id = identity.owner_id
        self.attached = asyncio.Event()  # A stream is up, and leases were renewed since it came up.
        self.draining = False

    @property
    def trusted(self) -> bool:
        """Whether every lease that this runner holds is sure to stand."""
        return time.monotonic() < self._trusted_until

    def drain(self) -> None:
        self.draining, self._heartbeat.capacity = True, 0
        self._beat_now.ring()

    async def acquire(self, session_ids: list[str]) -> list[pb.Lease]:
        # A draining runner must not be given what it has just handed over.
        owner_id = "" if self.draining else self.owner_id
        request = pb.AcquireRequest(owner_id=owner_id, session_ids=session_ids)
        with suppress(*UNDELIVERED):  # The sessions stay marked, and the scan finds them.
            call = self._stub.Acquire(request, metadata=self._credentials, timeout=CALL_TIMEOUT_S)
            return list((await call).leases)
        return []

    async def release(self, execution_id: str) -> None:
        request = pb.ReleaseRequest(execution_id=execution_id, owner_id=self.owner_id)
        while True:
            with suppress(grpc.aio.AioRpcError):
                await self._stub.Release(
                    request, metadata=self._credentials, timeout=CALL_TIMEOUT_S
                )
                return
            await asyncio.sleep(HEARTBEAT_S)

    async def attach_forever(self, holder: Holder) -> None:
        """A silent stream stays open until a later one is answered.

        The silence may have been this runner's own stall. Closing the stream would then leave it
        one second to attach again, and cost it every lease if it stalled once more.
        """
        streams: list[asyncio.Task[None]] = []
        async with Background() as background:
            for self._heartbeat.attachment in itertools.count(1):
                heard, patience_s = Bell(), FIRST_ANSWER_S
                streams.append(stream := background.spawn(self._stream(holder, heard)))
                stream.add_done_callback(heard.ring)
                while await heard.wait(patience_s) and not stream.done():
                    patience_s = SILENCE_S
                    if not self._stream_up:
                        self._stream_up = True
                        self._renew_now.ring()  # Leases may have been revoked meanwhile.
                        _close_all_but(streams, 1)
                if self._stream_up or self._heartbeat.attachment == 50:
                    log.warning("no stream to the ownership service; trying again")
                self._stream_up = False
                self.attached.clear()
                _close_all_but(streams, 2)
                await asyncio.sleep(RETRY_S)
                fault_point("before_attaching_again")

    async def _stream(self, holder: Holder, heard: Bell) -> None:
        beat_now = self._beat_now = Bell()
        ended = False

        async def heartbeats() -> AsyncIterator[pb.AttachRequest]:
            while not ended:
                yield self._heartbeat
                await beat_now.wait(HEARTBEAT_S)

        call = self._stub.Attach(heartbeats(), metadata=self._credentials)
        try:
            with suppress(grpc.aio.AioRpcError):
                async for response in call:
                    heard.ring()
                    for lease in response.leases:
                        holder.take(lease)
        finally:
            ended = True
            call.cancel()

    async def doubt_forever(self, holder: Holder) -> None:
        """With no stream, leases may be revoked at any moment, and only Postgres can say so."""
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            if not self.attached.is_set():
                holder.reconsider(reread=True)

    async def renew_forever(self, holder: Holder) -> None:
        lapse: asyncio.TimerHandle | None = None
        request = pb.RenewRequest(owner_id=self.owner_id)
        timeout_s: float = CALL_TIMEOUT_S
        while True:
            # Counted from before the call: the database renews at some later moment.
            asked_at, held = time.monotonic(), set(holder.ids)
            attachment = self._stream_up and self._heartbeat.attachment
            try:
                renewed = await self._stub.Renew(
                    request, metadata=self._credentials, timeout=timeout_s
                )
            except grpc.aio.AioRpcError:
                await asyncio.sleep(RETRY_S)
                continue
            holder.abort(held.difference(renewed.execution_ids))
            lease_s = renewed.lease_ms / 1000
            timeout_s = min(CALL_TIMEOUT_S, lease_s / 3)
            self._trusted_until = asked_at + lease_s * TRUSTED_SHARE
            if lapse:
                lapse.cancel()
            lapse = asyncio.get_running_loop().call_later(
                self._trusted_until - time.monotonic(), lambda: holder.abort(list(holder.ids))
            )
            same_stream = self._stream_up and attachment == self._heartbeat.attachment
            if same_stream and not self.attached.is_set():
                self.attached.set()
                holder.reconsider()
            await self._renew_now.wait(lease_s * RENEW_SHARE)


def _close_all_but(streams: list[asyncio.Task[None]], newest: int) -> None:
    while len(streams) > newest:
        streams.pop(0).cancel()

"""Calls to other runners."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import grpc

from tenure import v1 as pb
from tenure.concurrency import Background
from tenure.follows import FollowStream
from tenure.rpc import UNDELIVERED, Metadata
from tenure.v1.runner_service_pb2_grpc import RunnerServiceStub

RUN_TIMEOUT_S = 2
IDLE_S = 60

Dial = Callable[[str], grpc.aio.Channel]


class Peer:
    def __init__(
        self, address: str, dial: Dial, credentials: Metadata, background: Background
    ) -> None:
        self.channel = dial(address)
        self._stub = RunnerServiceStub(self.channel)
        self._credentials = credentials
        self.used_at = 0.0
        self.relay = FollowStream(self._open_relay, address, background)

    async def run(self, lease: pb.Lease) -> None:
        request = pb.RunRequest(
            session_id=lease.session_id,
            execution_id=lease.execution_id,
            owner_id=lease.owner_id,
            recovery_input_id=lease.recovery_input_id,
            background=True,
        )
        with suppress(*UNDELIVERED):  # The ownership service's scan tells the owner too.
            await self._stub.Run(request, metadata=self._credentials, timeout=RUN_TIMEOUT_S)

    async def _open_relay(
        self, requests: AsyncIterator[pb.WatchRequest]
    ) -> AsyncIterator[pb.WatchResponse]:
        wrapped = (pb.RelayRequest(request=request) async for request in requests)
        async for response in self._stub.Relay(wrapped, metadata=self._credentials):
            yield response.frame


class Peers:
    def __init__(self, dial: Dial, credentials: Metadata, background: Background) -> None:
        self._dial, self._credentials = dial, credentials
        self._background = background
        self._by_address: dict[str, Peer] = {}

    def at(self, address: str) -> Peer:
        if address not in self._by_address:
            self._by_address[address] = Peer(
                address, self._dial, self._credentials, self._background
            )
        self._by_address[address].used_at = time.monotonic()
        return self._by_address[address]

    async def close_idle(self) -> None:
        """Addresses change with each deployment, and gRPC would dial a dead one for ever."""
        for address, peer in list(self._by_address.items()):
            if len(peer.relay) == 0 and time.monotonic() - peer.used_at > IDLE_S:
                await self._by_address.pop(address).channel.close()

    async def aclose(self) -> None:
        for peer in self._by_address.values():
            await peer.channel.close()

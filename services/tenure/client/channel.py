"""A gRPC channel that can follow the local stack to new ports, and leave a server that refuses."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partialmethod
from typing import Any, cast
from weakref import WeakSet

import grpc

from tenure.client.endpoint import Endpoint
from tenure.concurrency import Background
from tenure.core.errors import TenureError
from tenure.rpc import open_channel

OLD_CALLS_POLL_S = 1


class MovableChannel:
    """Each call of its stubs goes to the endpoint as it then is."""

    def __init__(self, find_endpoint: Callable[[], Endpoint], background: Background) -> None:
        self._find_endpoint, self._background = find_endpoint, background
        self.endpoint = find_endpoint()
        self._channel = open_channel(self.endpoint.address, self.endpoint.tls)
        self._calls: WeakSet[grpc.aio.Call] = WeakSet()
        self._replaced: set[grpc.aio.Channel] = set()
        self.generation = 0  # How often the channel has been replaced.

    def find_again(self) -> None:
        """The local stack has other ports each time it starts. Any other endpoint stays."""
        if not self.endpoint.is_local:
            return
        with suppress(TenureError):  # It is still down.
            if (found := self._find_endpoint()).is_local and found != self.endpoint:
                self._replace(found)

    def try_elsewhere(self, failed_generation: int) -> None:
        """Connect anew, to the next address first. A balancer, too, may then pick another server.

        Calls that fail together move the channel on only once.
        """
        self.find_again()
        if failed_generation == self.generation:
            with suppress(TenureError):  # A TLS file is being replaced.
                self._replace(self.endpoint)

    def _replace(self, endpoint: Endpoint) -> None:
        addresses = endpoint.address.split(",")
        first = (self.generation + 1) % len(addresses)
        in_turn = ",".join(addresses[first:] + addresses[:first])
        old, self._channel = self._channel, open_channel(in_turn, endpoint.tls, shared=False)
        self._replaced.add(old)
        self._background.spawn(self._close_when_unused(old, self._calls))
        self.endpoint, self._calls = endpoint, WeakSet()
        self.generation += 1

    async def _close_when_unused(
        self, channel: grpc.aio.Channel, calls: WeakSet[grpc.aio.Call]
    ) -> None:
        while not all(call.done() for call in calls):
            await asyncio.sleep(OLD_CALLS_POLL_S)
        await channel.close()
        self._replaced.discard(channel)

    def for_stubs(self) -> grpc.aio.Channel:
        """It has only the methods that stubs call."""
        return cast(grpc.aio.Channel, self)

    async def close(self) -> None:
        for channel in (self._channel, *self._replaced):
            await channel.close()

    def _method(self, kind: str, path: str, **codecs: Any) -> Callable[..., Any]:
        def call(request: object, **options: Any) -> Any:
            made = getattr(self._channel, kind)(path, **codecs)(request, **options)
            self._calls.add(made)
            return made

        return call

    unary_unary = partialmethod(_method, "unary_unary")
    unary_stream = partialmethod(_method, "unary_stream")
    stream_stream = partialmethod(_method, "stream_stream")

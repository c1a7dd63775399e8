"""A gRPC channel that can follow the local stack to new ports."""

from collections.abc import Callable
from contextlib import suppress
from functools import partialmethod
from typing import Any, cast

import grpc

from tenure.client.endpoint import Endpoint
from tenure.concurrency import Background
from tenure.core.errors import TenureError
from tenure.rpc import open_channel

# Calls to an address that the stack has left have this long to fail, and so be tried again.
OLD_CALLS_S = 60


class MovableChannel:
    """Each call of its stubs goes to the endpoint as it then is."""

    def __init__(self, find_endpoint: Callable[[], Endpoint], background: Background) -> None:
        self._find_endpoint, self._background = find_endpoint, background
        self.endpoint = find_endpoint()
        self._channel = open_channel(self.endpoint.address, self.endpoint.tls)

    def find_again(self) -> None:
        """The local stack has other ports each time it starts. Any other endpoint stays."""
        if not self.endpoint.is_local:
            return
        with suppress(TenureError):  # It is still down.
            if (found := self._find_endpoint()).is_local and found != self.endpoint:
                old, self._channel = self._channel, open_channel(found.address, found.tls)
                self.endpoint = found
                self._background.spawn(old.close(OLD_CALLS_S))

    def for_stubs(self) -> grpc.aio.Channel:
        """It has only the methods that stubs call."""
        return cast(grpc.aio.Channel, self)

    async def close(self) -> None:
        await self._channel.close()

    def _method(self, kind: str, path: str, **codecs: Any) -> Callable[..., Any]:
        def call(request: object, **options: Any) -> Any:
            return getattr(self._channel, kind)(path, **codecs)(request, **options)

        return call

    unary_unary = partialmethod(_method, "unary_unary")
    unary_stream = partialmethod(_method, "unary_stream")
    stream_stream = partialmethod(_method, "stream_stream")

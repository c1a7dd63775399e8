"""The standard health and reflection services."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from tenure.concurrency import Background, first_of
from tenure.core.errors import TenureError
from tenure.hosting.network import bind_with
from tenure.store.database import Database
from tenure.store.tokens import Caller

REFLECTION = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
LIVENESS = "liveness"
CHECK_EVERY_S = 1
CHECK_S = 3

Status = health_pb2.HealthCheckResponse


class Health:
    """Ready while Postgres answers and the process is not stopping. `liveness` always serves."""

    def __init__(self, server: grpc.aio.Server, services: Sequence[str]) -> None:
        self._servicer = health.aio.HealthServicer()
        self._names = ["", *services]
        health_pb2_grpc.add_HealthServicer_to_server(self._servicer, server)

    async def keep(self, database: Database, stopping: asyncio.Event) -> None:
        await self._servicer.set(LIVENESS, Status.SERVING)
        await self._set(ready=True)
        await first_of(self._check_forever(database), stopping.wait())
        await self._set(ready=False)

    async def _check_forever(self, database: Database) -> None:
        while True:
            await asyncio.sleep(CHECK_EVERY_S)
            # Not cancelled when it is late: that would cost a connection.
            asking = asyncio.ensure_future(_answers(database))
            try:
                await asyncio.wait([asking], timeout=CHECK_S)
                await self._set(ready=asking.done() and asking.result())
                await asking
            finally:
                asking.cancel()

    async def _set(self, *, ready: bool) -> None:
        for name in self._names:
            await self._servicer.set(name, Status.SERVING if ready else Status.NOT_SERVING)


async def serve_probes(address: str, database: Database, stopping: asyncio.Event) -> None:
    """Health alone and without TLS, for probes that speak none. Runs until it is cancelled."""
    server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
    bind_with(server, address, None)
    async with Background() as background:
        background.spawn(Health(server, []).keep(database, stopping))
        try:
            await server.start()
            await asyncio.Future()  # A draining process is still alive.
        finally:
            await server.stop(None)


async def _answers(database: Database) -> bool:
    try:
        return bool(await database.fetch("select 1"))
    except TenureError:
        return False


class Reflection:
    """The library's, in the form of our services, so that it needs a token as they do."""

    def __init__(self, services: Sequence[str]) -> None:
        names = [*services, health.SERVICE_NAME, REFLECTION.full_name]
        self._servicer: Any = reflection.aio.ReflectionServicer(names)

    def server_reflection_info(self, requests: AsyncIterator[Any], _: Caller) -> Any:
        return self._servicer.ServerReflectionInfo(requests, None)

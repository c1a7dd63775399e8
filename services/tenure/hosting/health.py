"""The standard health and reflection services."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any, cast

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from tenure.concurrency import Batcher
from tenure.core.errors import TenureError
from tenure.hosting.network import bind_with
from tenure.store.database import Database
from tenure.store.tokens import Caller

REFLECTION = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
LIVENESS = "liveness"
WATCH_EVERY_S = 1
CHECK_S = 3

Status = health_pb2.HealthCheckResponse


class Health:
    """Ready while the primary answers and the process is not stopping. `liveness` always serves.

    Postgres is asked only when someone asks us, so that an idle service stays idle.
    """

    def __init__(
        self, services: Sequence[str], database: Database, stopping: asyncio.Event
    ) -> None:
        self._names, self._database, self._stopping = {"", *services}, database, stopping
        self._answers = Batcher(self._ask_once)

    def serve_on(self, server: grpc.aio.Server) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(cast(Any, self), server)

    async def Check(self, request: health_pb2.HealthCheckRequest, context: Any) -> Status:
        if (status := await self._status(request.service)) == Status.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return Status(status=status)

    async def List(self, *_: object) -> Any:
        statuses = {name: {"status": await self._status(name)} for name in (*self._names, LIVENESS)}
        return cast(Any, health_pb2).HealthListResponse(statuses=statuses)

    async def Watch(
        self, request: health_pb2.HealthCheckRequest, context: Any
    ) -> AsyncIterator[Status]:
        told = None
        while True:
            if (status := await self._status(request.service)) != told:
                yield Status(status=(told := status))
            await asyncio.sleep(WATCH_EVERY_S)

    async def _status(self, name: str) -> Any:
        if name not in self._names:
            return Status.SERVING if name == LIVENESS else Status.SERVICE_UNKNOWN
        with suppress(TimeoutError, TenureError):
            if not self._stopping.is_set() and await asyncio.wait_for(self._answers(None), CHECK_S):
                return Status.SERVING
        return Status.NOT_SERVING

    async def _ask_once(self, askers: list[None]) -> list[bool]:
        await self._database.check_primary()
        return [True] * len(askers)


async def serve_probes(address: str, database: Database, stopping: asyncio.Event) -> None:
    """Health alone and without TLS, for probes that speak none. Runs until it is cancelled."""
    server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
    bind_with(server, address, None)
    Health([], database, stopping).serve_on(server)
    try:
        await server.start()
        await asyncio.Future()  # A draining process is still alive.
    finally:
        await server.stop(None)


class Reflection:
    """The library's, in the form of our services, so that it needs a token as they do."""

    def __init__(self, services: Sequence[str]) -> None:
        names = [*services, health.SERVICE_NAME, REFLECTION.full_name]
        self._servicer: Any = reflection.aio.ReflectionServicer(names)

    def server_reflection_info(self, requests: AsyncIterator[Any], _: Caller) -> Any:
        return self._servicer.ServerReflectionInfo(requests, None)

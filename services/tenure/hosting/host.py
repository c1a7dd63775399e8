"""The life of a service's process: the database, a listener, health, and an orderly stop."""

import asyncio
import gc
import ipaddress
import json
import os
import resource
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import grpc
import uvloop
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2_grpc

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.errors import TenureError
from tenure.home import home
from tenure.hosting.auth import Authenticator
from tenure.hosting.config import ConfigFile
from tenure.hosting.handlers import handlers
from tenure.hosting.telemetry import telemetry
from tenure.store.database import Database, open_database
from tenure.store.migrate import migrate
from tenure.store.tokens import Role, Tokens

# Calls under way get this long to end. Streams never do, and their callers reconnect.
STOP_GRACE_S = 0.25
SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", limits.REQUEST_BYTES),
    ("grpc.so_reuseport", 0),  # Or a second service would share a taken port in silence.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.keepalive_permit_without_calls", 1),
    # A burst of calls waits for its turn; by default, gRPC cancels what is past a thousand.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
]


@dataclass(frozen=True)
class Listener:
    address: str
    server: grpc.aio.Server
    authenticator: Authenticator

    async def start(self, services: Mapping[ServiceDescriptor, tuple[object, Role]]) -> None:
        self.server.add_generic_rpc_handlers(
            handlers(service, implementation, role, self.authenticator)
            for service, (implementation, role) in services.items()
        )
        health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), self.server)
        await self.server.start()


@dataclass(frozen=True)
class Host:
    """What the process gives each service in it."""

    config: ConfigFile
    database: Database
    stopping: asyncio.Event  # Set by SIGTERM or SIGINT,
    hurrying: asyncio.Event  # and this by a second one.

    @asynccontextmanager
    async def listen(self, address: str) -> AsyncIterator[Listener]:
        host = _loopback_host(address)
        server = grpc.aio.server(options=SERVER_OPTIONS)
        try:
            port = server.add_insecure_port(address)
        except RuntimeError:
            message = f"cannot listen on {address}; is it in use?"
            raise TenureError(pb.ERROR_REASON_BAD_CONFIG, message) from None
        try:
            yield Listener(f"{host}:{port}", server, Authenticator(Tokens(self.database)))
        finally:
            await server.stop(STOP_GRACE_S)


def announce_ready(role: str, service_id: str, address: str) -> None:
    """Tell whoever started the process, in one line of JSON on its standard output."""
    # What start-up made lives for good. Collections that skip it are far shorter.
    gc.freeze()
    gc.set_threshold(20_000)
    service = {"role": role, "id": service_id, "pid": os.getpid(), "address": address}
    print(json.dumps(service), flush=True)


def run_host(name: str, database_url: str, serve: Callable[[Host], Awaitable[None]]) -> None:
    """Run `serve`, which is to return soon after `stopping` is set."""
    config = ConfigFile(home() / "config.toml")
    _allow_many_sockets()

    async def main() -> None:
        stopping, hurrying = asyncio.Event(), asyncio.Event()
        for signum in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(
                signum, lambda: (hurrying if stopping.is_set() else stopping).set()
            )
        async with open_database(database_url, config.current().database.pool_size) as database:
            await serve(Host(config, database, stopping, hurrying))

    with telemetry(name):
        migrate(database_url)
        uvloop.run(main())


def _loopback_host(address: str) -> str:
    host, _, port = address.rpartition(":")
    with suppress(ValueError):
        loopback = host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
        if loopback and 0 <= int(port) < 2**16:
            return host
    message = f"cannot listen on {address}: give a loopback address and a port, like 127.0.0.1:7441"
    raise TenureError(pb.ERROR_REASON_BAD_CONFIG, message)


def _allow_many_sockets() -> None:
    """Each streaming session holds one, and the usual soft limit is 1,024 or less."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))

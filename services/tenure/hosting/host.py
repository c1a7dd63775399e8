"""The life of a service's process: the database, a listener, health, and an orderly stop."""

import asyncio
import gc
import json
import os
import resource
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import grpc
import uvloop

from tenure.concurrency import Background
from tenure.core import limits
from tenure.exporting import exporting
from tenure.home import home
from tenure.hosting.auth import Authenticator
from tenure.hosting.config import Config
from tenure.hosting.config_files import ConfigFile
from tenure.hosting.handlers import Served, handlers
from tenure.hosting.health import REFLECTION, Health, Reflection
from tenure.hosting.logs import start_logging
from tenure.hosting.network import bind, dialling
from tenure.rpc import open_channel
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
class Host:
    """What the process gives each service in it."""

    config: ConfigFile
    at_start: Config
    database: Database
    stopping: asyncio.Event  # Set by SIGTERM or SIGINT,
    hurrying: asyncio.Event  # and this by a second one.

    @asynccontextmanager
    async def listen(self, address: str) -> AsyncIterator["Listener"]:
        server = grpc.aio.server(options=SERVER_OPTIONS)
        bound = bind(server, address, self.at_start)
        async with Background() as background:
            try:
                yield Listener(bound, self, server, background)
            finally:
                await server.stop(STOP_GRACE_S)

    def dial(self, address: str, *, spread: bool = False) -> grpc.aio.Channel:
        """Another service of this deployment."""
        return open_channel(address, dialling(self.at_start.tls), spread=spread)


@dataclass(frozen=True)
class Listener:
    address: str
    host: Host
    server: grpc.aio.Server
    background: Background

    async def start(self, *services: Served) -> None:
        names = [served.service.full_name for served in services]
        reflection = Served(REFLECTION, [Reflection(names)], list(Role))
        authenticator = Authenticator(Tokens(self.host.database), self.background)
        self.server.add_generic_rpc_handlers(
            handlers(served, authenticator) for served in (*services, reflection)
        )
        Health(names, self.host.database, self.host.stopping).serve_on(self.server)
        await self.server.start()


def announce_ready(role: str, service_id: str, address: str) -> None:
    """Tell whoever started the process, in one line of JSON on its standard output."""
    # What start-up made lives for good. Collections that skip it are far shorter.
    gc.freeze()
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
            await serve(Host(config, config.current(), database, stopping, hurrying))

    start_logging(name)
    with exporting(name):
        migrate(database_url)
        uvloop.run(main())


def _allow_many_sockets() -> None:
    """Each streaming session holds one, and the usual soft limit is 1,024 or less."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))

"""The soak's two deployments, and the MCP server that they share."""

import asyncio
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import urlsplit

from tenure.cli.stack.ports import free_addresses
from tenure.store.tokens import Role
from tests.chaos.users import lookup
from tests.support.deployments import Deployment
from tests.support.proxy import Proxy, through
from tests.support.waiting import eventually

PATIENCE_S = 120


class Site(Deployment):
    """A deployment whose runners and peer reach it through proxies, which faults can cut."""

    def __init__(self, name, folder, postgres, config, cluster_class, *, runners, replicas):
        super().__init__(
            name,
            folder / name,
            postgres.new_database(),
            config,
            cluster_class,
            with_runner=False,
            replicas=replicas,
            compactors=1,
        )
        self._socket, self._runner_count = postgres.socket, runners
        self.links = {}  # Each runner's proxies: to the database, then to each ownership replica.

    async def start(self, stack):
        cluster = self.cluster
        database = urlsplit(cluster.database_url).netloc.partition("@")[2] or self._socket
        for _ in range(self._runner_count):
            targets = [database, *(replica.address for replica in cluster.replicas)]
            proxies = [await stack.enter_async_context(Proxy(target)) for target in targets]
            runner = cluster.new_runner(
                ownership=",".join(proxy.address for proxy in proxies[1:]),
                TENURE_DATABASE_URL=through(proxies[0], cluster.database_url),
            )
            self.links[runner] = proxies
        cluster.start(runners=0)
        self.sync_service.await_ready()
        await asyncio.gather(*(runner.start() for runner in self.links))

        self.entrance = await stack.enter_async_context(Proxy(self.sync_service.address))
        self.syncing = await stack.enter_async_context(self.sync(patience_s=PATIENCE_S))
        self.clients = [await self.connect(stack, first) for first in range(self._runner_count)]

    async def connect(self, stack, first_runner=0, project=None):
        """A client that turns to one runner first, and then to the others."""
        runners = self.cluster.runners
        client = self.cluster.client(
            *runners[first_runner:],
            *runners[:first_runner],
            token=project and self.cluster.mint(Role.CLIENT, project),
            tools=[lookup],
            patience_s=PATIENCE_S,
        )
        return await stack.enter_async_context(client)


@asynccontextmanager
async def mcp_server():
    """Yields its table for `config.toml`, and a function that waits until it listens."""
    [address] = free_addresses(1)
    host, port = address.split(":")

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0

    command = [sys.executable, Path(__file__).with_name("mcp_server.py"), port]
    with subprocess.Popen(command) as server:
        try:
            yield f'[mcp.outside]\nurl = "http://{address}/mcp"\n', lambda: eventually(listens, 60)
        finally:
            server.kill()

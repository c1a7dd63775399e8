"""Real Postgres and real service processes, for tests to start, signal and replace."""

import asyncio
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psycopg
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tenure.cli.stack.ports import free_addresses
from tenure.cli.stack.postgres import EmbeddedPostgres
from tenure.client import Client
from tenure.hosting.vendors import VENDORS
from tenure.rpc import CHANNEL_OPTIONS
from tenure.store.database import open_database
from tenure.store.migrate import migrate
from tenure.store.tokens import Caller, Role, Tokens

TENURE = [sys.executable, "-m", "tenure"]
SERVING = health_pb2.HealthCheckResponse.SERVING
NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING


def clean_environment():
    """Without whatever would point a test at the developer's own stack, keys or collector."""
    theirs = ("TENURE_", "OTEL_", *(f"{vendor.upper()}_" for vendor in VENDORS))
    return {name: value for name, value in os.environ.items() if not name.startswith(theirs)}


def health_of(address, service=""):
    """As a kubelet asks, with no token and no TLS. None if there is no answer."""
    request = health_pb2.HealthCheckRequest(service=service)
    with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        try:
            return health_pb2_grpc.HealthStub(channel).Check(request, timeout=5).status
        except grpc.RpcError:
            return None


class Postgres:
    def __init__(self, folder: Path):
        self._embedded = EmbeddedPostgres(folder)
        self._command = self._embedded.prepare()
        self._log = folder / "log"
        self._numbers = itertools.count()
        self.socket = f"{self._embedded.socket_folder}/.s.PGSQL.5432"

    def __enter__(self):
        self.start()
        migrate(self.url("template1"))
        return self

    def __exit__(self, *_):
        self.stop()
        self._embedded.clean_up()

    def start(self):
        with self._log.open("a") as log:
            self._process = subprocess.Popen(self._command, stderr=log)
        while not self._embedded.is_ready(self._process.pid):
            assert self._process.poll() is None, self._log.read_text()
            time.sleep(0.01)

    def stop(self):
        """Like a crash: no checkpoint, and no goodbye to clients."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def url(self, database):
        return self._embedded.url.replace("/postgres?", f"/{database}?")

    def new_database(self, template="template1"):
        name = f"test_{next(self._numbers)}"
        with psycopg.connect(self._embedded.url, autocommit=True) as connection:
            connection.execute(f"create database {name} template {template}")
        return self.url(name)


class Service:
    def __init__(self, role, address, arguments, environment, log: Path):
        self.role, self.address, self.log = role, address, log
        self.program, self._arguments = TENURE, ["serve", role, *arguments]
        self._environment = environment

    def launch(self, **environment):
        self.id = None
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*self.program, *self._arguments],
                stdout=subprocess.PIPE,
                stderr=log,
                env=self._environment | environment,
            )
        return self

    def await_ready(self):
        with self.process.stdout as output:
            line = output.readline()
        assert line, self.log.read_text()
        self.id = json.loads(line)["id"]
        return self

    async def start(self, **environment):
        return await asyncio.to_thread(self.launch(**environment).await_ready)

    def send(self, signum):
        self.process.send_signal(signum)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    async def terminate(self):
        self.process.terminate()
        assert await self.exit_code() == 0, self.log.read_text()

    async def exit_code(self):
        """Bounded: a thread that waited for ever would outlast the test's timeout."""
        return await asyncio.to_thread(self.process.wait, 60)

    @property
    def alive(self):
        return self.process.poll() is None


class Cluster:
    def __init__(
        self, folder: Path, database_url, config, *, replicas=1, compactors=0, environment=None
    ):
        self.folder, self.database_url = folder, database_url
        self.home = folder / "home"
        self.home.mkdir(parents=True)
        (self.home / "config.toml").write_text(config)
        self.environment = clean_environment() | {
            "TENURE_HOME": str(self.home),
            "TENURE_DATABASE_URL": database_url,
            **(environment or {}),
        }
        self.runners, self._services = [], []
        self.replicas = [
            self._service("ownership", address, ["--ownership", address]).launch()
            for address in free_addresses(replicas)
        ]
        # Runners are given an address even if nothing is to listen there.
        self.compactors = [
            self._service("compaction", address, ["--compaction", address])
            for address in free_addresses(max(compactors, 1))
        ]
        self._launched = [*self.replicas, *(each.launch() for each in self.compactors[:compactors])]
        self.token = self.mint(Role.CLIENT, "default")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for service in self._services:
            if hasattr(service, "process"):
                service.kill()

    def new_runner(self, ownership=None, arguments=(), **environment):
        """A runner that has not been launched."""
        [address] = free_addresses(1)
        ownership = ownership or ",".join(replica.address for replica in self.replicas)
        arguments = ["--listen", address, "--ownership", ownership, "--root", "/", *arguments]
        arguments += ["--compaction", ",".join(each.address for each in self.compactors)]
        self.runners.append(self._service("runner", address, arguments, environment))
        return self.runners[-1]

    def new_sync(self):
        [address] = free_addresses(1)
        return self._service("sync", address, ["--sync", address])

    def start(self, runners):
        for service in [*self._launched, *[self.new_runner().launch() for _ in range(runners)]]:
            service.await_ready()
        return self

    def client(self, *runners, token=None, **options):
        address = ",".join(runner.address for runner in runners or self.runners)
        return Client(address, token or self.token, **options)

    def runner(self, owner_id):
        return next(runner for runner in self.runners if runner.id == owner_id)

    def other_than(self, runner):
        return next(other for other in self.runners if other is not runner and other.alive)

    def sql(self, query, *parameters):
        with psycopg.connect(self.database_url, autocommit=True) as connection:
            cursor = connection.execute(query, parameters or None)
            return cursor.fetchall() if cursor.description else None

    def mint(self, role, project="", workspace=""):
        async def mint():
            async with open_database(self.database_url) as database:
                return await Tokens(database).mint(Caller(role, project, workspace))

        with ThreadPoolExecutor(1) as thread:  # The caller's own loop may be running.
            return thread.submit(asyncio.run, mint()).result()

    def logs(self):
        return "".join(s.log.read_text() for s in self._services if s.log.exists())

    def _service(self, role, address, arguments, environment=None):
        log = self.folder / f"{role}-{len(self._services)}.log"
        service = Service(role, address, arguments, self.environment | (environment or {}), log)
        self._services.append(service)
        return service

"""What drivers talk to. Each measurement has a Postgres and a model to itself."""

import http.client
import json
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import grpc
import psycopg

from tenure.cli.stack.ports import free_addresses
from tenure.cli.stack.postgres import EmbeddedPostgres

Json = dict[str, Any]

HERE = Path(__file__).resolve().parent
POSTGRES_SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    "fsync": "on",
    "synchronous_commit": "on",
    "max_connections": "300",
    "shared_buffers": "256MB",
    # No checkpoint may fall inside one measurement and outside another.
    "checkpoint_timeout": "1h",
    "max_wal_size": "16GB",
}


class BenchError(Exception):
    """A measurement that cannot be trusted or could not be made."""


@dataclass(frozen=True)
class Postgres:
    pid: int
    url: str

    def counters(self) -> list[int]:
        """Bytes in all databases, bytes of WAL written, and writing transactions so far."""
        query = (
            "select (select sum(pg_database_size(oid)) from pg_database),"
            " pg_current_wal_insert_lsn() - '0/0', pg_snapshot_xmax(pg_current_snapshot())"
        )
        with psycopg.connect(self.url, autocommit=True) as connection:
            return [int(value) for value in connection.execute(query).fetchone()]


@contextmanager
def postgres(scratch: Path) -> Iterator[Postgres]:
    embedded, [address] = EmbeddedPostgres(scratch / "postgres"), free_addresses(1)
    settings = POSTGRES_SETTINGS | {"port": address.partition(":")[2]}
    command = [*embedded.prepare(), *(f"--{name}={value}" for name, value in settings.items())]
    log = scratch / "postgres.log"
    with log.open("w") as stderr:
        process = subprocess.Popen(command, stderr=stderr)
    try:
        while not embedded.is_ready(process.pid):
            if process.poll() is not None:
                raise BenchError(f"Postgres did not start:\n{log.read_text()}")
            time.sleep(0.02)
        yield Postgres(process.pid, f"postgresql://tenure@{address}/postgres")
    finally:
        process.send_signal(signal.SIGQUIT)
        process.wait()
        embedded.clean_up()


@dataclass(frozen=True)
class ModelServer:
    pid: int
    url: str

    def stats(self) -> Json:
        with closing(http.client.HTTPConnection(self.url.removeprefix("http://"))) as connection:
            connection.request("GET", "/stats")
            return dict(json.load(connection.getresponse()))


@contextmanager
def model_server() -> Iterator[ModelServer]:
    command = [sys.executable, str(HERE / "model_server.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            if not (url := process.stdout.readline().strip()):
                raise BenchError("the model server did not start")
            yield ModelServer(process.pid, url)
        finally:
            process.kill()


@cache
def trace_sink() -> tuple[grpc.Server, str]:
    """A collector that takes everything and keeps nothing, outside the measured processes."""

    class Sink(grpc.GenericRpcHandler):
        def service(self, _: object) -> grpc.RpcMethodHandler:
            return grpc.unary_unary_rpc_method_handler(lambda *_: b"")

    server = grpc.server(ThreadPoolExecutor(1), [Sink()])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    return server, f"http://127.0.0.1:{port}"

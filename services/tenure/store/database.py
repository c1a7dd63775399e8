"""The connection pool, and the one place that rides out a lost connection."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, LiteralString

import orjson
import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.json import Jsonb
from psycopg_pool import AsyncConnectionPool

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.core.text import one_line

Row = tuple[Any, ...]
Parameters = Sequence[object] | Mapping[str, object]

PATIENCE_S = 5
RETRY_PAUSE_S = 0.05
# Without these, a connection that was cut in silence would hang for minutes.
CONNECTION_DEFAULTS = {
    "application_name": "tenure",
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
}
# Lost connections, deadlocks and shutdowns: a new try may go through.
TRANSIENT_STATES = ("08", "40", "57P")
# A server with a synchronous standby answers a commit only when the standby has it, and all before.
AWAIT_STANDBY = """
select pg_logical_emit_message(true, 'tenure', '')
where current_setting('synchronous_standby_names') <> ''
"""
# The password ends at its first @ or /. The rest of it would be taken for a host or a database.
STRAY_AT = re.compile(r"\w+://[^@/]*[@/][^?]*@")

# It reports each connection that a restart of Postgres broke. The caller's error says enough.
logging.getLogger("psycopg.pool").setLevel(logging.ERROR)


def jsonb(value: object) -> Jsonb:
    return Jsonb(value, dumps=orjson.dumps)


def connection_settings(url: str) -> dict[str, Any]:
    """What is misread is refused here, since Postgres's own errors would quote the password."""
    with suppress(psycopg.ProgrammingError):
        settings = conninfo_to_dict(url)
        if re.fullmatch(r"[\d,]*", str(settings.get("port", ""))) and not STRAY_AT.match(url):
            # Only with a choice of hosts. A pooler answers this question from memory, so it would
            # go on calling a server a standby after its promotion.
            several = "," in str(settings.get("host") or settings.get("hostaddr"))
            choice = {"target_session_attrs": "read-write"} if several else {}
            return CONNECTION_DEFAULTS | choice | settings
    raise TenureError(
        pb.ERROR_REASON_BAD_CONFIG,
        "TENURE_DATABASE_URL is not a URL like postgresql://user:password@host/database; "
        "in a password, write %40 for @ and %2F for /",
    )


def unavailable(error: Exception) -> TenureError:
    cause = one_line(str(error).partition("\n")[0], 300)
    return TenureError(pb.ERROR_REASON_DATABASE_UNAVAILABLE, f"cannot reach the database: {cause}")


class _Connection(psycopg.AsyncConnection):
    """Notices a commit whose wait for the standby was cancelled.

    Postgres reports such a commit as a success, with only a warning, though a failover may lose it.
    """

    unreplicated = False

    def hear(self, notice: psycopg.errors.Diagnostic) -> None:
        self.unreplicated |= notice.source_function == "SyncRepWaitForLSN"


class Database:
    def __init__(self, pool: AsyncConnectionPool[_Connection]) -> None:
        self._pool = pool
        # The pool takes turns among its connections. The one used last answers sooner, as its
        # server is still in the processor's caches, so it is held while nobody else wants one.
        self._warm: _Connection | None = None
        self._users = 0
        self.failures = 0

    async def fetch(self, query: LiteralString, parameters: Parameters = ()) -> list[Row]:
        """Run one statement as its own transaction.

        If the connection dies, or the server is no longer the primary, it runs again, though it may
        have committed: every statement in this package is safe to repeat.
        """
        loop = asyncio.get_running_loop()
        deadline = loop.time() + PATIENCE_S
        while True:
            try:
                return await self._fetch_once(query, parameters)
            except (psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction) as error:
                if isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                    await self._reconnect()
                elif error.sqlstate and not error.sqlstate.startswith(TRANSIENT_STATES):
                    raise
                self.failures += 1
                if loop.time() > deadline:
                    raise unavailable(error) from error
                await asyncio.sleep(RETRY_PAUSE_S)

    async def check_primary(self) -> None:
        """Raise unless a server that takes writes answers. A read-only one refuses this lock."""
        await self.fetch("select from token where false for key share")

    async def await_standby(self) -> None:
        """Wait until all that has been read so far would outlive a failover.

        A commit can be read before the standby has it, if its wait was cancelled or Postgres
        restarted. So call this before telling anyone that a change has been made already.
        """
        await self.fetch(AWAIT_STANDBY)

    async def aclose(self) -> None:
        warm, self._warm = self._warm, None
        if warm:
            await self._pool.putconn(warm)

    async def _reconnect(self) -> None:
        """Drop every connection, since reads from a former primary would be out of date."""
        await self._pool.drain()
        await self.aclose()

    async def _fetch_once(self, query: LiteralString, parameters: Parameters) -> list[Row]:
        connection, self._warm = self._warm, None
        self._users += 1
        try:
            connection = connection or await self._pool.getconn()
            cursor = await connection.execute(query, parameters or None, binary=True)
            rows = await cursor.fetchall() if cursor.rownumber is not None else []
            while connection.unreplicated:
                connection.unreplicated = False
                await connection.execute(AWAIT_STANDBY)
            if self._users == 1:
                connection, self._warm = None, connection
            return rows
        finally:
            self._users -= 1
            if connection:
                await self._pool.putconn(connection)


@asynccontextmanager
async def open_database(url: str, pool_size: int = 1) -> AsyncIterator[Database]:
    async with (
        AsyncConnectionPool(
            connection_class=_Connection,
            kwargs=connection_settings(url) | {"autocommit": True},
            min_size=min(pool_size, 3),
            max_size=pool_size,
            # The pool backs off for ever longer. Giving up early lets the next statement ask again.
            timeout=0.5,
            reconnect_timeout=0.5,
            configure=_configure,
            open=False,
        ) as pool,
        aclosing(Database(pool)) as database,
    ):
        yield database


async def _configure(connection: _Connection) -> None:
    cursor = await connection.execute(
        "select pg_backend_pid(), current_setting('transaction_read_only')::boolean"
    )
    [(server_pid, read_only)] = await cursor.fetchall()
    if read_only:
        await connection.close()
        raise psycopg.OperationalError("the server is read-only")
    connection.add_notice_handler(connection.hear)
    # A pooler, which makes up the server's process id, may lose prepared statements.
    if server_pid != connection.info.backend_pid:
        connection.prepare_threshold = None

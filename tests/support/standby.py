"""A primary with a synchronous standby, which a test can hold up or promote."""

import subprocess
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import psycopg

from tenure.cli.stack.postgres import _program
from tests.support.cluster import Postgres


def sql(server, query):
    with psycopg.connect(server.url("postgres"), autocommit=True) as connection:
        cursor = connection.execute(query)
        return cursor.fetchall() if cursor.description else None


def configure(server, setting, value):
    sql(server, f"alter system set {setting} = '{value}'")
    sql(server, "select pg_reload_conf()")


class Pair:
    def __init__(self, folder: Path):
        self._folder, self._stack = folder, ExitStack()

    def __enter__(self):
        self.primary = self._stack.enter_context(Postgres(self._folder / "primary"))
        (self._folder / "standby").mkdir()
        backup = [_program("pg_basebackup"), "--dbname", self.primary.url("postgres"), "--no-sync"]
        backup += ["--checkpoint=fast", "--write-recovery-conf", "--pgdata"]
        subprocess.run([*backup, self._folder / "standby/data"], check=True)
        self.standby = self._stack.enter_context(Postgres(self._folder / "standby"))
        configure(self.primary, "synchronous_standby_names", "*")
        return self

    def __exit__(self, *error):
        self._stack.__exit__(*error)

    @property
    def url(self):
        """It names the standby first, so that a connection must pass over it."""
        hosts = ",".join(str(Path(each.socket).parent) for each in (self.standby, self.primary))
        return f"postgresql://tenure@/template1?host={quote(hosts)}"

    def is_synchronous(self):
        return sql(self.primary, "select sync_state from pg_stat_replication") == [("sync",)]

    def waiting_for_standby(self):
        """The process ids of the commits that do."""
        query = "select pid from pg_stat_activity where wait_event = 'SyncRep'"
        return [pid for (pid,) in sql(self.primary, query)]

    def promote(self):
        assert sql(self.standby, "select pg_promote()") == [(True,)]

"""Brings a database to this release's schema."""

import time
from pathlib import Path

import psycopg

import tenure
from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.store.database import connection_settings, unavailable
from tenure.store.schema import REVISION, routines

# A wheel has the folder inside the package; a checkout has it at its root.
_PACKAGE = Path(tenure.__file__).parent
MIGRATIONS = next(
    path for path in (_PACKAGE / "migrations", _PACKAGE.parents[1] / "migrations") if path.is_dir()
)

# A migration that waits for a table holds up all who come after it. So it soon gives way, before
# Postgres would look for a deadlock, and tries again.
LOCK_WAIT = "500ms"
LOCK_ATTEMPTS = 60
PAUSE_S = 0.5


def migrate(url: str) -> str:
    """Return the revision that the database is now at. Safe to run twice at once.

    A database that a newer release has migrated is left alone. Routines are installed with each
    upgrade, so a change to one needs a revision, if only an empty one.
    """
    settings = connection_settings(url)
    try:
        with psycopg.connect(**settings, prepare_threshold=None) as connection:
            for _ in range(LOCK_ATTEMPTS):
                if (revision := _revision(connection)) >= REVISION:
                    return revision
                try:
                    _upgrade(connection)
                    return REVISION
                except (psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected):
                    time.sleep(PAUSE_S)
    except (psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction) as error:
        raise unavailable(error) from error
    except psycopg.ProgrammingError as error:
        message = f"cannot migrate the database: {error.diag.message_primary}"
        raise TenureError(pb.ERROR_REASON_BAD_CONFIG, message) from error
    message = "cannot migrate the database: a long transaction, such as a backup, holds its tables"
    raise TenureError(pb.ERROR_REASON_DATABASE_UNAVAILABLE, message)


def _revision(connection: psycopg.Connection) -> str:
    if connection.execute("select to_regclass('tenure_version')").fetchone() == (None,):
        return ""
    return str(connection.execute("select max(version_num) from tenure_version").fetchall()[0][0])


def _upgrade(connection: psycopg.Connection) -> None:
    # These take a second to import, and most starts have nothing to migrate.
    import sqlalchemy
    from alembic import command
    from alembic.config import Config

    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://", creator=lambda: connection, poolclass=sqlalchemy.StaticPool
    )
    try:
        with engine.begin() as transaction:
            connection.execute("select pg_advisory_xact_lock(hashtext('tenure_migrate'))")
            connection.execute(f"set local lock_timeout = '{LOCK_WAIT}'")
            config = Config(attributes={"connection": transaction})
            config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
            command.upgrade(config, "head")
            for source in routines().values():
                connection.execute(source.encode())
    except sqlalchemy.exc.DBAPIError as error:
        raise error.orig or error from None

"""Revisions of the schema, and the routines that come with each."""

import re
import runpy
from pathlib import Path

from tenure import store
from tenure.store.migrate import MIGRATIONS
from tenure.store.schema import REVISION

LOCKING = runpy.run_path(Path(__file__).parents[1] / "scripts" / "lock-routines.py")


def test_the_code_asks_for_the_newest_migration():
    assert max(path.name[:4] for path in MIGRATIONS.glob("versions/*.py")) == REVISION


def test_the_routines_are_those_that_were_recorded_for_their_revision():
    assert LOCKING["main"](LOCKING["LOCK"], check=True) is None


def test_queries_name_their_columns():
    """Or a column that the next release adds would break this one, as it ran beside it."""
    unnamed = re.compile(
        r"(select|returning) +\*|[\w)]\.\*|insert into \w+( as \w+)?\s+(select|values)"
    )
    for path in Path(store.__file__).parent.glob("*.py"):
        assert not unnamed.search(path.read_text()), path


def test_changed_routines_can_be_recorded_only_until_their_revision_is_released(tmp_path):
    lock, main = tmp_path / "routines.lock", LOCKING["main"]
    lock.write_text(released := f"{REVISION} another-digest 9.9.9\n")
    assert "add a migration" in main(lock, check=True)
    assert "add a migration" in main(lock, check=False)
    assert lock.read_text() == released

    lock.write_text(f"{REVISION} another-digest unreleased\n")
    assert "have changed" in main(lock, check=True)
    assert main(lock, check=False) is None
    assert main(lock, check=True) is None

"""Records the digest of the SQL routines in migrations/routines.lock, or with --check compares it.

A database gets routines only together with a revision. If they changed under a revision that has
been released, the databases of that release would never get the change.
"""

import hashlib
import sys
from pathlib import Path

from tenure.store.schema import REVISION, routines

LOCK = Path(__file__).parents[1] / "migrations" / "routines.lock"
UNRELEASED = "unreleased"


def main(lock: Path, *, check: bool) -> str | None:
    """Return what is wrong, if anything."""
    digest = hashlib.sha256("".join(routines().values()).encode()).hexdigest()
    lines = lock.read_text().splitlines()
    others = [line for line in lines if not line.startswith(f"{REVISION} ")]
    own = next((line for line in lines if line not in others), f"{REVISION} - {UNRELEASED}")
    _, recorded, release = own.split()
    if recorded == digest:
        return None
    if release != UNRELEASED:
        return (
            f"the routines have changed since release {release} shipped revision {REVISION}: add a "
            "migration, name it in store/schema.py, and run scripts/lock-routines.py"
        )
    if check:
        return f"the routines of revision {REVISION} have changed: run scripts/lock-routines.py"
    lock.write_text("\n".join([*others, f"{REVISION} {digest} {UNRELEASED}", ""]))
    return None


if __name__ == "__main__":
    sys.exit(main(LOCK, check="--check" in sys.argv))

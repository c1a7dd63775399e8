"""The revision of the schema that this release needs, and its SQL routines.

A routine's name ends with the revision that installed it. So a migration never changes the
routines under the processes of the release before, and two releases can run side by side.
"""

from importlib.resources import files
from typing import Final

REVISION: Final = "0002"


def routines() -> dict[str, str]:
    """The SQL in `routines/`, by file name, as it is installed."""
    paths = sorted((files("tenure.store") / "routines").iterdir(), key=lambda path: path.name)
    return {
        path.name: path.read_text("utf-8").replace("_REVISION(", f"_{REVISION}(")
        for path in paths
        if path.name.endswith(".sql")
    }

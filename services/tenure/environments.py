"""The environment of each session's `tenure run`, which the local stack gives to its commands.

It may hold secrets, so it never enters the log, which is exported and synced. The command leaves
it in a private file in the home folder, where the stack's runners find it, also after a restart.
"""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

from tenure import v1 as pb
from tenure.core.summary import birth_of
from tenure.home import home, write_private

SECRET_PREFIXES = ("TENURE_", "OTEL_", "PGPASS", "PGSSL")


def without_secrets(
    variables: Mapping[str, str], key_variables: Collection[str], keys_in: Mapping[str, str]
) -> dict[str, str]:
    """Without Tenure's own secrets. Copies of the values that they have in `keys_in` go too."""
    names = {*key_variables, "TENURE_DATABASE_URL", "TENURE_TOKEN"}
    secrets = {keys_in.get(name) for name in names} - {""}
    return {
        name: value
        for name, value in variables.items()
        if name not in names and not name.startswith(SECRET_PREFIXES) and value not in secrets
    }


def save(session: pb.Session, variables: Mapping[str, str]) -> None:
    saved = {"birth": birth_of(session), "variables": variables}
    write_private(_file(session.id), json.dumps(saved))


def load(session: pb.Session) -> dict[str, str] | None:
    try:
        saved = json.loads(_file(session.id).read_text())
    except (FileNotFoundError, ValueError):  # A power cut can leave it empty.
        return None
    return dict(saved["variables"]) if saved["birth"] == birth_of(session) else None


def forget(session_id: str) -> None:
    _file(session_id).unlink(missing_ok=True)


def saved_ids() -> list[str]:
    return [path.name.removesuffix(".json") for path in _folder().glob("*.json")]


def _folder() -> Path:
    return home() / "environments"


def _file(session_id: str) -> Path:
    return _folder() / f"{session_id}.json"

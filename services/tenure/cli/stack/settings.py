"""What services read only when they start, and how this shell's differs from the stack's."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tenure.hosting.config import Config
from tenure.hosting.vendors import VENDORS

# For the variable of a provider's address, that of the key which is sent there.
_KEY_OF_URL = {vendor.url_variable: vendor.key_variable for vendor in VENDORS.values()}
RELEASE = "the installed release of Tenure"
PACKAGE = Path(__file__).parents[2]


@dataclass(frozen=True)
class Changes:
    credentials: list[str]  # Keys, and providers' addresses.
    others: list[str]
    # Variables that the stack has and this shell lacks. Other sessions may need them.
    kept: list[str]
    release: bool = False


def start_settings(config: Config) -> dict[str, str]:
    """Hashes of the variables, of the parts of the config, and of the installed code."""
    keys = config.key_variables
    values = {
        name: value
        for name, value in os.environ.items()
        if name in keys
        or name in _KEY_OF_URL
        or name.startswith("OTEL_")
        or name == "TENURE_DATABASE_URL"
        if value
    }
    for key in ("workspace", "runner", "ownership", "database", "tls", "mesh", "sync"):
        values[f"`{key}` in config.toml"] = repr(getattr(config, key))
    return {name: _hash(value) for name, value in values.items()} | {RELEASE: _release()}


def changes_since(started: Mapping[str, str], config: Config) -> Changes:
    """A variable that this shell lacks is no change, but a key and its address go together.

    So neither a new key goes to the stack's old address, nor the old key to a new address.
    """
    now, keys = start_settings(config), config.key_variables
    changed = {name for name in now if now[name] != started.get(name)} - {RELEASE}
    lacking = started.keys() - now.keys()
    changed |= {name for name in lacking if _KEY_OF_URL.get(name) in now}
    replaced = changed | {_KEY_OF_URL.get(name) for name in changed}
    credentials = {name for name in changed if name in keys or name in _KEY_OF_URL}
    return Changes(
        sorted(credentials),
        sorted(changed - credentials),
        sorted(lacking - replaced),
        release=now[RELEASE] != started.get(RELEASE),
    )


def is_other_release(started: Mapping[str, str]) -> bool:
    return started.get(RELEASE) != _release()


def _release() -> str:
    """Two builds may share a version number, so this goes by the files, without reading them."""
    return _hash("\n".join(sorted(_file_stamps(str(PACKAGE)))))


def _file_stamps(folder: str) -> Iterator[str]:
    for entry in os.scandir(folder):
        if entry.name.startswith((".", "__pycache__")):
            continue
        if entry.is_dir():
            yield from _file_stamps(entry.path)
        elif entry.name.endswith((".py", ".sql")):
            stat = entry.stat()
            yield f"{entry.name} {stat.st_size} {stat.st_mtime_ns}"


def _hash(value: str) -> str:
    return hashlib.sha256(os.fsencode(value)).hexdigest()

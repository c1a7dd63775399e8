"""What services read only when they start, and how this shell's differs from the stack's."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass

from tenure.hosting.config import Config
from tenure.hosting.vendors import VENDORS

# For the variable of a provider's address, that of the key which is sent there.
_KEY_OF_URL = {vendor.url_variable: vendor.key_variable for vendor in VENDORS.values()}


@dataclass(frozen=True)
class Changes:
    credentials: list[str]  # Keys, and providers' addresses.
    others: list[str]
    # Variables that the stack has and this shell lacks. Other sessions may need them.
    kept: list[str]


def start_settings(config: Config) -> dict[str, str]:
    """Hashes of the variables, and of the parts of the config."""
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
    return {name: hashlib.sha256(os.fsencode(value)).hexdigest() for name, value in values.items()}


def changes_since(started: Mapping[str, str], config: Config) -> Changes:
    """A variable that this shell lacks is no change, but a key and its address go together.

    So neither a new key goes to the stack's old address, nor the old key to a new address.
    """
    now, keys = start_settings(config), config.key_variables
    changed = {name for name in now if now[name] != started.get(name)}
    lacking = started.keys() - now.keys()
    changed |= {name for name in lacking if _KEY_OF_URL.get(name) in now}
    replaced = changed | {_KEY_OF_URL.get(name) for name in changed}
    credentials = {name for name in changed if name in keys or name in _KEY_OF_URL}
    return Changes(sorted(credentials), sorted(changed - credentials), sorted(lacking - replaced))

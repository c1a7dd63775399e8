"""The name of the workspace that this machine's runners belong to."""

import fcntl

from tenure.core.ids import new_id
from tenure.home import home
from tenure.hosting.config import Config


def workspace_name(config: Config) -> str:
    """The configured name, or one made on first use and kept in the home folder."""
    if config.workspace:
        return config.workspace
    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    with (home() / "workspace").open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Runners that start together must agree.
        file.seek(0)
        if not (name := file.read().strip()):
            file.write(name := new_id("workspace"))
        return name

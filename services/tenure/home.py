"""The folder in which Tenure keeps its state."""

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    return Path(os.environ.get("TENURE_HOME") or platformdirs.user_data_dir("tenure")).resolve()


def endpoint_file() -> Path:
    """The local stack's address and token, while it is up."""
    return home() / "endpoint.json"


def write_private(path: Path, text: str) -> None:
    """Write a file that only the user can read, and that no reader sees half written."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.touch(mode=0o600)
        draft.write_text(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

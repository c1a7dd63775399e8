"""Which directories a runner works in."""

import os
from collections.abc import Sequence
from pathlib import Path

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.core.permissions import is_within


def resolve_directory(directory: str, roots: Sequence[str]) -> str:
    """The directory with its links resolved, if it exists and lies under one of the roots."""
    resolved = os.path.realpath(directory)
    if not any(is_within(resolved, root) for root in roots):
        problem = f"is outside this runner's roots ({', '.join(roots)}); see runner.roots"
    elif not Path(resolved).is_dir():
        problem = "is not a directory"
    else:
        return resolved
    raise TenureError(pb.ERROR_REASON_DIRECTORY_NOT_ALLOWED, f"{directory} {problem}")

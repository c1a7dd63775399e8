"""Which directories a runner works in."""

import os
from collections.abc import Sequence

from tenure import v1 as pb
from tenure.core.errors import TenureError, bad_request
from tenure.core.ids import ABSOLUTE_PATH
from tenure.core.permissions import is_within


def resolve_directory(directory: str, roots: Sequence[str]) -> str:
    """The directory with its links resolved, if it exists and lies under one of the roots."""
    resolved = os.path.realpath(directory)
    if not any(is_within(resolved, root) for root in roots):
        problem = f"is outside this runner's roots ({', '.join(roots)}); see runner.roots"
    elif not os.path.isdir(resolved):
        problem = "is not a directory"
    else:
        return resolved
    raise TenureError(pb.ERROR_REASON_DIRECTORY_NOT_ALLOWED, f"{directory} {problem}")


def directory_of(session: pb.Session, roots: Sequence[str]) -> str:
    try:
        return resolve_directory(session.directory, roots)
    except TenureError as error:
        advice = f'if it has moved: tenure run --session {session.id} --dir NEW "PROMPT"'
        raise TenureError(error.reason, f"{error}; {advice}") from None


def check_directory(directory: str) -> str:
    if not ABSOLUTE_PATH.fullmatch(directory):
        raise bad_request(f"directory must be an absolute path, not {directory[:200]!r}")
    return directory

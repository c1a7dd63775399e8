"""The diff that goes with an approval of `write` or `edit`.

The runner makes it, because only the runner is sure to see the file. It is made again just before
the call runs, and the call runs only if the two are the same.
"""

import os
import stat

from tenure.core import limits
from tenure.core.diffs import replacement, unified_diff
from tenure.core.encoding import NotText, decode
from tenure.core.permissions import Permissions, is_secret, is_within
from tenure.core.text import one_line, well_formed
from tenure.runner.tools.base import ToolError, open_regular
from tenure.runner.tools.files import Edit, Write

COMPARED_BYTES = 8 * limits.MIB
DIFF_BYTES = 2 * limits.MIB

CHANGED_SINCE = (
    "Nothing was written: the file has changed since the user was shown this change. Read it again."
)


class _NotShown(Exception):
    """Why the file's own text stays out of the diff."""


def preview(tool: Write | Edit, path: str, permissions: Permissions) -> bytes:
    """Blocks. `path` has its links resolved."""
    try:
        return _diff(tool, path, permissions)
    except (_NotShown, NotText) as why:
        what = f"not shown, as the file {why}"
    except (ToolError, OSError) as error:
        what = one_line(well_formed(str(error)), limits.TOOL_ERROR_CHARACTERS)
    if isinstance(tool, Write):
        return replacement(path, f"replaces all that it holds; {what}", "", tool.content).encode()
    where = "every occurrence" if tool.all else "one occurrence"
    return replacement(path, f"replaces {where}; {what}", tool.old, tool.new).encode()


def _is_private(tool: Write | Edit, path: str, permissions: Permissions) -> bool:
    named = os.path.normpath(tool.full_path(permissions.directory))
    if any(is_secret(each) or permissions.hides(each) for each in (path, named)):
        return True
    # Keys and tokens, as in ~/.ssh or ~/.netrc, are in files that other users cannot read.
    return not is_within(path, permissions.directory) and not os.lstat(path).st_mode & stat.S_IROTH


def _diff(tool: Write | Edit, path: str, permissions: Permissions) -> bytes:
    before = None
    if os.path.lexists(path):
        # A diff is stored before anyone has agreed, so it must not copy a secret into the log.
        if _is_private(tool, path, permissions):
            raise _NotShown(f"is private ({os.lstat(path).st_size} bytes)")
        with open_regular(path) as file:
            data = file.read(COMPARED_BYTES + 1)
        if len(data) > COMPARED_BYTES:
            raise _NotShown("is over 8 MiB")
        before = decode(data)
    after = decode(tool.outcome(path)[0])
    diff = unified_diff(path, before.text if before else None, after.text)
    if before and before.encoding != after.encoding:
        diff += f"\\ The encoding changes from {before.encoding} to {after.encoding}\n"
    if len(encoded := diff.encode()) > DIFF_BYTES:
        raise _NotShown("would have a diff of over 2 MiB")
    return encoded

"""Asks git what it ignores, since no other program reads its rules in quite the same way."""

import os
import subprocess
import tempfile
from pathlib import Path

from tenure.runner.tools.pools import SLICE_S, Steps

LIST_IGNORED = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
# A repository's config can name programs for git to run, and a search has no consent for that.
RUN_NOTHING = ("-c", "core.fsmonitor=false")
# What git needs to find the user's own list of ignored files.
PASSED_ON = ("PATH", "HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL")


def ignored_under(folder: str, top: str) -> Steps[set[str]]:
    """The paths that git ignores. A folder stands for all in it; nested repositories are left out.

    Outside a repository, the `.gitignore` files from `top` down apply. If the folder is itself
    ignored, then whoever named it wants to see inside, and only its own rules apply.
    """
    ancestors = (Path(folder), *Path(folder).parents)
    root = next((each for each in ancestors if os.path.lexists(each / ".git")), None)
    try:
        names = (yield from _ask_git(folder)) if root else None
        for work_tree in dict.fromkeys([str(root or top), top, folder]):
            if names is None:
                names = yield from _ask_without_repository(folder, work_tree)
    except FileNotFoundError:  # Git is not installed.
        return set()
    return {os.path.join(folder, name.rstrip("/")) for name in names or ()}


def _ask_without_repository(folder: str, work_tree: str) -> Steps[list[str] | None]:
    """Also for a repository that git refuses to open, such as one that another user owns."""
    with tempfile.TemporaryDirectory(prefix="tenure-") as empty:
        for name in ("objects", "refs"):
            Path(empty, name).mkdir()
        Path(empty, "HEAD").write_text("ref: refs/heads/none\n")
        Path(empty, "info").symlink_to(Path(work_tree, ".git", "info"))
        return (yield from _ask_git(folder, f"--git-dir={empty}", f"--work-tree={work_tree}"))


def _ask_git(folder: str, *options: str) -> Steps[list[str] | None]:
    """None if git has no answer, or ignores the whole folder."""
    environment = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    with subprocess.Popen(
        ["git", "-C", folder, *RUN_NOTHING, *options, *LIST_IGNORED],
        env=environment | {"GIT_ALLOW_PROTOCOL": ""},  # Nor does a partial clone fetch anything.
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as git:
        try:
            while True:
                try:
                    output, _ = git.communicate(timeout=SLICE_S)
                    break
                except subprocess.TimeoutExpired:
                    yield
        finally:
            git.kill()
    names = os.fsdecode(output).split("\0")[:-1]
    return None if git.returncode or "./" in names else names

"""Finds the files that a command changed, and what they held before.

A repository of Tenure's own mirrors the directory. It is only a cache: what a revert needs goes to
Postgres with the call's result. The user's repository and git config are neither read nor written.
"""

import asyncio
import fcntl
import hashlib
import itertools
import json
import os
import shutil
import stat
import subprocess
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from tenure.core import limits
from tenure.core.permissions import is_secret, is_within
from tenure.runner.tools.base import Effects, Image, Scope
from tenure.runner.tools.pools import SNAPSHOTS

MAX_NEW_FILES = 50_000
MAX_NEW_BYTES = 512 * limits.MIB
GIT_S = 60
# A directory that was too large is not scanned again for this long.
GIVE_UP_S = 600
DAY_S = 86_400
UNUSED_S = 7 * DAY_S
CLOCK_SLACK_S = 0.02  # Files are dated by a coarser clock.
REGULAR_MODES = (b"100644", b"100755")
LINK_MODE = b"120000"
# An index entry for an empty file in some folder.
PLACEHOLDER = b"100644 e69de29bb2d1d6434b8b29ae775ad8c2e48c5391\t%b.tenure-placeholder\0"
LEFT_OUT = "secret, unreadable or over 8 MiB"
NAMED_FILES = 5
REPOSITORY = {
    "HEAD": "ref: refs/heads/none\n",
    "config": "[core]\nrepositoryformatversion = 0\ncompression = 1\n",
    # Whatever the directory's own attributes say, bytes are kept as they are.
    "info/attributes": "* -text -filter -ident -working-tree-encoding\n",
    "info/exclude": ".tenure-????????????????\n",
    "modes": "{}",
    "objects/.keep": "",
    "refs/.keep": "",
}


class NoSnapshot(Exception):
    """Says why."""


@dataclass(frozen=True)
class Snapshot:
    tree: str
    modes: bytes  # As JSON by name, where git's 644 or 755 is not the truth.
    left_out: dict[bytes, object]  # By name: a value that changes when the file does.
    taken_at: float


class Difference(NamedTuple):
    name: bytes
    old_mode: bytes
    new_mode: bytes
    old: bytes
    new: bytes
    kind: bytes


class Snapshots:
    """For one execution. Of commands that overlap, each reports what is new when it ends."""

    def __init__(self, directory: str, home: str) -> None:
        self._directory, self._home = directory, home
        self._turns = asyncio.Lock()
        self._running = 0
        self._last: Snapshot | str = ""  # Or why there is none.

    async def around(self, run: Callable[[Scope], Awaitable[str]], scope: Scope) -> str:
        mirror = Mirror(self._directory, self._home)
        in_thread = partial(SNAPSHOTS.run, scope.library.session.id)
        async with self._turns:
            if not self._running:
                taking = asyncio.create_task(in_thread(mirror.try_snapshot))
                await scope.stop.or_done(taking)
                scope.stop.check()
                self._last = taking.result()
            self._running += 1
        try:
            return await run(scope)
        finally:
            async with self._turns:
                self._running -= 1
                self._last = await in_thread(mirror.record_since, self._last, scope.effects)


class Mirror:
    def __init__(self, directory: str, home: str) -> None:
        self._directory, self._home = directory, home
        name = hashlib.sha256(directory.encode()).hexdigest()[:32]
        self._folder = Path(home, "snapshots", name)
        self._lock = -1

    def try_snapshot(self) -> Snapshot | str:
        try:
            with self._locked():
                return self._snapshot()
        except NoSnapshot as why:
            return str(why)

    def record_since(self, before: Snapshot | str, effects: Effects) -> Snapshot | str:
        try:
            if isinstance(before, str):
                raise NoSnapshot(before)
            with self._locked():
                now = self._snapshot()
                if now.tree != before.tree:
                    self._record(before, now, effects)
                if unseen := before.left_out.items() ^ now.left_out.items():
                    _say_missed(effects, {name for name, _ in unseen}, LEFT_OUT)
                return now
        except NoSnapshot as why:
            effects.ended.changes_unknown = str(why)
            return str(why)

    def _snapshot(self) -> Snapshot:
        taken_at, tree, refused = time.time(), self._folder / "tree", self._folder / "too-large"
        too_large = NoSnapshot("the directory has too much that git does not ignore")
        if refused.exists() and taken_at - refused.stat().st_mtime < GIVE_UP_S:
            raise too_large
        names = {*self._new_files(), *self._names("diff-files", "--name-only")}
        home = os.fsencode(os.path.relpath(self._home, self._directory)) + b"/"
        names = {name for name in names if not name.startswith(home)}
        found = {name: self._look_at(name) for name in itertools.islice(names, MAX_NEW_FILES)}
        kept = {name: seen for name, seen in found.items() if seen}
        if len(names) > MAX_NEW_FILES or sum(size for size, _ in kept.values()) > MAX_NEW_BYTES:
            refused.touch()
            raise too_large
        if kept or not tree.exists():
            tree.unlink(missing_ok=True)
            self._update(kept)
            tree.write_bytes(self._git("write-tree"))
        tree_id, modes = tree.read_text().strip(), (self._folder / "modes").read_bytes()
        self._forget_all_but_recent(tree_id)
        left_out = {name: self._version(name) for name in names.difference(kept)}
        return Snapshot(tree_id, modes, left_out, taken_at)

    def _new_files(self) -> list[bytes]:
        """Git lists a nested repository as one name with a final slash, unless the index has a file
        in it. So each gets a placeholder, which `_update` then removes, as it is not on disk."""
        entered: set[bytes] = set()
        while True:
            names = self._names("ls-files", "--others", "--exclude-standard")
            if not (nested := {name for name in names if name.endswith(b"/")} - entered):
                return names
            entered |= nested
            entries = b"".join(PLACEHOLDER % folder for folder in nested)
            self._update_index("--index-info", given=entries)

    def _names(self, *command: str) -> list[bytes]:
        return self._git(*command, "-z").split(b"\0")[:-1]

    def _version(self, name: bytes) -> object:
        path = os.path.join(self._directory, os.fsdecode(name))
        with suppress(OSError):
            status = os.lstat(path)
            return status.st_ino, status.st_size, status.st_mtime_ns
        return None

    def _forget_all_but_recent(self, tree_id: str) -> None:
        """Git keeps what a recent tree leads to, and no command runs for more than a day."""
        with suppress(FileNotFoundError):  # The empty tree needs no file.
            os.utime(self._folder / "objects" / tree_id[:2] / tree_id[2:])
        pruned = self._folder / "HEAD"  # Nothing else ever dates it.
        if time.time() - pruned.stat().st_mtime > DAY_S:
            pruned.touch()
            self._git("prune", "--expire=2.days.ago")

    def _update(self, files: dict[bytes, tuple[int, int]]) -> None:
        modes = json.loads((self._folder / "modes").read_bytes())
        modes |= {os.fsdecode(name): mode for name, (_, mode) in files.items()}
        unusual = {name: mode for name, mode in modes.items() if mode not in (0, 0o644, 0o755)}
        (self._folder / "modes").write_text(json.dumps(unusual))
        names = b"".join(name + b"\0" for name in sorted(files))
        self._update_index("--add", "--remove", "--replace", "--stdin", given=names)

    def _update_index(self, *options: str, given: bytes) -> None:
        (self._folder / "index.lock").unlink(missing_ok=True)  # Of a process that was killed.
        self._git("update-index", "-z", *options, given=given)

    def _look_at(self, name: bytes) -> tuple[int, int] | None:
        """Size and mode, unless it is left out. A name with a final slash is a repository's."""
        path = os.path.join(self._directory, os.fsdecode(name))
        if name.endswith(b"/") or is_secret(path) or is_within(path, self._home):
            return None
        try:
            status = os.lstat(path)
        except OSError:
            return 0, 0  # It was removed.
        if not stat.S_ISREG(status.st_mode):
            return (0, 0) if stat.S_ISLNK(status.st_mode) or stat.S_ISDIR(status.st_mode) else None
        fits = status.st_size <= limits.SNAPSHOT_FILE_BYTES and os.access(path, os.R_OK)
        return (status.st_size, status.st_mode & 0o777) if fits else None

    def _record(self, before: Snapshot, now: Snapshot, effects: Effects) -> None:
        fields = self._git("diff-tree", "-r", "-z", before.tree, now.tree).split(b"\0")
        listed = zip(fields[1::2], fields[::2], strict=False)
        changes = [Difference(name, *line[1:].split()) for name, line in listed]
        if odd := {
            c.name for c in changes if c.old == c.new or LINK_MODE in (c.old_mode, c.new_mode)
        }:
            _say_missed(effects, odd, "a link, or a file's mode")
        changes = [c for c in changes if c.name not in before.left_out and c.old != c.new]
        old_blobs = {change.old for change in changes if change.old_mode in REGULAR_MODES}
        unignored = any(c.name.endswith(b".gitignore") and c.kind != b"A" for c in changes)
        modes = json.loads(before.modes)
        with self._process("cat-file", "--batch") as blobs:
            for name, old_mode, new_mode, old, new, kind in changes:
                path, was = os.path.join(self._directory, os.fsdecode(name)), None
                if old_mode in REGULAR_MODES:
                    mode = modes.get(os.fsdecode(name), int(old_mode, 8) & 0o777)
                    was = Image(_blob(blobs, old), mode)
                elif kind != b"A" or new_mode not in REGULAR_MODES:
                    continue
                # A revert removes a new file. One that was only out of sight, being ignored or
                # elsewhere, may be the only copy.
                elif unignored or not (new in old_blobs or _written(path, before.taken_at)):
                    effects.ended.changes_unknown = "files appeared that may not be new"
                    continue
                effects.changed(path, was, _blob(blobs, new) if new_mode in REGULAR_MODES else None)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Sessions and runners share a directory's mirror."""
        try:
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._folder.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                self._lock = lock.fileno()
                try:
                    if not (self._folder / "refs").exists():
                        self._create()
                    yield
                except (subprocess.SubprocessError, ValueError):
                    shutil.rmtree(self._folder)  # It may be damaged.
                    raise NoSnapshot("git could not take a snapshot") from None
        except OSError as error:
            raise NoSnapshot(
                f"no snapshot could be taken: {error.strerror}: {error.filename}"
            ) from None

    def _create(self) -> None:
        for lock in self._folder.parent.glob("*.lock"):  # Each use truncates one, and so dates it.
            with suppress(OSError):
                if time.time() - lock.stat().st_mtime > UNUSED_S:
                    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
                    lock.unlink()
        for name, text in REPOSITORY.items():
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / name).write_text(text)

    def _git(self, *arguments: str, given: bytes = b"") -> bytes:
        with self._process(*arguments) as git:
            try:
                output, _ = git.communicate(given, timeout=GIT_S)
            finally:
                git.kill()
        if git.returncode:
            raise subprocess.CalledProcessError(git.returncode, arguments)
        return output

    def _process(self, *arguments: str) -> subprocess.Popen[bytes]:
        environment = {
            "PATH": os.environ.get("PATH", os.defpath),
            "GIT_DIR": str(self._folder),
            "GIT_WORK_TREE": self._directory,
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        return subprocess.Popen(
            ["git", *arguments],
            cwd=self._directory,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[self._lock],  # If the runner dies, the lock lasts until git has ended.
        )


def _say_missed(effects: Effects, names: set[bytes], why: str) -> None:
    listed = b", ".join(sorted(names)[:NAMED_FILES]).decode(errors="replace")
    missed = f"changes to {listed}{' and more' * (len(names) > NAMED_FILES)} ({why})"
    effects.ended.changes_unknown = "; ".join(filter(None, [effects.ended.changes_unknown, missed]))


def _blob(git: subprocess.Popen[bytes], object_id: bytes) -> bytes:
    question, answer = _pipe(git.stdin), _pipe(git.stdout)
    question.write(object_id + b"\n")
    question.flush()
    _, _, size = answer.readline().split()
    return answer.read(int(size) + 1)[:-1]


def _pipe(pipe: IO[bytes] | None) -> IO[bytes]:
    assert pipe is not None
    return pipe


def _written(path: str, since: float) -> bool:
    try:
        return os.lstat(path).st_mtime >= since - CLOCK_SLACK_S
    except OSError:
        return False

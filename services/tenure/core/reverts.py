"""What a file goes back to, given the changes that a session made to it."""

from collections.abc import Sequence
from dataclasses import dataclass

from tenure import v1 as pb


@dataclass(frozen=True, slots=True)
class Change:
    session_id: str  # The session that stores what the file held before.
    file: pb.FileChange


def undo(changes: Sequence[Change], now: str, *, force: bool) -> tuple[Change | None, bool]:
    """The change whose `before` the file is to get, if any, and whether that undoes them all.

    `changes` are in order, and `now` is the file's hash, or empty if there is no file. A change is
    undone only if the file is as that change left it. So what anyone else wrote is never lost.
    """
    first = changes[0]
    if force or now == first.file.before.hash:
        return first, True
    by_outcome: dict[str, list[Change]] = {}
    for change in changes:
        by_outcome.setdefault(change.file.after_hash, []).append(change)
    reached = None
    while now != first.file.before.hash and by_outcome.get(now):
        reached = by_outcome[now].pop()
        now = reached.file.before.hash
    return reached, now == first.file.before.hash

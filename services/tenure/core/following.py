"""Whether anything keeps a copy up to date."""

from collections.abc import Iterable

from tenure import v1 as pb
from tenure.core.errors import TenureError

SILENCE_S = 30  # A peer that has said nothing for this long is taken to be away.


def is_followed(copy: pb.Session, links: Iterable[pb.Link], now_s: float) -> bool:
    return any(_follows(link, copy, now_s) for link in links)


def describe_unfollowed(copy: pb.Session) -> str:
    return (
        f"session {copy.id} belongs to the workspace {copy.workspace}, and its copy here is not "
        "being kept up to date; ask there, or see `tenure sync status` and `tenure sync start`"
    )


def unfollowed(copy: pb.Session) -> TenureError:
    return TenureError(pb.ERROR_REASON_SESSION_MOVED, describe_unfollowed(copy))


def _follows(link: pb.Link, copy: pb.Session, now_s: float) -> bool:
    if not link.HasField("heard_time"):  # It has just begun, and may well reach the copy's owner.
        return not link.HasField("error")
    return (
        copy.workspace in link.workspaces
        and now_s - link.heard_time.seconds <= SILENCE_S
        and all(problem.session_id != copy.id for problem in link.problems)
    )

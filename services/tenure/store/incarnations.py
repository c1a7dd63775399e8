"""Telling a session from a deleted one that had the same id, maybe in another project.

An id alone is good for one statement. Whatever spans several, such as a stream, a paged read or a
background job, also names the session's birth: the microsecond in which its row was made.
"""

from typing import Final

from google.protobuf.timestamp_pb2 import Timestamp

from tenure import v1 as pb
from tenure.core.summary import birth_of

# Of the row of `session` that is in scope.
BIRTH: Final = "(extract(epoch from time_created) * 1000000)::bigint"

# A condition for a statement whose parameters include those of `named`.
STILL_THERE: Final = f"""(
    %(birth)s::bigint is null
    or %(birth)s::bigint = (select {BIRTH} from session where id = %(session_id)s)
)"""


def named(session: pb.Session) -> dict[str, object]:
    """A session with no `create_time` stands for whichever has its id now."""
    return {"session_id": session.id, "birth": birth_of(session) or None}


def requested_birth(create_time: Timestamp) -> int:
    """Of a request's field, which may hold anything. 0 if it is unset."""
    return create_time.seconds * 1_000_000 + create_time.nanos // 1000


def incarnation(session_id: str, birth: int) -> pb.Session:
    """As much of a session as it takes to read its log."""
    session = pb.Session(id=session_id)
    session.create_time.FromMicroseconds(birth)
    return session

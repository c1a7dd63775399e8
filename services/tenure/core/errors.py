"""The one error that Tenure raises, in services and in the client. `reason` says what happened."""

from typing import Self

from tenure import v1 as pb


class TenureError(Exception):
    def __init__(self, reason: pb.ErrorReason.ValueType, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    @classmethod
    def of(cls, failure: pb.Failure) -> Self:
        return cls(failure.reason, failure.message)

    @property
    def failure(self) -> pb.Failure:
        return pb.Failure(reason=self.reason, message=str(self))


def bad_request(message: str) -> TenureError:
    return TenureError(pb.ERROR_REASON_BAD_REQUEST, message)


def session_not_found(session_id: str) -> TenureError:
    return TenureError(pb.ERROR_REASON_SESSION_NOT_FOUND, f"there is no session {session_id!r}")


def id_taken(session_id: str) -> TenureError:
    """It says nothing of the session that has the id, which may be another project's."""
    message = f"the session id {session_id!r} is taken"
    return TenureError(pb.ERROR_REASON_SESSION_EXISTS, message)


def session_moved(session: pb.Session) -> TenureError:
    message = (
        f"session {session.id} belongs to the workspace {session.workspace}, and is a read-only "
        "copy here; `tenure sync steal` moves it"
    )
    return TenureError(pb.ERROR_REASON_SESSION_MOVED, message)

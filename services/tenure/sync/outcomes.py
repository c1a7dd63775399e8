"""One line in the service's log for each steal, push and replay."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tenure import v1 as pb
from tenure.core.errors import TenureError

ID_CHARACTERS = 128  # The id is the caller's, and may not have been checked yet.

log = logging.getLogger(__name__)


@dataclass
class Outcome:
    text: str = "cancelled"  # If the call ends with neither a result nor an error.

    def see(self, progress: pb.MoveProgress) -> None:
        if progress.stage == pb.MOVE_STAGE_DONE:
            session = progress.session
            forced = session.split_seq > 0 and session.split_seq == session.arrival_seq - 1
            self.text = f"done, it belongs to {session.workspace}" + ", by force" * forced


@contextmanager
def logged(call: str, session_id: str) -> Iterator[Outcome]:
    """A failure is logged by its reason alone, since its message may quote content."""
    outcome, level = Outcome(), logging.INFO
    try:
        yield outcome
    except Exception as error:
        reason = error.reason if isinstance(error, TenureError) else pb.ERROR_REASON_INTERNAL
        known = reason in pb.ErrorReason.values()  # A peer may run a later release.
        name = pb.ErrorReason.Name(reason).removeprefix("ERROR_REASON_") if known else reason
        outcome.text, level = f"failed, {name}", logging.WARNING
        raise
    finally:
        about = {"session_id": session_id[:ID_CHARACTERS]}
        log.log(level, "%s: %s", call, outcome.text, extra=about)

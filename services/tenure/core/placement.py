"""Which runner gets which session."""

from collections.abc import Iterable
from dataclasses import dataclass

# A session that is woken this often without finishing a turn is quarantined.
MAX_WAKE_ATTEMPTS = 10
# After this many attempts, a session may be what kills its runners.
SUSPECT_ATTEMPTS = 5
# The runner that took the call needs no relay for its watcher, which is worth some imbalance.
HEAD_START = 8


@dataclass(frozen=True, slots=True)
class Candidate:
    """A session that owes work and has no lease."""

    session_id: str
    workspace: str
    wake_attempts: int


@dataclass(slots=True)
class RunnerLoad:
    owner_id: str
    workspace: str
    capacity: int
    held: int
    suspects: int


def company(wake_attempts: int) -> int:
    """How many suspects a runner may hold, counting this one.

    A session that kills its runner uses up its neighbours' attempts with its own. So suspects are
    kept in ever smaller groups, and no two of them start their last attempt side by side.
    """
    return 1 << 2 * (MAX_WAKE_ATTEMPTS - 1 - wake_attempts)


def place(
    candidates: Iterable[Candidate], runners: list[RunnerLoad], preferred: str = ""
) -> dict[str, str]:
    """Owner ids by session id. Earlier candidates go first; those left out must wait."""

    def fullness(runner: RunnerLoad) -> float:
        return (runner.held - HEAD_START * (runner.owner_id == preferred)) / runner.capacity

    owners = {}
    for candidate in candidates:
        suspect = candidate.wake_attempts >= SUSPECT_ATTEMPTS
        with_room = [
            runner
            for runner in runners
            if runner.workspace == candidate.workspace
            and runner.held < runner.capacity
            and not (suspect and runner.suspects >= company(candidate.wake_attempts))
        ]
        if with_room:
            runner = min(with_room, key=fullness)
            runner.held += 1
            runner.suspects += suspect
            owners[candidate.session_id] = runner.owner_id
    return owners

"""Which runner gets which session."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from tenure.core.formats import FIRST_FORMAT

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
    waited_s: float = field(default=0, compare=False)
    traceparent: str = ""
    format: int = FIRST_FORMAT
    client_format: int = FIRST_FORMAT  # That of the process which took its latest input.

    @property
    def preferred_format(self) -> int:
        """During an upgrade, a session stays on the old release while its client does.

        Once a newer runner has had it, the runner that its client calls could not change it.
        """
        return max(self.format, self.client_format)


@dataclass(slots=True)
class RunnerLoad:
    owner_id: str
    workspace: str
    capacity: int
    held: int
    suspects: list[int]  # The attempt that each of them is on.
    format: int = FIRST_FORMAT

    def takes(self, candidate: Candidate) -> bool:
        if self.format < candidate.format:
            return False
        if self.workspace != candidate.workspace or self.held >= self.capacity:
            return False
        # A session that kills its runner uses up its neighbours' attempts with its own. So
        # suspects are kept in ever smaller groups, and each has its last attempt on its own.
        attempt = candidate.wake_attempts + 1
        attempts_left = MAX_WAKE_ATTEMPTS - max([attempt, *self.suspects])
        return attempt <= SUSPECT_ATTEMPTS or len(self.suspects) < 4**attempts_left


def place(
    candidates: Iterable[Candidate], runners: list[RunnerLoad], preferred: str = ""
) -> dict[str, str]:
    """Owner ids by session id. Earlier candidates go first; those left out must wait."""

    def fullness(runner: RunnerLoad) -> float:
        return (runner.held - HEAD_START * (runner.owner_id == preferred)) / runner.capacity

    owners = {}
    for candidate in candidates:
        if willing := [runner for runner in runners if runner.takes(candidate)]:
            best = [runner for runner in willing if runner.format == candidate.preferred_format]
            runner = min(best or willing, key=fullness)
            runner.held += 1
            if candidate.wake_attempts >= SUSPECT_ATTEMPTS:
                runner.suspects.append(candidate.wake_attempts + 1)
            owners[candidate.session_id] = runner.owner_id
    return owners

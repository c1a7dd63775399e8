"""The phases of an execution: which may follow which, and what each tells a successor."""

from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from tenure import v1 as pb

Phase: TypeAlias = pb.Phase.ValueType


class Succession(Enum):
    """What happens when the owner is gone."""

    RUN = "an ordinary run; add no message"
    NOTE_AND_CONTINUE = "settle what is open, add a note of what was cut, then the input `continue`"
    CONTINUE = "the input `continue`, and no note"
    RELEASE = "release; wake the session if it owes work"
    CLEAN_UP = "finish the clean-up; never resume"


@dataclass(frozen=True)
class Rule:
    leads_to: frozenset[Phase]
    succession: Succession


_ONWARD = frozenset({pb.PHASE_UNKNOWN, pb.PHASE_CONTINUE, pb.PHASE_SAFE, pb.PHASE_CANCELLING})

RULES: dict[Phase, Rule] = {
    pb.PHASE_READY: Rule(_ONWARD | {pb.PHASE_CANCELLED}, Succession.RUN),
    pb.PHASE_UNKNOWN: Rule(_ONWARD, Succession.NOTE_AND_CONTINUE),
    pb.PHASE_CONTINUE: Rule(_ONWARD, Succession.CONTINUE),
    pb.PHASE_SAFE: Rule(frozenset(), Succession.RELEASE),
    pb.PHASE_CANCELLING: Rule(frozenset({pb.PHASE_CANCELLED}), Succession.CLEAN_UP),
    pb.PHASE_CANCELLED: Rule(frozenset(), Succession.CLEAN_UP),
}

# The commit that enters one of these also releases the lease.
FINAL = frozenset(phase for phase, rule in RULES.items() if not rule.leads_to)
# An execution that is lost in one of these leaves a recovery row.
RECOVERED = frozenset(
    phase
    for phase, rule in RULES.items()
    if rule.succession not in (Succession.RELEASE, Succession.CLEAN_UP)
)

NAMES = {phase: pb.Phase.Name(phase).removeprefix("PHASE_").lower() for phase in RULES}


def may_enter(phase: Phase, *, source: Phase) -> bool:
    return phase == source or phase in RULES[source].leads_to

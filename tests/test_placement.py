"""Choosing runners."""

from collections import Counter

import pytest

from tenure.core.placement import HEAD_START, MAX_WAKE_ATTEMPTS, Candidate, RunnerLoad, place


def runners(count, capacity=1000):
    return [RunnerLoad(f"r{number}", "w", capacity, 0, []) for number in range(count)]


def test_load_is_even_but_for_the_callers_head_start():
    owners = place([Candidate(str(n), "w", 0) for n in range(98)], runners(3), preferred="r2")
    assert Counter(owners.values()) == {"r0": 30, "r1": 30, "r2": 30 + HEAD_START}


@pytest.mark.parametrize("killers_lag", [0, 1, 3])
@pytest.mark.parametrize("runner_count", [1, 3])
def test_a_killer_takes_no_neighbour_into_quarantine(runner_count, killers_lag):
    """The worst case: no session finishes a turn on a runner that also has the killer."""
    attempts = {f"s{number}": 5 for number in range(300)} | {"killer": 5 - killers_lag}
    while waiting := [name for name, used in attempts.items() if used < MAX_WAKE_ATTEMPTS]:
        candidates = [
            Candidate(name, "w", attempts[name]) for name in sorted(waiting, key=attempts.get)
        ]
        owners = place(candidates, runners(runner_count))
        for name, owner in owners.items():
            attempts[name] += 1
            if owner != owners.get("killer"):
                del attempts[name]
    assert attempts == {"killer": MAX_WAKE_ATTEMPTS}

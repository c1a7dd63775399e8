"""Kills all that a command started.

Its process group is not enough: `timeout` and job control make groups of their own. They stay in
its session. This is also a script, for when the runner is dead, so it imports nothing of ours.
"""

import os
import select
import signal
import sys
import time
from contextlib import suppress

# A server ends when its input closes, and has this long to do so in order.
LAST_WORDS_S = 1


def kill_session(leader: int) -> None:
    seen = {os.getpid()}
    with suppress(FileNotFoundError):  # Without /proc, only the group can be found.
        while members := {pid for pid in _pids() - seen if _session_of(pid) == leader}:
            seen |= members
            for pid in members:
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def _pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def _session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None


def _outlast_input() -> None:
    """Without reading any: it is meant for another."""
    hang_up = select.poll()
    hang_up.register(sys.stdin, select.POLLHUP)
    hang_up.poll()
    time.sleep(LAST_WORDS_S)


if __name__ == "__main__":
    if "--after-input" in sys.argv:
        _outlast_input()
    kill_session(os.getsid(0))

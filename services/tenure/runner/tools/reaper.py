"""Kills all that a command started.

Its process group is not enough: `timeout` and job control make groups of their own. They stay in
its session. This is also a script, for when the runner is dead, so it imports nothing of ours.
"""

import os
import signal
from contextlib import suppress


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


if __name__ == "__main__":
    kill_session(os.getsid(0))

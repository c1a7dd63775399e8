"""What a tree of processes has used, as Linux tells it."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path


def process_tree(root: int) -> dict[int, list[str]]:
    """The /proc stat fields (from the state on) of a process and of its descendants."""
    stats = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            stats[int(path.name)] = (path / "stat").read_text().rpartition(")")[2].split()
    tree = [root]
    for parent in tree:
        tree.extend(pid for pid, fields in stats.items() if int(fields[1]) == parent)
    return {pid: stats[pid] for pid in tree if pid in stats}


def cpu_seconds(root: int) -> float:
    """User and system time of a process tree, with the children it has already reaped."""
    total = 0.0
    for pid, fields in process_tree(root).items():
        with suppress(OSError):
            # The id that clock_getcpuclockid(3) returns: nanoseconds, where /proc has ticks.
            total += time.clock_gettime(~pid << 3 | 2)
        total += (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")
    return total


def reset_peak_rss(root: int) -> None:
    for pid in process_tree(root):
        with suppress(OSError):
            Path(f"/proc/{pid}/clear_refs").write_text("5")


def peak_rss_mb(root: int) -> float:
    kilobytes = 0
    for pid in process_tree(root):
        with suppress(OSError, IndexError):
            kilobytes += int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
    return kilobytes / 1024


def kill_tree(root: int) -> None:
    for pid in process_tree(root):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    with suppress(ProcessLookupError):
        os.killpg(root, signal.SIGKILL)

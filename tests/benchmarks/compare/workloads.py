"""What each driver is asked to do."""

import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

from tests.benchmarks.compare.model_server import words

FILE_BYTES = 2048


@dataclass(frozen=True)
class Workload:
    sessions: int
    steps: int
    deltas: int
    pace_ms: int = 0

    def scaled(self, scale: float) -> "Workload":
        if self.sessions > 1:
            return replace(self, sessions=max(2, round(self.sessions * scale)))
        return replace(self, steps=max(2, round(self.steps * scale)))

    def prompt(self, session_id: str, work_dir: Path) -> str:
        """Write the files that a session will read and return its first user message."""
        directory = work_dir / session_id
        directory.mkdir(parents=True)
        for step in range(self.steps - 1):
            text = textwrap.fill(" ".join(words(f"file/{session_id}/{step}", FILE_BYTES // 3)), 80)
            (directory / f"{step}.txt").write_text(text[: FILE_BYTES - 2] + ".\n")
        return (
            f"bench id={session_id} steps={self.steps} deltas={self.deltas} "
            f"pace_ms={self.pace_ms} file={directory}"
        )


WARMUP = Workload(sessions=1, steps=5, deltas=20)
WORKLOADS = {
    "single": Workload(sessions=1, steps=50, deltas=20),
    "burst": Workload(sessions=64, steps=20, deltas=20),
    "long": Workload(sessions=1, steps=400, deltas=20),
    "stream": Workload(sessions=200, steps=2, deltas=200, pace_ms=20),
}

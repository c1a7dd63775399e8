"""What the supervisor writes down for the commands."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import psutil

from tenure.home import home, write_private


@dataclass
class Process:
    role: str
    pid: int
    started: float
    id: str = ""  # Empty, like the address, until it is ready.
    address: str = ""

    @classmethod
    def of(cls, role: str, pid: int) -> Self:
        return cls(role, pid, _since_boot(psutil.Process(pid)))

    def find(self) -> psutil.Process | None:
        """The process, unless it has ended. Its id alone may be another's by now."""
        try:
            process = psutil.Process(self.pid)
            same = abs(_since_boot(process) - self.started) < 0.5
            return process if same and process.status() != psutil.STATUS_ZOMBIE else None
        except psutil.Error:
            return None


@dataclass
class State:
    supervisor: Process
    settings: dict[str, str]
    runners: int
    database_url: str = ""
    services: list[Process] = field(default_factory=list)

    def save(self) -> None:
        write_private(state_file(), json.dumps(asdict(self)))

    @classmethod
    def load(cls) -> Self | None:
        try:
            saved = json.loads(state_file().read_text())
        except (FileNotFoundError, ValueError):  # A power cut can leave it empty.
            return None
        saved["supervisor"] = Process(**saved["supervisor"])
        saved["services"] = [Process(**service) for service in saved["services"]]
        return cls(**saved)


def state_file() -> Path:
    return home() / "stack.json"


def log_folder() -> Path:
    return home() / "logs"


def _since_boot(process: psutil.Process) -> float:
    """Unlike the time of day, this stays the same when the clock is set."""
    return process.create_time() - psutil.boot_time()

"""One process of the stack, started again whenever it dies."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress

from tenure.cli.stack.state import Process, log_folder

LOG_BYTES = 16 * 2**20
# One that dies younger than this waits longer each time, up to the same time.
STEADY_S = 5


class Child:
    def __init__(
        self, role: str, name: str, command: list[str], environment: Mapping[str, str]
    ) -> None:
        self.role = role
        self.log = log_folder() / f"{name}.log"
        self.record: Process | None = None  # Set while it runs.
        self.popen: subprocess.Popen[bytes] | None = None
        self.start_at = 0.0
        self._command, self._environment = command, environment
        self._pause_s = 0.0

    def start(self) -> None:
        if self.log.exists() and self.log.stat().st_size > LOG_BYTES:
            self.log.replace(self.log.with_suffix(".old"))
        with self.log.open("ab") as log:
            self.popen = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                env=self._environment,
            )
        self.record, self.start_at = Process.of(self.role, self.popen.pid), time.monotonic()

    def read_announcement(self) -> None:
        assert self.popen and self.popen.stdout and self.record
        with self.popen.stdout as output, suppress(ValueError):  # It died first.
            announced = json.loads(output.readline())
            self.record.id, self.record.address = announced["id"], announced["address"]

    def exited(self, status: int) -> None:
        assert self.popen and self.popen.stdout
        self.popen.returncode, self.record = status, None
        self.popen.stdout.close()
        self.postpone()

    def postpone(self) -> None:
        """Set the time of the next start."""
        now = time.monotonic()
        longer_s = min(2 * self._pause_s or 0.1, STEADY_S)
        self._pause_s = 0 if now - self.start_at > STEADY_S else longer_s
        self.start_at = now + self._pause_s

    def send(self, signum: signal.Signals) -> None:
        if self.record:  # Not reaped yet, so the id is still its own.
            os.kill(self.record.pid, signum)

    def last_words(self) -> str:
        lines = self.log.read_text(errors="replace").strip().splitlines()
        return lines[-1] if lines else "it left no message"

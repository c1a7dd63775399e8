"""`bash`."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from pydantic import Field

from tenure.core import limits
from tenure.core.terminal_output import render
from tenure.runner.tools import reaper
from tenure.runner.tools.base import Scope, Tool, ToolError
from tenure.runner.tools.pools import SCANS

DEFAULT_TIMEOUT_S = 120
MAX_TIMEOUT_S = 86_400
COMMAND_BYTES = 128 * limits.KIB - 1  # Linux starts no program with a longer argument.
RENDERED_AT_ONCE_BYTES = 4 * limits.KIB  # Any more is left to a thread.

# Standard input is a socket whose other end only the runner holds. It closes however the runner
# dies, and the first line then kills the command. The exit status comes back through it.
KEEPER = """
{ read -r _; "$2" -I -S "$3"; kill -KILL 0; } <&0 >/dev/null 2>&1 &
bash -c "$1" </dev/null 2>&1
echo $? >&0
"""


class Bash(Tool):
    """Run a command with bash in the working directory, and return its output.

    Each call has a new shell and no input. Whatever it leaves in the background is ended with it.
    """

    tool_name = "bash"
    read_only = False

    command: str = Field(min_length=1)
    timeout_s: float | None = Field(
        None, gt=0, le=MAX_TIMEOUT_S, description=f"Default {DEFAULT_TIMEOUT_S}."
    )

    async def run(self, scope: Scope) -> str:
        timeout_s = self.timeout_s or DEFAULT_TIMEOUT_S
        environment = await scope.environment.variables()
        scope.stop.check()
        lifeline, theirs = socket.socketpair()
        with lifeline:
            with theirs:
                process = self._start(scope, environment, theirs)
            with process:
                output = _Output(process, lifeline)
                try:
                    await scope.stop.or_done(output.ended, timeout_s)
                finally:
                    output.stop_reading()
                    await asyncio.shield(asyncio.to_thread(_end, process))
                data = output.data()

        if len(data) <= RENDERED_AT_ONCE_BYTES:
            text = _text_of(data)
        else:
            text = await SCANS.run(scope.library.session.id, _text_of, data)
        if not output.ended.done():
            raise ToolError(
                scope.stop.reason or f"The command timed out after {timeout_s:g} s.", text
            )
        if problem := output.ended.result():
            raise ToolError(problem, text)
        return text

    def _start(
        self, scope: Scope, environment: dict[str, str], lifeline: socket.socket
    ) -> subprocess.Popen[bytes]:
        # Not the loop's own subprocesses: they fork the whole runner, where this uses vfork.
        return subprocess.Popen(
            ["bash", "--norc", "-c", KEEPER, "bash", self.command, sys.executable, reaper.__file__],
            cwd=scope.permissions.directory,
            env=environment,
            stdin=lifeline.fileno(),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


class _Output:
    """Reads until the command has exited, not until the pipe closes: a daemon may keep it open."""

    def __init__(self, process: subprocess.Popen[bytes], lifeline: socket.socket) -> None:
        assert process.stdout is not None
        self._loop = asyncio.get_running_loop()
        self._pipe, self._lifeline = process.stdout.fileno(), lifeline.fileno()
        self._data = bytearray()
        self.ended: asyncio.Future[str] = self._loop.create_future()  # With what went wrong.
        os.set_blocking(self._pipe, False)
        self._loop.add_reader(self._pipe, self._read_output)
        self._loop.add_reader(self._lifeline, self._read_status)

    def stop_reading(self) -> None:
        self._loop.remove_reader(self._lifeline)
        self._loop.remove_reader(self._pipe)

    def data(self) -> bytearray:
        with suppress(BlockingIOError):
            self._data += os.read(self._pipe, limits.MIB)  # No pipe holds more.
        return self._data[: limits.STORED_OUTPUT_BYTES]

    def _read_output(self) -> None:
        with suppress(BlockingIOError):
            self._data += (chunk := os.read(self._pipe, 64 * limits.KIB))
            if len(self._data) > limits.STORED_OUTPUT_BYTES:
                self._end("The command was ended when its output passed 32 MiB.")
            if not chunk or self.ended.done():
                self._loop.remove_reader(self._pipe)

    def _read_status(self) -> None:
        self._loop.remove_reader(self._lifeline)
        status = os.read(self._lifeline, 16).decode().strip()
        if status == "0":
            self._end("")
        else:
            self._end(
                f"The command exited with status {status}." if status else "The command was killed."
            )

    def _end(self, problem: str) -> None:
        if not self.ended.done():
            self.ended.set_result(problem)


def _text_of(output: bytearray) -> str:
    return render(output.decode(errors="replace"))


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError):  # All at once, or bash would report its child's death as output.
        os.killpg(process.pid, signal.SIGKILL)
    reaper.kill_session(process.pid)  # Before it is reaped, while its id is still its own.
    process.wait()

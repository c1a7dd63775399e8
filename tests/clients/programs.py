"""The programs that `.ci/install-clients` installs, and a way to talk to one while it runs."""

import asyncio
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

from tests.support.cluster import clean_environment

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools"
PATIENCE_S = 30


def tool(name):
    path = TOOLS / "bin" / name
    assert path.exists(), f"{name} is missing; .ci/install-clients installs it"
    return path


def run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def succeed(*command, cwd=None):
    done = run(*command, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Program:
    def __init__(self, process):
        self._process = process
        self._output = b""

    async def prints(self, text):
        async with asyncio.timeout(PATIENCE_S):
            while text.encode() not in self._output:
                more = await self._process.stdout.read(2**16)
                assert more, (self._output, await self._process.stderr.read())
                self._output += more

    async def ends(self, code=0):
        """Return all of its output, and of its errors."""
        async with asyncio.timeout(PATIENCE_S):
            rest, errors = await self._process.communicate()
        assert self._process.returncode == code, errors.decode()
        return (self._output + rest).decode(), errors.decode()


@asynccontextmanager
async def started(*command, cwd=None, **environment):
    process = await asyncio.create_subprocess_exec(
        *command,
        cwd=cwd,
        env=clean_environment() | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    try:
        yield Program(process)
    finally:
        if process.returncode is None:
            process.kill()
            await process.communicate()

"""Programs that are not Python's. A missing one fails the test that needs it."""

import os
import shutil
import socket
import subprocess
import sysconfig
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
FOLDERS = [str(ROOT / ".tools/bin"), sysconfig.get_path("scripts"), os.environ["PATH"]]


def program(name):
    path = shutil.which(name, path=os.pathsep.join(FOLDERS))
    assert path, f"{name} is missing: see .ci/install-deployed"
    return path


def output_of(name, *arguments, **options):
    done = subprocess.run([program(name), *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def listening(command, address, log: Path):
    """Runs a server for the block, which begins once it takes connections."""
    with log.open("a") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        while not _accepts(address):
            assert process.poll() is None, log.read_text()
            time.sleep(0.01)
        yield
    finally:
        process.kill()
        process.wait()


def _accepts(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0

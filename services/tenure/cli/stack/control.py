"""Starting and stopping the local stack."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

from tenure import v1 as pb
from tenure.cli.stack.state import Process, State, log_folder, start_settings, state_file
from tenure.core.errors import TenureError
from tenure.home import endpoint_file, home
from tenure.hosting.config import Config
from tenure.hosting.config_files import load_config
from tenure.hosting.models import resolve_agent, resolve_model

STOP_S = 60

Say = Callable[[str], None]


def running() -> State | None:
    state = State.load()
    return state if state and state.supervisor.find() and endpoint_file().exists() else None


def up(runners: int | None, say: Say) -> State:
    """Start the stack, or start it anew if what it reads only at its start has changed."""
    config = load_config(home() / "config.toml")
    with _exclusively():
        state = running()
        if state is None:
            return _start(runners or 1)
        changed = _changed(state, config)
        if not changed and runners in (None, state.runners):
            return state
        say(f"restarting: {changed or 'the number of runners'} has changed")
        return _start(runners or state.runners)


def prepare_for_run(model: str, agent: str, say: Say, *, may_exist: bool) -> None:
    """Have a stack running that can serve the model, or say why not before a session is made."""
    config = load_config(home() / "config.toml")
    with _exclusively():
        state = running()
        if state and (changed := _changed(state, config)):
            message = f"{changed} has changed since the stack started; `tenure up` restarts it"
            raise TenureError(pb.ERROR_REASON_BAD_CONFIG, message)
        model = model or resolve_agent(config, agent).model or ""
        # The stack may have been given a key that this shell lacks.
        keys = config.key_variables.intersection(state.settings if state else ())
        # With no default, a session that exists may have a model of its own.
        if keys <= os.environ.keys() and (model or config.model or not may_exist):
            resolve_model(config, model)
        if state is None:
            say("starting the local stack; `tenure down` stops it")
            _start(1)


def down() -> bool:
    """Return whether there was anything to stop."""
    if not home().exists():
        return False
    with _exclusively():
        return _stop()


def _changed(state: State, config: Config) -> str:
    """The first setting that differs. A variable that this shell lacks is no change."""
    now = start_settings(config)
    return next((name for name in sorted(now) if now[name] != state.settings.get(name)), "")


@contextmanager
def _exclusively() -> Iterator[None]:
    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    with (home() / "stack.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _start(runners: int) -> State:
    _stop()
    log_folder().mkdir(mode=0o700, exist_ok=True)
    with (log_folder() / "supervisor.log").open("ab") as log:
        supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", "tenure.cli.stack.supervisor", str(runners)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd="/",
            env={**os.environ, "TENURE_HOME": str(home())},
            start_new_session=True,
        )
    assert supervisor.stdout is not None
    try:
        with supervisor.stdout as output:
            line = output.readline()
    except KeyboardInterrupt:
        supervisor.terminate()
        supervisor.wait()
        raise
    report = json.loads(line) if line else {}
    if not report and (state := running()):
        return state
    supervisor.wait()
    raise TenureError(
        report.get("reason", pb.ERROR_REASON_SERVICE_UNAVAILABLE),
        report.get("message", "the stack did not start; see `tenure logs`"),
    )


def _stop() -> bool:
    state = State.load()
    if state is None:
        return False
    # The supervisor stops the others. If it was killed, they are still there.
    ended = [_end(process) for process in (state.supervisor, *reversed(state.services))]
    endpoint_file().unlink(missing_ok=True)
    state_file().unlink(missing_ok=True)
    return any(ended)


def _end(record: Process) -> bool:
    process = record.find()
    if process is None:
        return False
    with suppress(psutil.NoSuchProcess):
        process.send_signal(signal.SIGINT if record.role == "postgres" else signal.SIGTERM)
        process.resume()
        deadline = time.monotonic() + STOP_S
        while record.find():
            if time.monotonic() > deadline:
                process.kill()
            time.sleep(0.01)
    return True

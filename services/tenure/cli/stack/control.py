"""Starting and stopping the local stack."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from tenure import environments
from tenure import v1 as pb
from tenure.cli.stack.settings import RELEASE, Changes, changes_since
from tenure.cli.stack.state import Process, State, log_folder, state_file
from tenure.core.errors import TenureError
from tenure.home import endpoint_file, home
from tenure.hosting.config import Config
from tenure.hosting.config_files import load_config
from tenure.hosting.models import resolve_agent, resolve_model
from tenure.hosting.vendors import VENDORS

STOP_S = 60

Say = Callable[[str], None]


@dataclass(frozen=True)
class LocalRun:
    """What a session on the local stack gets from the shell of its `tenure run`."""

    environment: dict[str, str]
    # For a new session. Empty, unless the stack's default may come from another shell's key.
    model: str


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
        changes = changes_since(state.settings, config)
        changed = changes.release or changes.credentials or changes.others
        if not changed and runners in (None, state.runners):
            return state
        return _restart(state, runners or state.runners, config, changes, say)


def prepare_for_run(model: str, agent: str, say: Say, *, may_exist: bool) -> LocalRun:
    """Have a stack running that can serve the model, or say why not before a session is made."""
    config = load_config(home() / "config.toml")
    with _exclusively():
        state = running()
        changes = changes_since(state.settings, config) if state else Changes([], [], [])
        if changes.others:  # Such as another database, which no prompt should switch to.
            changed = changes.others[0]
            message = f"{changed} has changed since the stack started; `tenure up` restarts it"
            raise TenureError(pb.ERROR_REASON_BAD_CONFIG, message)
        model = model or resolve_agent(config, agent).model or ""
        has_other_keys = not config.key_variables.isdisjoint(changes.kept)
        # With no default, a session that exists may have a model of its own.
        if not has_other_keys and (model or config.model or not may_exist):
            resolve_model(config, model)
        if state is None:
            say("starting the local stack; `tenure down` stops it")
            _start(1)
        elif changes.release or changes.credentials:
            _restart(state, state.runners, config, changes, say)
    by_key = config.model in {f"{name}/{each.default_model}" for name, each in VENDORS.items()}
    return LocalRun(
        environments.without_secrets(os.environ, config.key_variables, os.environ),
        str(config.model) if by_key and has_other_keys and not model else "",
    )


def down() -> bool:
    """Return whether there was anything to stop."""
    if not home().exists():
        return False
    with _exclusively():
        return _stop()


def _restart(state: State, runners: int, config: Config, changes: Changes, say: Say) -> State:
    settings = [*changes.credentials, *changes.others, "the number of runners"]
    changed = RELEASE if changes.release else settings[0]
    say(f"restarting the local stack: {changed} has changed")
    before: dict[str, str] = {}
    with suppress(psutil.NoSuchProcess):
        before = psutil.Process(state.supervisor.pid).environ()
    patience_s = STOP_S + config.runner.drain_s
    if RELEASE in state.settings:
        _end(state.supervisor, signal.SIGHUP, patience_s)
    else:
        _drain_first_release(state, patience_s)
    return _start(runners, {name: before[name] for name in changes.kept if name in before})


def _drain_first_release(state: State, patience_s: float) -> None:
    """0.1.0's supervisor cannot drain. It is paused, so that it replaces no runner that ends."""
    try:
        with suppress(psutil.NoSuchProcess):
            if supervisor := state.supervisor.find():
                supervisor.suspend()
        for service in state.services:
            if service.role == "runner":
                _end(service, patience_s=patience_s)
    finally:
        _end(state.supervisor)


@contextmanager
def _exclusively() -> Iterator[None]:
    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    with (home() / "stack.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _start(runners: int, kept: Mapping[str, str] | None = None) -> State:
    _stop()
    log_folder().mkdir(mode=0o700, exist_ok=True)
    with (log_folder() / "supervisor.log").open("ab") as log:
        supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", "tenure.cli.stack.supervisor", str(runners)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd="/",
            env={**os.environ, **(kept or {}), "TENURE_HOME": str(home())},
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


def _end(
    record: Process, signum: signal.Signals = signal.SIGTERM, patience_s: float = STOP_S
) -> bool:
    process = record.find()
    if process is None:
        return False
    with suppress(psutil.NoSuchProcess):
        process.send_signal(signal.SIGINT if record.role == "postgres" else signum)
        process.resume()
        deadline = time.monotonic() + patience_s
        while record.find():
            if time.monotonic() > deadline:
                process.kill()
            time.sleep(0.01)
    return True

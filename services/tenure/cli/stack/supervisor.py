"""The process that `tenure up` leaves behind. It keeps the others running until SIGTERM.

SIGHUP stops them too, but first gives running turns all of `runner.drain_s` to end.

It prints one line of JSON: an empty object once all is ready, or the failure that it ends with.
"""

import asyncio
import ctypes
import json
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace

import psutil

from tenure import environments
from tenure import v1 as pb
from tenure.cli.stack.child import Child
from tenure.cli.stack.ports import free_addresses, lasting_address
from tenure.cli.stack.postgres import EmbeddedPostgres
from tenure.cli.stack.settings import start_settings
from tenure.cli.stack.state import Process, State, log_folder, state_file
from tenure.core.errors import TenureError
from tenure.home import endpoint_file, home, write_private
from tenure.hosting.config_files import load_config
from tenure.hosting.network import dialling, reachable
from tenure.store.database import open_database
from tenure.store.sessions import Sessions
from tenure.store.tokens import Caller, Role, Tokens

PR_SET_CHILD_SUBREAPER = 36
START_S = 120
DRAIN_S = 3
STOP_S = 10
SAVE_AGAIN_S = 1


class Supervisor:
    def __init__(self, runners: int) -> None:
        self._config = load_config(home() / "config.toml")
        settings = start_settings(self._config)
        self._state = State(Process.of("supervisor", os.getpid()), settings, runners)
        self._children: list[Child] = []
        self._postgres: EmbeddedPostgres | None = None
        self._told_to_stop = self._unsaved = False
        self._drain_s: float = DRAIN_S
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, self._on_sigterm)
        signal.signal(signal.SIGHUP, self._on_sighup)
        if sys.platform == "linux":  # Daemons that tools leave behind then end with the stack.
            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def start(self) -> None:
        log_folder().mkdir(mode=0o700, exist_ok=True)
        url = self._state.database_url = os.environ.get("TENURE_DATABASE_URL") or self._embed()
        ownership, compaction, *runners = free_addresses(2 + self._state.runners)
        serve = [sys.executable, "-P", "-m", "tenure", "serve"]
        serve += ["--ownership", ownership, "--compaction", compaction, "--root", "/", "--local"]
        serve += [
            "--sync",
            sync := self._config.sync.listen or lasting_address(home() / "sync-address"),
        ]
        environment = {**os.environ, "TENURE_DATABASE_URL": url}
        for role in ("ownership", "compaction", "sync"):
            self._children.append(Child(role, role, [*serve, role], environment))
        for number, address in enumerate(runners, 1):
            command = [*serve, "runner", "--listen", address]
            self._children.append(Child("runner", f"runner-{number}", command, environment))
        self._start_all()
        tls = dialling(self._config.tls)
        endpoint = {
            "address": ",".join(runners),
            "syncAddress": reachable(sync, ""),
            "token": asyncio.run(_client_token(url)),
            "tls": tls and asdict(tls),
        }
        asyncio.run(_forget_environments_of_deleted_sessions(url))
        self._state.save()  # No command could find or stop a stack that is not written down.
        write_private(endpoint_file(), json.dumps(endpoint))

    def keep_running(self) -> None:
        while not self._told_to_stop:
            for child in self._children:
                if child.record is None and time.monotonic() >= child.start_at:
                    try:
                        child.start()
                    except OSError as error:  # No disk space, memory or processes, for now.
                        _log(f"cannot start {child.role}: {error}")
                        child.start_at = time.monotonic()
                        child.postpone()
            self._wait()

    def stop(self) -> None:
        endpoint_file().unlink(missing_ok=True)
        # Runners first, as they need the others to hand over. A second SIGTERM hurries them.
        self._signal("runner", signal.SIGTERM, self._drain_s)
        self._signal("runner", signal.SIGTERM, STOP_S)
        self._signal("sync", signal.SIGTERM, STOP_S)
        self._signal("compaction", signal.SIGTERM, STOP_S)
        self._signal("ownership", signal.SIGTERM, STOP_S)
        self._signal("postgres", signal.SIGINT, STOP_S * 3)
        while leftovers := psutil.Process().children(recursive=True):
            for process in leftovers:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._wait(0.05)
        if self._postgres:
            self._postgres.clean_up()
        state_file().unlink(missing_ok=True)

    def _embed(self) -> str:
        self._postgres = EmbeddedPostgres(home() / "postgres")
        self._children.append(Child("postgres", "postgres", self._postgres.prepare(), os.environ))
        self._start_all()
        return self._postgres.url

    def _start_all(self) -> None:
        for child in self._children:
            if child.popen is None:
                child.start()

        def ready() -> bool:
            if dead := next((child for child in self._children if not child.record), None):
                raise _failure_of(dead)
            return self._told_to_stop or all(c.record and c.record.address for c in self._children)

        if not self._until(ready, START_S) or self._told_to_stop:
            message = "the stack did not become ready; see `tenure logs`"
            raise TenureError(pb.ERROR_REASON_SERVICE_UNAVAILABLE, message)

    def _signal(self, role: str, signum: signal.Signals, patience_s: float) -> None:
        children = [child for child in self._children if child.role == role]
        for child in children:
            child.send(signum)
        self._until(lambda: not any(child.record for child in children), patience_s)

    def _until(self, done: Callable[[], bool], timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while not done():
            if time.monotonic() > deadline:
                return False
            self._wait(0.02)
        return True

    def _wait(self, timeout_s: float | None = None) -> None:
        """Wait for a signal or an announcement, then take note of what has changed."""
        unready = [c for c in self._children if not (c.record and c.record.address)]
        outputs = {
            child.popen.stdout.fileno(): child
            for child in unready
            if child.popen and child.popen.stdout and not child.popen.stdout.closed
        }
        self._save()
        timeout_s = timeout_s or (0.05 if unready else SAVE_AGAIN_S if self._unsaved else None)
        for source in select.select([self._signals, *outputs], [], [], timeout_s)[0]:
            if source == self._signals:
                os.read(source, 4096)
            else:
                outputs[source].read_announcement()
        self._reap()
        record = self._children[0].record if self._children else None
        if record and not record.address and self._postgres and self._postgres.is_ready(record.pid):
            record.id, record.address = "postgres", self._postgres.socket_folder
        self._save()

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for child in self._children:
                    if child.record and child.record.pid == ended[0]:
                        child.exited(os.waitstatus_to_exitcode(ended[1]))

    def _save(self) -> None:
        services = [replace(child.record) for child in self._children if child.record]
        if services != self._state.services or self._unsaved:
            self._state.services = services
            try:
                self._state.save()
                self._unsaved = False
            except OSError as error:  # A full disk is no reason to stop the services.
                if not self._unsaved:
                    _log(f"cannot write {state_file()}: {error}")
                self._unsaved = True

    def _on_sigterm(self, *_: object) -> None:
        self._told_to_stop = True

    def _on_sighup(self, *_: object) -> None:
        self._told_to_stop, self._drain_s = True, self._config.runner.drain_s


def _log(message: str) -> None:
    with suppress(OSError):  # The log is on the same disk.
        os.write(sys.stderr.fileno(), os.fsencode(f"{message}\n"))


async def _forget_environments_of_deleted_sessions(url: str) -> None:
    if saved := environments.saved_ids():
        async with open_database(url) as database:
            found = await asyncio.gather(*map(Sessions(database).find, saved))
        for session_id, head in zip(saved, found, strict=True):
            if head is None:
                environments.forget(session_id)


async def _client_token(url: str) -> str:
    """The stack's token, which stays the same from one start to the next."""
    path = home() / "token"
    async with open_database(url) as database:
        tokens = Tokens(database)
        if not (path.exists() and any(await tokens.find_all([path.read_text()]))):
            write_private(path, await tokens.mint(Caller(Role.CLIENT, "default")))
    return path.read_text()


def _failure_of(child: Child) -> TenureError:
    misconfigured = child.popen is not None and child.popen.returncode == 2
    reason = pb.ERROR_REASON_BAD_CONFIG if misconfigured else pb.ERROR_REASON_SERVICE_UNAVAILABLE
    words = child.last_words()
    own = words.removeprefix("tenure: ")
    return TenureError(reason, own if own != words else f"{child.role} did not start: {words}")


def main() -> None:
    supervisor = Supervisor(runners=int(sys.argv[1]))
    report: dict[str, object] = {}
    try:
        try:
            supervisor.start()
        except TenureError as error:
            report = {"reason": error.reason, "message": str(error)}
        except OSError as error:
            report = {"message": f"the stack did not start: {error}"}
        with suppress(BrokenPipeError):  # Whoever asked for the stack was interrupted.
            os.write(sys.stdout.fileno(), f"{json.dumps(report)}\n".encode())
        if not report:
            supervisor.keep_running()
    finally:
        supervisor.stop()


if __name__ == "__main__":
    main()

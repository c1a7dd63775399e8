"""One driver on one workload: running it, checking it, and its figures."""

import json
import math
import os
import sqlite3
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from tests.benchmarks.compare.processes import cpu_seconds, kill_tree, peak_rss_mb, reset_peak_rss
from tests.benchmarks.compare.servers import BenchError, Json, model_server, postgres
from tests.benchmarks.compare.workloads import WARMUP, Workload

EDGE_STEPS = 40


class Driver:
    """A running driver, killed with its descendants once `timeout` seconds have passed."""

    def __init__(self, command: list[str], scratch: Path, timeout: float) -> None:
        self.log = scratch / "driver.log"
        (scratch / "tmp").mkdir()
        env = {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "TMPDIR": str(scratch / "tmp")}
        with self.log.open("w") as stderr:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
                env=os.environ | env,
                start_new_session=True,
            )
        self.pid = self.process.pid
        self.watchdog = threading.Timer(timeout, kill_tree, [self.pid])
        self.deadline = time.monotonic() + timeout
        self.watchdog.start()

    def expect(self, word: str) -> str:
        """Wait for a line that starts with `word` and return the rest of it."""
        assert self.process.stdout
        for line in self.process.stdout:
            first, _, rest = line.strip().partition(" ")
            if first == word:
                return rest
        fate = "timed out" if time.monotonic() >= self.deadline else "ended"
        raise BenchError(f"the driver {fate} before {word}\n{self.log.read_text()[-3000:]}")

    def go(self) -> None:
        assert self.process.stdin
        print("GO", file=self.process.stdin, flush=True)

    def close(self) -> None:
        assert self.process.stdin
        self.watchdog.cancel()
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        kill_tree(self.pid)
        self.process.wait()


def verify(stats: Json, ids: list[str], workload: Workload, reported: str) -> None:
    problems = list(stats["rejected"])
    chars = 0
    for session_id in ids:
        session = stats["sessions"].get(session_id)
        if session is None:
            problems.append(f"{session_id} never reached the model")
            continue
        chars += session["chars"]
        problems += [f"{session_id}: {error}" for error in session["errors"]]
        if session["requests"] != workload.steps or not session["finished"]:
            problems.append(f"{session_id} made {session['requests']} of {workload.steps} steps")
    if reported != str(chars):
        problems.append(f"the driver reported {reported!r} delta characters, {chars} were sent")
    if problems:
        raise BenchError(f"{len(problems)} failed checks: " + "; ".join(problems[:3]))


def percentile(values: list[float], fraction: float) -> float:
    return sorted(values)[math.ceil(len(values) * fraction) - 1]


def directory_bytes(directory: Path) -> int:
    """The size of a directory's files, with SQLite databases (*.db) counted in pages, not logs."""
    total = 0
    for path in directory.rglob("*"):
        if path.suffix == ".db":
            with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
                query = "select page_count * page_size from pragma_page_count, pragma_page_size"
                total += database.execute(query).fetchone()[0]
        elif path.is_file() and path.suffix not in (".db-wal", ".db-shm"):
            total += path.stat().st_size
    return total


def measure(command: list[str], workload: Workload, timeout: float) -> Json:
    """Run one driver on one workload, with a Postgres and a model server of its own."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        work_dir, state_dir = scratch / "work", scratch / "state"
        state_dir.mkdir()
        database = stack.enter_context(postgres(scratch))
        model = stack.enter_context(model_server())
        ids = [f"s{index}" for index in range(workload.sessions)]
        job = {
            "database_url": database.url,
            "model_url": f"{model.url}/v1",
            "work_dir": str(work_dir),
            "state_dir": str(state_dir),
            "warmup": WARMUP.prompt("warmup", work_dir),
            "prompts": [workload.prompt(session_id, work_dir) for session_id in ids],
        }
        job_file = scratch / "job.json"
        job_file.write_text(json.dumps(job))
        os.sync()  # Or the setup's dirty pages would slow the timed commits.
        driver = Driver([*command, str(job_file)], scratch, timeout)
        stack.callback(driver.close)

        about = driver.expect("READY")
        if set(model.stats()["sessions"]) != {"warmup"}:
            raise BenchError("the warm-up session, and no other, must run before READY")
        roots = [driver.pid, database.pid, model.pid]
        stored_before = [*database.counters(), directory_bytes(state_dir)]
        time.sleep(0.1)  # Let the backend that served the counters exit.
        reset_peak_rss(driver.pid)
        cpu_before = [cpu_seconds(root) for root in roots]
        started = time.monotonic()
        driver.go()
        reported = driver.expect("DONE")
        wall = time.monotonic() - started
        cpu = [cpu_seconds(root) - old for root, old in zip(roots, cpu_before, strict=True)]
        rss = peak_rss_mb(driver.pid)
        stored = [*database.counters(), directory_bytes(state_dir)]
        if driver.process.poll() is not None:
            raise BenchError("the driver must stay alive until its stdin closes")
        stats = model.stats()

    verify(stats, ids, workload, reported)
    steps = workload.sessions * workload.steps
    gaps = [gap for session_id in ids for gap in stats["sessions"][session_id]["gaps_ms"]]
    driver_ms, postgres_ms, model_ms = (seconds * 1000 / steps for seconds in cpu)
    db, wal, commits, files = (
        (new - old) / steps for new, old in zip(stored, stored_before, strict=True)
    )
    result = {
        "about": about,
        "wall_s": wall,
        "steps_per_s": steps / wall,
        "cpu_ms": driver_ms + postgres_ms,
        "postgres_cpu_ms": postgres_ms,
        "model_server_cpu_ms": model_ms,
        "gap_p50_ms": percentile(gaps, 0.5),
        "gap_p99_ms": percentile(gaps, 0.99),
        "rss_mb": rss,
        "db_bytes": db + files,
        "wal_bytes": wal,
        "commits": commits,
        "load_average": os.getloadavg()[0],
    }
    if workload.sessions == 1 and len(gaps) >= 2 * EDGE_STEPS:
        result["gap_first_ms"] = percentile(gaps[:EDGE_STEPS], 0.5)
        result["gap_last_ms"] = percentile(gaps[-EDGE_STEPS:], 0.5)
    return result

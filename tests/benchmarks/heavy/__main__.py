"""Runs a small session beside each heavy case, at one size and at ten times that.

Give the names of cases to run only those. It exits with 1 if a goal is missed.
"""

import asyncio
import re
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from tenure.testing import ScriptedModel
from tests.benchmarks.common import benchmark
from tests.benchmarks.heavy.cases import CASES, Site
from tests.support.cluster import Cluster
from tests.support.waiting import eventually

CONFIG = "[providers.scripted.models.wide]\ncontext = 1000000\noutput = 8000\n"
ROW = "{:<9}" + "{:>9}" * 9
GAP_MS, PEAK_MB = 250, 1000
# At ten times the size, linear work costs 10 times as much, and quadratic work 100 times.
GROWTH = 15
NOISE = {"cpu_s": 0.1, "grew_mb": 15}  # A smaller figure counts as this.


class Figures(NamedTuple):
    seconds: float
    cpu_s: float
    peak_mb: int
    grew_mb: int
    gap_ms: int
    stall_ms: int
    busy_ms: int
    lost: int


def missed_goals(small, large):
    for field, limit in {"gap_ms": GAP_MS, "peak_mb": PEAK_MB, "lost": 1}.items():
        if (worst := max(getattr(small, field), getattr(large, field))) >= limit:
            yield f"{field} is {worst}"
    for field, noise in NOISE.items():
        if (growth := getattr(large, field) / max(getattr(small, field), noise)) > GROWTH:
            yield f"{field} grew {growth:.0f} times"


@asynccontextmanager
async def neighbour(cluster, config, folder):
    """Gives the gaps so far, as pairs of an end and a length."""
    folder.mkdir()
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "tests.benchmarks.heavy.neighbour", folder),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )
    gaps = []

    async def read_gaps():
        async for line in process.stdout:
            gaps.append(tuple(map(float, line.split())))

    try:
        url = (await process.stdout.readline()).decode().strip()
        provider = f'[providers.neighbour]\nbase_url = "{url}"\n'
        (cluster.home / "config.toml").write_text(config + provider)
        reading = asyncio.create_task(read_gaps())
        process.stdin.write(f"{cluster.runners[0].address} {cluster.token}\n".encode())
        await eventually(lambda: len(gaps) > 5)
        yield gaps
    finally:
        process.stdin.close()
        code = await process.wait()
    await reading
    assert code == 0, "the small session failed"


def memory_mb(runner, field):
    status = Path(f"/proc/{runner.process.pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def cpu_s(runner):
    return sum(psutil.Process(runner.process.pid).cpu_times()[:2])


def leases_lost(cluster):
    """By the ownership service's log. A runner says nothing if it finds out by being fenced."""
    return sum(map(int, re.findall(r"recovering (\d+) sessions", cluster.logs())))


def longest_ms(spans, column, began, ended):
    """Of the spans, each an end and then a length, that overlap this time."""
    during = [span[column] for span in spans if span[0] > began and span[0] - span[1] < ended]
    return round(1000 * max(during, default=0))


async def measure(case, size, cluster, config, model, folder):
    """On a runner that has just started, so that it has nothing of the session in memory."""
    runner, stalls_file = cluster.runners[0], folder / "stalls"
    (directory := folder / "work").mkdir(parents=True)
    async with cluster.client() as client:
        work = await case(Site(cluster, client, model, directory), size)
        runner.kill()
        await runner.start(STALLS_FILE=str(stalls_file))
        async with neighbour(cluster, config, folder / "neighbour") as gaps:
            lost, before_mb = leases_lost(cluster), memory_mb(runner, "VmRSS")
            Path(f"/proc/{runner.process.pid}/clear_refs").write_text("5")  # Resets the peak.
            began, used = time.monotonic(), cpu_s(runner)
            await work()
            ended, used = time.monotonic(), cpu_s(runner) - used
    stalls = [tuple(map(float, line.split())) for line in stalls_file.read_text().splitlines()]
    peak_mb = memory_mb(runner, "VmHWM")
    figures = Figures(
        *(round(seconds, 2) for seconds in (ended - began, used)),
        *(round(peak_mb), round(peak_mb - before_mb)),
        longest_ms(gaps, 1, began, ended),
        *(longest_ms(stalls, column, began, ended) for column in (1, 2)),
        leases_lost(cluster) - lost,
    )
    print(ROW.format(case.__name__, size, *figures), flush=True)
    return figures


async def main(postgres, folder):
    cases = [case for case in CASES if case.__name__ in sys.argv[1:] or not sys.argv[1:]]
    for case in cases:
        print(f"{case.__name__}: SIZE {case.__doc__}")
    print(ROW.format("case", "size", *Figures._fields))
    with ScriptedModel() as model:
        config, missed = model.config() + CONFIG, []
        with Cluster(folder, postgres.new_database(), config, compactors=1) as cluster:
            runner = cluster.start(runners=0).new_runner()
            runner.program = [sys.executable, "-m", "tests.benchmarks.heavy.probe"]
            await runner.start(STALLS_FILE=str(folder / "stalls"))
            for case in cases:
                name = case.__name__
                small, large = [
                    await measure(case, size, cluster, config, model, folder / f"{name}-{size}")
                    for size in (CASES[case], 10 * CASES[case])
                ]
                missed += [f"missed by {name}: {goal}" for goal in missed_goals(small, large)]
    if missed:
        sys.exit("\n".join(missed))


if __name__ == "__main__":
    benchmark(main)

"""Runs a small session beside each heavy case, at one size and at ten times that.

Give the names of cases to run only those. It exits with 1 if a lease is lost.
"""

import asyncio
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

import psutil

from tenure.testing import ScriptedModel
from tests.benchmarks.common import benchmark
from tests.benchmarks.heavy.cases import CASES, Site
from tests.support.cluster import Cluster
from tests.support.waiting import eventually

CONFIG = "[providers.scripted.models.wide]\ncontext = 1000000\noutput = 8000\n"
HEADINGS = "case size seconds cpu_s peak_mb grew_mb gap_ms stall_ms busy_ms lost"
ROW = "{:<9}" + "{:>9}" * 9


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
            lost, before_mb = cluster.logs().count("lost the lease"), memory_mb(runner, "VmRSS")
            Path(f"/proc/{runner.process.pid}/clear_refs").write_text("5")  # Resets the peak.
            began, used = time.monotonic(), cpu_s(runner)
            await work()
            ended, used = time.monotonic(), cpu_s(runner) - used
    stalls = [tuple(map(float, line.split())) for line in stalls_file.read_text().splitlines()]
    lost = cluster.logs().count("lost the lease") - lost
    peak_mb = memory_mb(runner, "VmHWM")
    figures = (
        *(f"{seconds:.2f}" for seconds in (ended - began, used)),
        *(round(peak_mb), round(peak_mb - before_mb)),
        longest_ms(gaps, 1, began, ended),
        *(longest_ms(stalls, column, began, ended) for column in (1, 2)),
    )
    print(ROW.format(case.__name__, size, *figures, lost), flush=True)
    return lost


async def main(postgres, folder):
    cases = [case for case in CASES if case.__name__ in sys.argv[1:] or not sys.argv[1:]]
    for case in cases:
        print(f"{case.__name__}: SIZE {case.__doc__}")
    print(ROW.format(*HEADINGS.split()))
    with ScriptedModel() as model:
        config, lost = model.config() + CONFIG, 0
        with Cluster(folder, postgres.new_database(), config, compactors=1) as cluster:
            runner = cluster.start(runners=0).new_runner()
            runner.program = [sys.executable, "-m", "tests.benchmarks.heavy.probe"]
            await runner.start(STALLS_FILE=str(folder / "stalls"))
            for case in cases:
                for size in (CASES[case], 10 * CASES[case]):
                    place = folder / f"{case.__name__}-{size}"
                    lost += await measure(case, size, cluster, config, model, place)
    if lost:
        sys.exit("a lease was lost")


if __name__ == "__main__":
    benchmark(main)

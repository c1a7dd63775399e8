"""What the benchmarks share."""

import asyncio
import statistics
import tempfile
import time
from copy import copy
from pathlib import Path

import psutil
import psycopg
import uvloop

from tests.support.cluster import Postgres


def benchmark(main):
    """Run `main(postgres, folder)`."""
    with (
        tempfile.TemporaryDirectory(prefix="tenure-") as scratch,
        Postgres(Path(scratch, "postgres")) as postgres,
    ):
        uvloop.run(main(postgres, Path(scratch).resolve()))


async def median_ms(call, runs=15):
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        await call()
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1000


async def drained(items):
    return [item async for item in items]


def megabytes(service):
    return psutil.Process(service.process.pid).memory_info().rss / 1e6


async def peak_growth_mb(services, work):
    """Each service's highest memory during `work`, above what it had before."""
    before = peaks = list(map(megabytes, services))
    working = asyncio.ensure_future(work)
    while not (await asyncio.wait([working], timeout=0.05))[0]:
        peaks = list(map(max, peaks, map(megabytes, services)))
    working.result()
    return [round(peak - start) for peak, start in zip(peaks, before, strict=True)]


def multiply(database_url, template, count):
    """Fill the database with `count` sessions like this one, far faster than by running them."""
    with psycopg.connect(database_url, autocommit=True) as connection:
        connection.execute("create temp table clone (id text, summary bytea)")
        with connection.cursor().copy("copy clone from stdin") as rows:
            session = copy(template)
            for number in range(count):
                session.id = f"clone-{number:07}"
                rows.write_row((session.id, session.SerializeToString()))
        connection.execute("set session_replication_role = replica")  # No checks of foreign keys.
        copies = [
            """session (id, summary, project, workspace, directory, last_seq, summary_seq,
                        time_updated)
               select c.id, c.summary, project, workspace, directory, last_seq, summary_seq,
                      now() - interval '1 h' - random() * interval '1 day'
               from clone c, session s where s.id = %s""",
            """session_event (session_id, seq, id, type, data)
               select c.id, seq, uuidv7(), type, data from clone c,
               lateral (select * from session_event where session_id = %s and c.id > '') e""",
            """session_input (session_id, id, delivery, admitted_seq, promoted_seq)
               select c.id, i.id, delivery, admitted_seq, promoted_seq
               from clone c, session_input i where session_id = %s""",
        ]
        for each in copies:
            connection.execute(f"insert into {each}", [template.id])
        connection.execute("vacuum analyze")
        connection.execute("checkpoint")

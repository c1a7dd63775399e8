"""Times sync between two deployments on this machine: catching up, following, and a move."""

import asyncio
import itertools
import secrets
import statistics
import time
from contextlib import aclosing
from copy import copy

import psycopg

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.files import content_of
from tenure.testing import Call, Reply, ScriptedModel
from tests.benchmarks.common import benchmark, drained, median_ms, multiply, peak_growth_mb
from tests.support.chat import Chat
from tests.support.deployments import deployments, finished
from tests.support.prose import english
from tests.support.waiting import eventually

EVENTS = 1_000_000
SESSIONS = 100_000
READ = Reply(english(100), calls=[Call("read", path="notes")])


async def caught_up(target, session_id, last_seq):
    query = "select 1 from session where id = %s and last_seq = %s"
    with psycopg.connect(target.cluster.database_url, autocommit=True) as connection:
        while not connection.execute(query, [session_id, last_seq]).fetchone():
            await asyncio.sleep(0.1)


async def a_move(source, target, model, here, there):
    chat, asked = await Chat.create(here, model, source.directory), []

    def answer(request):
        asked.append(request.received_at)
        model.requests.clear()
        return Reply(0.05 * (len(asked) >= 1000), *READ.pieces, calls=READ.calls)

    chat.script(answer)
    await chat.prompt()
    await eventually(lambda: len(asked) >= 1000, timeout_s=600)
    async with target.sync() as sync:
        await finished(sync.steal(chat.id, source.name))
    moved = await chat.until(lambda update: update.event.HasField("session_moved"))
    async with aclosing(there.watch(chat.id, moved.event.seq)) as updates:
        first = await anext(u.event async for u in updates if u.event.HasField("turn_started"))
    await there.interrupt(chat.id)
    pause_ms = first.time.ToMilliseconds() - moved.event.time.ToMilliseconds()
    print(f"a session of {len(asked)} turns runs again {pause_ms} ms after its last turn")
    return await chat.events()


async def live_lag(source, target, model, here, there):
    chat, lags = await Chat.create(here, model, source.directory), []
    chat.script(*[Reply(0.137, calls=READ.calls)] * 100, "done")
    await caught_up(target, chat.id, 0)
    async with aclosing(there.watch(chat.id, 0)) as updates:
        await chat.prompt()
        async for event in (update.event async for update in updates):
            if event.HasField("turn_started"):
                lags.append(time.time() * 1000 - event.time.ToMicroseconds() / 1000)
            if event.status_changed.status == pb.STATUS_IDLE:
                break
    print(
        f"from a commit to a watcher of its copy: median {statistics.median(lags):.0f} ms,", end=" "
    )
    print(f"worst {max(lags):.0f} ms")


async def long_log(source, template):
    """Real turns over and over, and one output of 100 MB."""
    kinds = ("turn_started", "answer_ended", "tool_ended")
    started, answered, ended = (next(e for e in template if e.HasField(kind)) for kind in kinds)
    output = secrets.token_bytes(100 * 10**6)
    stored = content_of(output)

    def turns():
        for number in itertools.count():
            answer, result = copy(answered), copy(ended)
            answer.answer_ended.parts[-1].tool.id = result.tool_ended.call_id = f"call_{number:020}"
            if not number:
                result.tool_ended.result.full_output.CopyFrom(stored)
            yield from (started, answer, result)

    events = enumerate(itertools.chain([template[0]], turns()))
    async with source.sync() as sync:
        async for frame in sync.history(session_ids=[template[0].session_id]):
            await sync.stage(frame.contents)
        for offset in range(0, len(output), limits.MIB):
            data = output[offset : offset + limits.MIB]
            await sync.stage([pb.ContentPiece(hash=stored.hash, offset=offset, data=data)])
        for _ in range(EVENTS // 4000):
            batch = []
            for seq, event in itertools.islice(events, 4000):
                batch.append(event := copy(event))
                event.id, event.session_id, event.seq = f"{seq + 1:032x}", "long", seq
            await sync.replay(batch)
    source.cluster.sql("update session set own_seq = null where id = 'long'")  # As if written here.
    source.cluster.sql("checkpoint")


def copy_s(source, target):
    """Postgres's own COPY of the same rows, into a table with the same indexes."""
    rows = "(select * from session_event where session_id = 'long')"
    with (
        psycopg.connect(source.cluster.database_url) as origin,
        psycopg.connect(target.cluster.database_url) as destination,
    ):
        destination.execute("create table copied (like session_event including all)")
        began = time.monotonic()
        with (
            origin.cursor().copy(f"copy {rows} to stdout (format binary)") as reading,
            destination.cursor().copy("copy copied from stdin (format binary)") as writing,
        ):
            for data in reading:
                writing.write(data)
        destination.commit()
        return time.monotonic() - began


async def catch_up(source, target, sync):
    began = time.monotonic()
    await sync.start()
    services = [source.sync_service, target.sync_service]
    sender, receiver = await peak_growth_mb(services, caught_up(target, "long", EVENTS - 1))
    taken_s = time.monotonic() - began
    [(size,)] = source.cluster.sql("select avg(length(data)) from session_event")
    print(f"{EVENTS} events of {size:.0f} bytes: {EVENTS / taken_s:.0f} a second,", end=" ")
    print(f"{taken_s / copy_s(source, target):.1f} times as long as COPY;", end=" ")
    print(f"sender +{sender} MB, receiver +{receiver} MB")


async def many_sessions(source, here):
    multiply(source.cluster.database_url, await here.create_session(source.directory), SESSIONS)
    known = dict(source.cluster.sql("select id, last_seq from session"))
    async with source.sync() as sync:
        taken_ms = await median_ms(lambda: drained(sync.history(known)), runs=3)
        print(f"History with {SESSIONS} cursors and nothing new: {taken_ms:.0f} ms")
        known = {name: seq for name, seq in known.items() if not name.startswith("clone")}
        taken_ms = await median_ms(lambda: drained(sync.history(known)), runs=1)
        print(f"History of {SESSIONS} new sessions: {taken_ms / 1000:.1f} s")


async def main(postgres, folder):
    with ScriptedModel() as model:
        config = model.config() + "[agents.default]\nmax_steps = 100000\n"
        with deployments(postgres, folder, config, "source", "target") as (source, target):
            (source.directory / "notes").write_text(english(500))
            async with source.client() as here, target.client() as there, target.sync() as sync:
                template = await a_move(source, target, model, here, there)
                await long_log(source, template)
                await catch_up(source, target, sync)
                await live_lag(source, target, model, here, there)
                await sync.stop()
                await many_sessions(source, here)


if __name__ == "__main__":
    benchmark(main)

"""The heavy cases. Each prepares a session of some size, and returns the work that is measured."""

import asyncio
import os
import random

from tenure import v1 as pb
from tenure.core import limits
from tenure.testing import Call, Reply
from tests.benchmarks.common import drained
from tests.support import prose
from tests.support.chat import Chat


async def call_all(chat, calls):
    """One answer makes all the calls, and the session must then come to its end."""
    chat.script(Reply(calls=calls), "done")
    chat.script_summaries(lambda _: "## Objective\n- Read it all.")
    await chat.prompt(auto_approve=True)
    await chat.settled()
    chat.model.requests.clear()


def large_reads(directory, count):
    text = prose.code(45_000)
    for number in range(count):
        (directory / f"source{number}").write_text(f"# {number}\n{text}")
    return [Call("read", path=f"source{number}") for number in range(count)]


async def having_read(site, count):
    chat = await site.chat()
    await call_all(chat, large_reads(site.directory, count))
    return chat


async def with_long_log(site, events):
    """A session whose log ends with this many notes of 1 KB, and has no checkpoint."""
    chat = await site.chat()
    note = pb.Event(synthetic_added=pb.SyntheticAdded(message_id="m", text=prose.english(1000)))
    site.cluster.sql(
        "insert into session_event (session_id, seq, id, type, data)"
        " select %s, seq, uuidv7(), 'synthetic_added', %s from generate_series(1, %s) as seq",
        chat.id,
        note.SerializeToString(),
        events,
    )
    site.cluster.sql("update session set last_seq = %s where id = %s", events, chat.id)
    return chat


async def reads(site, count):
    """reads of 45 KB, in one turn"""
    chat, calls = await site.chat(), large_reads(site.directory, count)
    return lambda: call_all(chat, calls)


async def counted(site, count):
    """reads of 45 KB, in one turn and a window of a million tokens"""
    chat, calls = await site.chat("wide"), large_reads(site.directory, count)
    return lambda: call_all(chat, calls)


async def photos(site, count):
    """photos of 3 MB, in one turn"""
    pixels = random.Random(0).randbytes(3 * limits.MIB)
    for number in range(count):
        (site.directory / f"{number}.png").write_bytes(b"\x89PNG\r\n\x1a\n%d%b" % (number, pixels))
    chat, calls = await site.chat(), [Call("read", path=f"{n}.png") for n in range(count)]
    return lambda: call_all(chat, calls)


async def explain(site, count):
    """reads in a request that three clients have explained at once"""
    chat = await having_read(site, count)

    async def work():
        bodies = await asyncio.gather(*(chat.client.explain(chat.id) for _ in range(3)))
        assert min(map(len, bodies)) > count * 30_000

    return work


async def listing(site, count):
    """reads in a turn that `GetContext` and `ListMessages` page through"""
    chat = await having_read(site, count)

    async def work():
        assert len(await chat.context()) == len(await drained(chat.client.messages(chat.id)))

    return work


async def searches(site, count):
    """files of 4 KB, which each of 8 calls searches"""
    for number in range(count):
        os.makedirs(folder := site.directory / str(number // 100), exist_ok=True)
        (folder / f"{number}.py").write_text(prose.code(4000, number % 50))
    chat = await site.chat()
    return lambda: call_all(chat, [Call("grep", pattern=rf"absent\w+{n}") for n in range(8)])


async def resume(site, count):
    """events of 1 KB, which a runner reads and sends for a prompt"""
    chat = await with_long_log(site, count)
    chat.script("done")

    async def work():
        await chat.prompt()
        await chat.settled()
        chat.model.requests.clear()

    return work


async def fork(site, count):
    """events of 1 KB, forked"""
    return (await with_long_log(site, count)).fork


async def delete(site, count):
    """events of 1 KB, deleted"""
    chat = await with_long_log(site, count)
    return lambda: chat.client.delete_session(chat.id)


# With the smaller of the two sizes at which each is run.
CASES = {
    reads: 50,
    counted: 50,
    photos: 6,
    explain: 50,
    listing: 50,
    searches: 1000,
    resume: 2500,
    fork: 10_000,
    delete: 10_000,
}


class Site:
    """Where a case runs."""

    def __init__(self, cluster, client, model, directory):
        self.cluster, self.directory = cluster, directory
        self._client, self._model = client, model

    async def chat(self, model="model"):
        return await Chat.create(
            self._client, self._model, self.directory, model=f"scripted/{model}"
        )

"""A read of many pages builds what it gives once, and gives the same to every reader."""

import asyncio

from tenure import v1 as pb
from tenure.core import limits
from tenure.runner.messages import Place, cut_page
from tenure.runner.paged_reads import KEPT_BYTES, PagedReads
from tenure.testing import Call


async def test_readers_share_one_build_even_of_something_over_the_limit():
    builds = []

    async def build():
        builds.append(await asyncio.sleep(0))
        return "built"

    reads = PagedReads(lambda _: 2 * KEPT_BYTES)
    assert await asyncio.gather(*(reads.get("key", build) for _ in range(3))) == ["built"] * 3
    assert len(builds) == 1
    await reads.get("another", build)
    await reads.get("key", build)
    assert len(builds) == 3


def test_cutting_an_answer_into_pages_leaves_it_whole():
    parts = [pb.Part(text=f"{n}" * (limits.PAGE_BYTES // 2)) for n in range(5)]
    message = pb.Message(id="m", seq=3, assistant=pb.AssistantMessage(model="a/b", parts=parts))
    pieces, place = [], Place()
    while place:
        [piece], place = cut_page([message], place, 10)
        assert (piece.id, piece.seq, piece.assistant.model) == ("m", 3, "a/b")
        pieces.append(list(piece.assistant.parts))
    assert pieces == [parts[:2], parts[2:4], parts[4:]]
    assert list(message.assistant.parts) == parts


async def test_later_pages_read_no_events(cluster, chat, client, directory):
    for n in range(60):
        (directory / str(n)).write_text(f"{n} {'word ' * 15}\n" * 500)
    await chat.call(*(Call("read", path=str(n)) for n in range(60)))
    body, context, messages = (
        await client.explain(chat.id),
        await chat.context(),
        await chat.messages(),
    )
    assert body == chat.requests[-1].raw
    assert len(body) > 2 * limits.PAGE_BYTES
    assert context == messages

    cluster.sql(r"update session_event set data = '\xff' where session_id = %s", chat.id)
    assert (await client.explain(chat.id), await chat.context()) == (body, context)

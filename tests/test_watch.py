"""`Watch`, through the Python client and as a client in any language sees it."""

import asyncio
from contextlib import aclosing

import grpc
import pytest

from tenure import v1 as pb
from tenure.client import TenureError
from tenure.rpc import bearer
from tenure.store.tokens import Role
from tenure.testing import Call, Gate, Reply
from tenure.v1.session_service_pb2_grpc import SessionServiceStub
from tests.support.chat import Chat
from tests.support.proxy import Proxy


@pytest.fixture
async def watch(cluster):
    """Opens a raw stream, with gRPC's default limits."""
    async with grpc.aio.insecure_channel(cluster.runners[0].address) as channel:

        def open_watch(*follows):
            request = pb.WatchRequest(follow=follows)
            return SessionServiceStub(channel).Watch(
                iter([request]), metadata=bearer(cluster.token)
            )

        yield open_watch


async def read_until_idle(call, sessions=1):
    updates = []
    async for frame in call:
        updates += frame.updates
        if sum(u.event.status_changed.status == pb.STATUS_IDLE for u in updates) == sessions:
            return updates
    raise AssertionError("the stream ended")


async def test_deltas_are_live_and_a_late_joiner_gets_the_text_so_far(chat, watch):
    first, second = Gate(), Gate()
    chat.script(Reply("one ", first, "two ", second, "three", reasoning="think"))
    await chat.prompt()
    await chat.until(lambda update: update.delta.text == "one ")
    first.open()
    await chat.until(lambda update: update.delta.text.endswith("two "))

    late = watch(pb.Follow(session_id=chat.id, after_seq=(await chat.get()).last_seq))
    frames = aiter(late)
    [so_far] = (await anext(frames)).updates
    assert (so_far.delta.text, so_far.delta.reasoning) == ("one two ", "think")
    second.open()
    rest = await read_until_idle(frames)
    assert [u.WhichOneof("body") for u in rest] == ["delta", "event", "event"]
    assert rest[0].delta.text == "three"


async def test_one_stream_replays_and_follows_many_sessions(client, model, directory, watch):
    chats = [await Chat.create(client, model, directory) for _ in range(80)]
    for chat in chats:
        chat.script(*[Reply("a", 0.01, "b", calls=[Call("glob", pattern="*")])] * 3, "c")
    await asyncio.gather(*(chat.prompt() for chat in chats[:40]))
    call = watch(*(pb.Follow(session_id=c.id, after_seq=n % 2 - 1) for n, c in enumerate(chats)))
    await asyncio.gather(*(chat.prompt() for chat in chats[40:]))
    updates = await read_until_idle(call, len(chats))

    for number, chat in enumerate(chats):
        own = [update for update in updates if update.session_id == chat.id]
        assert [u.event for u in own if u.HasField("event")] == (await chat.events())[number % 2 :]
        assert "".join(update.delta.text for update in own) == "abababc"


async def test_a_client_that_does_not_read_slows_nothing_and_misses_nothing(chat, watch):
    chat.script(*[Reply("x" * 1_500_000, calls=[Call("glob", pattern="*")])] * 14, "end")
    stuck = aiter(watch(pb.Follow(session_id=chat.id)))
    [created] = (await anext(stuck)).updates
    await chat.prompt()
    last_seq = (await chat.settled()).last_seq

    updates = [created, *await read_until_idle(stuck)]
    assert [u.event.seq for u in updates if u.HasField("event")] == list(range(last_seq + 1))
    assert sum(len(update.delta.text) for update in updates) == 14 * 1_500_000 + 3


async def test_an_unknown_session_ends_its_own_follow_and_no_other(chat, watch):
    chat.script("ok")
    await chat.prompt()
    updates = await read_until_idle(
        watch(pb.Follow(session_id="nope"), pb.Follow(session_id=chat.id))
    )
    assert updates[0].error.reason == pb.ERROR_REASON_SESSION_NOT_FOUND


@pytest.mark.parametrize(
    ("session_id", "after_seq", "code"),
    [("nope", 0, "NOT_FOUND"), ("a\0b", 0, "INVALID_ARGUMENT"), (None, 99, "INVALID_ARGUMENT")],
)
async def test_the_error_of_the_last_follow_is_the_status(chat, watch, session_id, after_seq, code):
    call = watch(pb.Follow(session_id=session_id or chat.id, after_seq=after_seq))
    with pytest.raises(grpc.aio.AioRpcError) as error:
        async for _ in call:
            pass
    assert error.value.code().name == code


async def test_a_watcher_hears_of_a_deletion(chat, client):
    updates = client.watch(chat.id)
    await anext(updates)
    await client.delete_session(chat.id)
    with pytest.raises(TenureError, match="no session"):
        await anext(updates)


async def test_an_idle_stream_carries_heartbeats(chat, watch):
    assert await watch(pb.Follow(session_id=chat.id, after_seq=0)).read() == pb.WatchResponse()


async def test_a_watch_does_not_pass_to_a_new_session_of_the_same_id(
    chat, client, cluster, directory
):
    updates = client.watch(chat.id)
    await anext(updates)
    async with cluster.client(token=cluster.mint(Role.CLIENT, "other")) as stranger:
        await client.delete_session(chat.id)
        await stranger.create_session(directory, session_id=chat.id)
        await stranger.prompt(chat.id, "not for the first project", resume=False)
    with pytest.raises(TenureError, match="no session"):
        await anext(updates)


async def test_watches_that_come_and_go_outlive_cut_connections(chat, cluster):
    async def watch_again_and_again(client):
        while not done.is_set():
            async with aclosing(client.watch(chat.id)) as updates:
                assert (await anext(updates)).event.seq == 0
            watched.set()

    done, watched = asyncio.Event(), asyncio.Event()
    async with (
        Proxy(cluster.runners[0].address) as link,
        cluster.client(link) as client,
        asyncio.TaskGroup() as group,
    ):
        for _ in range(20):
            group.create_task(watch_again_and_again(client))
        for _ in range(30):
            watched.clear()
            await watched.wait()
            link.cut()
            link.mend()
        done.set()

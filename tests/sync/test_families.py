"""What a forced move does to the family that stays behind, and a re-used id to a stream."""

from contextlib import aclosing, asynccontextmanager

from tenure import v1 as pb
from tenure.core import family
from tenure.store.database import open_database
from tenure.store.exchange import Exchange
from tenure.store.log import Log
from tenure.store.tokens import Role
from tenure.sync.feed import SESSIONS_AT_ONCE, Feed
from tenure.testing import Call, Gate, Reply
from tests.support.waiting import eventually
from tests.test_subagents import child_of, subagents, task  # noqa: F401


@asynccontextmanager
async def history_of(deployment, **request):
    """A feed with no buffer between it and the test, so that it reads only when asked."""
    async with open_database(deployment.cluster.database_url) as database:
        feed = Feed(Log(database), Exchange(database), "default", pb.HistoryRequest(**request))
        async with aclosing(feed.frames()) as frames:
            yield frames


async def seize(session_id, laptop, cloud):
    """The cloud takes a session by force, and the laptop then hears of it."""

    async def copied():
        ours = await laptop.sessions.get_session(session_id)
        copies = {each.id: each.last_seq async for each in cloud.sessions.sessions()}
        return copies.get(session_id) == ours.last_seq

    async def lost():
        return (await laptop.sessions.get_session(session_id)).copy

    await cloud.syncing.start()
    await eventually(copied)
    await cloud.syncing.stop()
    await cloud.seize(session_id, laptop, directory=cloud.directory)
    await laptop.syncing.start()
    await eventually(lost)


async def test_a_forced_move_stops_every_subagent_below(laptop, cloud, chat, directory, subagents):  # noqa: F811
    gate, late = Gate(), Call("bash", command="touch late")
    subagents |= {"a": [Reply(calls=[task("b")])], "b": [Reply(gate, calls=[late])]}
    chat.script(Reply(calls=[task("a")]), "done")
    await chat.prompt(auto_approve=True)
    await gate.reached()
    child = await laptop.sessions.get_session(await child_of(chat))
    await seize(chat.id, laptop, cloud)
    gate.open()
    for session_id in (child.id, child.children[0].session_id):
        assert (await laptop.sessions.wait(session_id)).status == pb.STATUS_INTERRUPTED
    assert not (directory / "late").exists()


async def test_a_parent_is_told_that_its_subagent_was_taken(laptop, cloud, chat, subagents):  # noqa: F811
    subagents["a"] = [Reply(gate := Gate(), "late")]
    chat.script(Reply(calls=[task("a")]), "done")
    await chat.prompt()
    await gate.reached()
    await seize(child_id := await child_of(chat), laptop, cloud)
    gate.open()
    assert not (await chat.settled()).children
    assert chat.requests[-1].texts("tool") == [f"Error: {family.LOST}"]
    await laptop.sessions.delete_session(child_id)


async def test_a_stream_of_history_does_not_cross_to_another_project(laptop, directory):
    async with laptop.client(token=laptop.cluster.mint(Role.CLIENT, "other")) as other:
        # A feed sends this many sessions in a round, so the last one is left for the next.
        for n in range(SESSIONS_AT_ONCE):
            await laptop.sessions.create_session(directory, session_id=f"early{n:03}")
        await laptop.sessions.create_session(directory, session_id="nightly")
        async with history_of(laptop) as frames:
            await anext(frames)
            await laptop.sessions.delete_session("nightly")
            await other.create_session(directory, session_id="nightly")
            [rest] = [frame async for frame in frames]
    assert not rest.batches
    assert [(each.session_id, each.error.reason) for each in rest.problems] == [
        ("nightly", pb.ERROR_REASON_SESSION_NOT_FOUND)
    ]


async def test_a_followed_id_that_is_used_again_is_sent_from_its_start(laptop, chat, directory):
    async def next_creation(frames):
        while not (frame := await anext(frames)).batches:
            pass
        return frame.batches[0].events[0].session_created.directory

    async with history_of(laptop, follow=True) as frames:
        assert await next_creation(frames) == str(directory)
        await laptop.sessions.delete_session(chat.id)
        await laptop.sessions.create_session(laptop.directory, session_id=chat.id)
        assert await next_creation(frames) == str(laptop.directory)

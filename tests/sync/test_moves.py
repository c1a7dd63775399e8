"""Stealing and pushing sessions."""

import asyncio
from contextlib import aclosing

import grpc
import pytest

from tenure import v1 as pb
from tenure.client import TenureError
from tenure.core import notes
from tenure.core.formats import FORMAT
from tenure.rpc import bearer
from tenure.testing import Call, Gate, Reply
from tenure.v1.sync_service_pb2_grpc import SyncServiceStub
from tests.support.chat import Chat
from tests.support.deployments import finished, history
from tests.support.waiting import eventually

NOWHERE = "127.0.0.1:1"


def move(how, laptop, cloud, session_id, **options):
    if how == "steal":
        return cloud.syncing.steal(session_id, "laptop", **options)
    return laptop.syncing.push(session_id, "cloud", **options)


async def owners(session_id, *deployments):
    sessions = [await each.sessions.get_session(session_id) for each in deployments]
    return [each.name for each, s in zip(deployments, sessions, strict=True) if not s.copy]


@pytest.mark.parametrize("how", ["steal", "push"])
async def test_a_session_moves_at_the_end_of_its_turn_and_goes_on(
    laptop, cloud, chat, directory, how
):
    where = [Call("bash", command="pwd; seq 20000")]
    chat.script(Reply("a", gate := Gate(), calls=where), Reply(calls=where), "b", "c")
    await chat.prompt(auto_approve=True)
    await gate.reached()
    await chat.prompt("queued", queue=True, auto_approve=True)
    moving = asyncio.create_task(
        finished(move(how, laptop, cloud, chat.id, directory=cloud.directory))
    )
    await chat.until(lambda update: update.event.HasField("move_requested"))
    gate.open()
    assert (await moving).workspace == "cloud"

    moved = chat.through(cloud.sessions)
    [approval] = (await moved.settled(pb.STATUS_WAITING)).approvals  # `--yes` stayed behind.
    await cloud.sessions.approve(chat.id, approval.id)
    await moved.settled()
    last = chat.requests[-1]
    assert [text.split()[0] for text in last.texts("tool")] == [
        str(directory),
        str(cloud.directory),
    ]
    assert last.texts("user") == ["go", notes.MOVED, "queued"]
    assert str(cloud.directory) in last.texts("system")[0]
    assert len(chat.requests) == 4
    stored = (await chat.events("tool_ended"))[0].result.full_output.hash
    assert await anext(cloud.sessions.content(chat.id, stored))

    assert (await chat.events())[-1].session_moved.workspace == "cloud"
    with pytest.raises(TenureError, match="belongs to the workspace cloud") as error:
        await chat.prompt()
    assert error.value.reason == pb.ERROR_REASON_SESSION_MOVED
    assert (await finished(move(how, laptop, cloud, chat.id))).workspace == "cloud"


async def test_open_approvals_move_and_no_consent_does(laptop, cloud, chat, directory):
    same = Call("bash", command="echo >> ran")
    chat.script(
        Reply(calls=[same]), Reply(calls=[Call("bash", command="true")]), Reply(calls=[same]), "ok"
    )
    await chat.run(auto_approve=False)
    await laptop.sessions.approve(chat.id, (await chat.get()).approvals[0].id, always=True)
    [approval] = (await chat.settled(pb.STATUS_WAITING)).approvals
    shell = pb.ShellRequest(session_id=chat.id, command="touch unasked")
    await laptop.sessions._stub.Shell(shell, metadata=bearer(laptop.cluster.token))

    await finished(move("push", laptop, cloud, chat.id))
    moved = chat.through(cloud.sessions)
    assert list((await moved.settled(pb.STATUS_WAITING)).approvals) == [approval]
    await cloud.sessions.approve(chat.id, approval.id)
    assert (await moved.settled(pb.STATUS_WAITING)).approvals[0].subject == "echo >> ran"
    assert [path.name for path in directory.iterdir()] == ["ran"]

    await finished(laptop.syncing.steal(chat.id, "cloud"))
    await laptop.sessions.deny(chat.id, (await chat.settled(pb.STATUS_WAITING)).approvals[0].id)
    await chat.settled()
    assert await owners(chat.id, laptop, cloud) == ["laptop"]


async def test_a_move_that_cannot_work_stops_nothing(laptop, cloud, chat, model, directory):
    with pytest.raises(TenureError, match="is not a directory"):
        await finished(move("steal", laptop, cloud, chat.id, directory="/no/such"))
    with pytest.raises(TenureError, match="no session"):
        await finished(move("steal", laptop, cloud, "unknown"))
    with pytest.raises(TenureError, match=r"no \[peers.mars\]"):
        await finished(cloud.syncing.steal(chat.id, "mars"))
    async with grpc.aio.insecure_channel(cloud.sync_service.address) as channel:
        request = pb.StealRequest(session_id=chat.id, peer="laptop")
        call = SyncServiceStub(channel).Steal(request, metadata=bearer(cloud.cluster.token))
        assert await call.code() == grpc.StatusCode.INVALID_ARGUMENT

    for each in (laptop, cloud):
        await each.sessions.create_session(directory, session_id="twin")
    with pytest.raises(TenureError, match="of their own"):
        await finished(move("push", laptop, cloud, "twin"))

    model.script(None, Reply(gate := Gate(), "answer"))
    chat.script(Reply(calls=[Call("task", agent="default", prompt="work")]), "done")
    await chat.prompt()
    await gate.reached()
    with pytest.raises(TenureError, match="subagent is at work"):
        await finished(move("push", laptop, cloud, chat.id))
    gate.open()
    await chat.settled()
    assert await owners(chat.id, laptop, cloud) == ["laptop"]


async def test_a_move_that_is_given_up_is_withdrawn(laptop, cloud, chat):
    chat.script(Reply(gate := Gate(), "done"))
    await chat.prompt()
    await gate.reached()
    async with aclosing(move("steal", laptop, cloud, chat.id)) as reports:
        moving = asyncio.create_task(finished(reports))
        await chat.until(lambda update: update.event.move_requested.workspace)
        moving.cancel()
        await asyncio.wait([moving])
    await chat.until(
        lambda u: u.event.HasField("move_requested") and not u.event.move_requested.workspace
    )
    gate.open()
    assert not (await chat.settled()).copy


@pytest.mark.parametrize(
    ("how", "victim", "point"),
    [
        ("steal", "cloud", "after_replay:1"),
        ("steal", "cloud", "after_hand_over:1"),
        ("steal", "cloud", "before_adoption:1"),
        ("steal", "cloud", "after_adoption:1"),
        ("steal", "laptop", "after_move_request:1"),
        ("push", "laptop", "before_hand_over:1"),
        ("push", "laptop", "after_hand_over:1"),
        ("push", "cloud", "after_replay:2"),
        ("push", "cloud", "after_adoption:1"),
    ],
)
async def test_a_move_that_is_cut_short_is_mended_by_calling_again(
    laptop, cloud, chat, how, victim, point
):
    service = {"laptop": laptop, "cloud": cloud}[victim].sync_service
    service.kill()
    await service.start(TENURE_FAULT=f"{point}:SIGKILL")
    turns, ending = [], asyncio.Event()

    def answer(request):
        turns.append(len(request.texts("tool")))
        return "done" if ending.is_set() else Reply(0.2, calls=[Call("glob", pattern="x")])

    chat.script(answer)
    await chat.prompt()
    await eventually(lambda: turns)
    moving = asyncio.create_task(finished(move(how, laptop, cloud, chat.id)))  # It calls again.
    await eventually(lambda: not service.alive or (moving.done() and moving.result()))
    assert service.process.returncode == -9
    await service.start()
    await moving
    assert await owners(chat.id, laptop, cloud) == ["cloud"]
    ending.set()
    await chat.through(cloud.sessions).settled()
    assert turns == list(range(len(turns)))


async def test_of_two_thieves_one_wins(laptop, model, directory):
    async def steal(session_id, thief):
        async with grpc.aio.insecure_channel(laptop.sync_service.address) as channel:
            request = pb.HandOverRequest(session_id=session_id, workspace=thief, format=FORMAT)
            return await SyncServiceStub(channel).HandOver(request, metadata=tokens[thief]).code()

    tokens = {thief: bearer(laptop.peer_token(thief)) for thief in ("a", "b")}
    for running in (False, True) * 3:
        chat = await Chat.create(laptop.sessions, model, directory)
        chat.script(lambda _: Reply(0.01, calls=[Call("glob", pattern="x")]))
        await chat.prompt(resume=running)
        codes = dict(
            zip(await asyncio.gather(*(steal(chat.id, t) for t in tokens)), tokens, strict=True)
        )
        assert codes.keys() == {grpc.StatusCode.OK, grpc.StatusCode.FAILED_PRECONDITION}
        [moved] = await chat.events("session_moved")
        assert moved.workspace == codes[grpc.StatusCode.OK]


@pytest.mark.parametrize("follower", ["cloud", "laptop"])
async def test_after_a_forced_steal_the_old_owners_events_become_a_fork(
    laptop, cloud, chat, follower
):
    chat.script("shared", Reply(calls=[Call("bash", command="true")]))
    await chat.run()
    await chat.run(auto_approve=False)
    await cloud.syncing.start()
    moved, last_seq = chat.through(cloud.sessions), (await chat.get()).last_seq
    await eventually(
        lambda: cloud.cluster.sql("select 1 from session where last_seq = %s", last_seq)
    )
    await cloud.syncing.stop()
    cloud.know(laptop, at=NOWHERE)
    cloud.sync_service.kill()
    await cloud.sync_service.start()

    chat.script("only here", Reply(gate := Gate()), "only there")
    await laptop.sessions.approve(chat.id, (await chat.get()).approvals[0].id)
    await chat.settled()
    await chat.prompt("still running")
    await gate.reached()
    async with cloud.sync(patience_s=0) as impatient:
        with pytest.raises(TenureError, match="no answer"):
            await finished(impatient.steal(chat.id, "laptop"))
    await finished(cloud.syncing.steal(chat.id, "laptop", force=True))
    await moved.settled()
    assert chat.requests[-1].texts("tool") == [f"Error: {notes.OUTCOME_UNKNOWN}"]
    assert chat.requests[-1].texts("user")[-1] == notes.SEIZED
    ours, theirs = await chat.messages(), await moved.events()

    cloud.know(laptop)
    await {"cloud": cloud, "laptop": laptop}[follower].syncing.start()
    await eventually(lambda: laptop.cluster.sql("select 1 from session where split_seq > 0"))
    gate.open()
    [fork] = [each async for each in laptop.sessions.sessions() if each.forked_from == chat.id]
    assert (await Chat(laptop.sessions, chat.model, fork).messages())[:-1] == ours[:-1]
    assert (fork.copy, fork.workspace, await owners(chat.id, laptop, cloud)) == (
        False,
        "laptop",
        ["cloud"],
    )
    assert await moved.events() == theirs
    await laptop.syncing.start()
    await eventually(
        lambda: laptop.cluster.sql("select 1 from session where last_seq = %s", theirs[-1].seq)
    )
    assert await chat.events() == theirs
    assert (await chat.get()).usage == (await moved.get()).usage


async def test_a_copy_of_another_log_with_that_id_stops_a_move_in_time(
    laptop, cloud, chat, directory
):
    await chat.call(Call("glob", pattern="x"))
    await cloud.syncing.start()
    await eventually(lambda: cloud.cluster.sql("select 1 from session where last_seq > 5"))
    await laptop.sessions.delete_session(chat.id)
    await laptop.sessions.create_session(directory, session_id=chat.id)
    with pytest.raises(TenureError, match="another event"):
        await finished(move("push", laptop, cloud, chat.id))
    assert await owners(chat.id, laptop, cloud) == ["laptop"]


async def seized(laptop, cloud, chat):
    await cloud.syncing.replay(await chat.events(), contents=(await history(laptop))[1])
    await cloud.seize(chat.id, laptop)


async def test_an_old_owner_stops_though_the_session_was_forced_twice(laptop, cloud, chat):
    await seized(laptop, cloud, chat)
    await chat.call(Call("glob", pattern="x"))
    async with grpc.aio.insecure_channel(cloud.sync_service.address) as channel:
        request = pb.HandOverRequest(session_id=chat.id, workspace="third", format=FORMAT)
        await SyncServiceStub(channel).HandOver(request, metadata=bearer(cloud.peer_token("third")))
    await cloud.seize(chat.id, laptop)
    await finished(cloud.syncing.steal(chat.id, "laptop", force=True))
    assert await owners(chat.id, laptop, cloud) == ["cloud"]


async def test_a_split_that_was_cut_short_loses_no_later_work(laptop, cloud, chat):
    await seized(laptop, cloud, chat)
    await chat.prompt("first", resume=False)
    laptop.sync_service.kill()
    await laptop.sync_service.start(TENURE_FAULT="after_split_fork:1:SIGKILL")
    async with cloud.sync(patience_s=0) as impatient:
        with pytest.raises(TenureError):
            await finished(impatient.steal(chat.id, "laptop"))
    await laptop.sync_service.start()
    await laptop.seize(chat.id, cloud)
    await chat.prompt("second", resume=False)
    await finished(cloud.syncing.steal(chat.id, "laptop"))
    assert await owners(chat.id, laptop, cloud) == ["cloud"]
    assert laptop.cluster.sql("select 1 from session_event where position('second' in data) > 0")


async def test_the_old_owners_subagents_stop_with_it(laptop, cloud, chat, model):
    model.script(None, Reply(gate := Gate()))
    chat.script(Reply(calls=[Call("task", agent="default", prompt="work")]), "done")
    await chat.prompt()
    await gate.reached()
    await chat.until(lambda update: update.event.status_changed.parked)
    [child] = (await chat.get()).children
    await seized(laptop, cloud, chat)
    await finished(cloud.syncing.steal(chat.id, "laptop"))
    assert (await laptop.sessions.wait(child.session_id)).status == pb.STATUS_INTERRUPTED
    await chat.through(cloud.sessions).settled()


@pytest.mark.parametrize("how", ["steal", "push"])
async def test_a_move_sends_again_the_staged_content_that_a_crash_has_lost(
    laptop, cloud, chat, how
):
    chat.script("hello")
    await chat.run()
    # Postgres empties this table in a crash. Here it loses just the first piece.
    cloud.cluster.sql("""
        delete from staged_piece;  -- Earlier tests have staged the same content.
        create sequence pieces;
        create function lose_one() returns trigger language plpgsql as
            $$ begin return case when nextval('pieces') > 1 then new end; end $$;
        create trigger lose_one before insert on staged_piece
            for each row execute function lose_one()
    """)
    try:
        assert (await finished(move(how, laptop, cloud, chat.id))).workspace == "cloud"
        assert cloud.cluster.sql("select last_value > 1 from pieces") == [(True,)]
    finally:
        cloud.cluster.sql("drop function lose_one cascade; drop sequence pieces")

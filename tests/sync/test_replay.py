"""`History` and `Replay`."""

import asyncio
import random
import secrets
from copy import copy

import grpc
import pytest

from tenure import v1 as pb
from tenure.client import TenureError
from tenure.core.files import content_of
from tenure.rpc import bearer, decode_error
from tenure.sync.main import SYNC_SERVICE
from tenure.testing import Call, Refusal, Reply
from tests.support.chat import PNG, Chat, compact
from tests.support.deployments import finished, history

# An event of a kind, and with a field, that this release does not know.
FROM_THE_FUTURE = b"\xc2\x3e\x03new"


def event(session_id, seq, body=b"", **fields):
    made = pb.Event(id=secrets.token_hex(16), session_id=session_id, seq=seq, **fields)
    made.MergeFromString(body)
    made.time.GetCurrentTime()
    return made


def changed(original, **fields):
    other = copy(original)
    other.MergeFrom(pb.Event(**fields))
    return other


async def test_history_gives_everything_or_only_what_is_newer(laptop, chat, model, directory):
    other = await Chat.create(laptop.sessions, model, directory)
    await chat.call(Call("bash", command="seq 700000"))
    logs, pieces = await history(laptop)
    assert logs == {chat.id: await chat.events(), other.id: await other.events()}
    stored = (await chat.events("tool_ended"))[0].result.full_output
    assert content_of(b"".join(p.data for p in pieces if p.hash == stored.hash)) == stored

    last = logs[chat.id][-1].seq
    newer = {chat.id: logs[chat.id][-2:], other.id: logs[other.id]}
    assert (await history(laptop, {chat.id: last - 2, "unknown": 7}))[0] == newer
    assert await history(laptop, {chat.id: last, other.id: 0}) == ({}, [])


async def test_replay_is_atomic_and_strict(laptop, cloud, chat):
    await chat.call(Call("glob", pattern="x"))
    logs, pieces = await history(laptop)
    log = logs[chat.id]
    assert (await cloud.syncing.replay(log[:3], "laptop")).session_id == chat.id
    held, rest, last = await cloud.sessions.get_session(chat.id), log[3:], log[-1]
    next_one = event(chat.id, last.seq + 1, input_admitted=log[1].input_admitted)

    for events, owner, contents, reason, words in [
        (rest, "intruder", pieces, "WRONG_OWNER", "laptop"),
        (rest[1:], "laptop", pieces, "SEQUENCE_GAP", "expects event 3"),
        ([*rest[:2], *rest[3:]], "laptop", pieces, "SEQUENCE_GAP", "expects event 5"),
        ([changed(log[2], trace_id="ab"), *rest], "laptop", pieces, "LOG_DIVERGED", "event 2"),
        ([*rest[:-1], changed(last, id=log[0].id)], "laptop", pieces, "ID_REUSED", "id"),
        ([*rest, next_one], "laptop", pieces, "ID_REUSED", "id"),
        ([*rest[:-1], changed(last, session_id="x")], "laptop", pieces, "MIXED_BATCH", "'x'"),
        ([], "laptop", [], "EMPTY_BATCH", "no events"),
        ([*rest[:-1], changed(last, id="x")], "laptop", pieces, "UNDECODABLE", f"event {last.seq}"),
        ([*rest[:-1], changed(last, trace_id="x")], "laptop", pieces, "UNDECODABLE", "bad value"),
        (rest, "laptop", [pb.ContentPiece(hash=pieces[0].hash)], "CONTENT_NOT_FOUND", "whole"),
    ]:
        with pytest.raises(TenureError, match=words) as error:
            await cloud.syncing.replay(events, owner, contents)
        assert pb.ErrorReason.Name(error.value.reason) == f"ERROR_REASON_{reason}"
        assert await cloud.sessions.get_session(chat.id) == held

    for _ in range(2):
        assert (await cloud.syncing.replay(log[1:], "laptop", pieces)).last_seq == last.seq
    assert await chat.through(cloud.sessions).events() == log


async def test_bytes_that_are_no_event_are_refused(cloud):
    async with grpc.aio.insecure_channel(cloud.sync_service.address) as channel:
        with pytest.raises(grpc.aio.AioRpcError) as error:
            call = channel.unary_unary(f"/{SYNC_SERVICE.full_name}/Replay")
            await call(b"\x0a\x02\xff\xff", metadata=bearer(cloud.cluster.token))
    assert decode_error(error.value, "").reason == pb.ERROR_REASON_UNDECODABLE


async def test_nothing_is_added_to_a_session_that_runs_here(laptop, chat):
    for owner in ("laptop", "cloud", ""):
        with pytest.raises(TenureError, match="runs here"):
            await laptop.syncing.replay([event(chat.id, 1, resume_requested={})], owner)


async def test_ownership_follows_the_logs_moves(cloud):
    log = [
        event("s", 0, session_created={"workspace": "a"}),
        event("s", 1, session_moved={"workspace": "b"}),
        event("s", 2, session_arrived={}),
    ]
    for events, owner in [(log, "a"), (log, "b")]:
        with pytest.raises(TenureError, match="belongs to"):
            await cloud.syncing.replay(events, owner)
    await cloud.syncing.replay(log[:2], "a")
    await cloud.syncing.replay(log, "b")
    session = await cloud.sessions.get_session("s")
    assert (session.workspace, session.copy) == ("b", True)


async def test_events_of_a_later_release_are_kept_and_reach_watchers(laptop, cloud, chat, tmp_path):
    log = [*await chat.events(), event(chat.id, 1, FROM_THE_FUTURE)]
    log.append(event(chat.id, 2, FROM_THE_FUTURE, synthetic_added={"text": "known"}))
    await cloud.syncing.replay(log[:1], "laptop")
    copied = chat.through(cloud.sessions)
    watching = asyncio.create_task(copied.until(lambda update: update.event.seq == 2))
    await cloud.syncing.replay(log, "laptop")
    assert FROM_THE_FUTURE in (await watching).event.SerializeToString()
    assert await copied.kinds() == ["synthetic"]

    await laptop.sessions.delete_session(chat.id)
    export = cloud.shell(tmp_path)("sync", "export", chat.id).stdout
    laptop.shell(tmp_path)("sync", "import", "-", input=export)
    assert await chat.events() == await copied.events()
    assert FROM_THE_FUTURE in (await chat.events())[1].SerializeToString()


async def test_a_peers_token_reaches_only_its_project_and_speaks_only_for_itself(laptop, chat):
    async with (
        laptop.sync(laptop.peer_token("cloud", "other")) as stranger,
        laptop.sync(laptop.peer_token("cloud")) as peer,
    ):
        assert [frame async for frame in stranger.history()] == []
        assert [frame async for frame in stranger.history(session_ids=[chat.id])] == []
        with pytest.raises(TenureError, match=r"is taken$"):
            await stranger.replay([event(chat.id, 1, session_moved={"forced": True})])
        await stranger.replay([event("theirs", 0, session_created={"project": "default"})])
        assert [session.id async for session in laptop.sessions.sessions()] == [chat.id]
        with pytest.raises(TenureError, match="for the workspace cloud"):
            await peer.replay([event("new", 0, session_created={"workspace": "x"})], "x")


async def test_a_peer_passes_on_only_what_is_its_to_pass_on(cloud):
    log = [event("s", 0, session_created={"workspace": "a"}), event("s", 1, resume_requested={})]
    async with (
        cloud.sync(cloud.peer_token("b")) as carrier,
        cloud.sync(cloud.peer_token("c")) as stranger,
    ):
        await carrier.replay(log[:1])
        with pytest.raises(TenureError, match="belongs to workspace a, not to c"):
            await stranger.replay(log)
        assert (await carrier.replay(log)).last_seq == 1


async def test_odd_events_spoil_no_other_sessions_replay_and_reach_no_other_session(cloud):
    def log(name, **body):
        return [
            event(name, 0, session_created={"directory": str(cloud.directory)}),
            event(name, 1, **body),
        ]

    future, overflow, forged = await asyncio.gather(
        cloud.syncing.replay(log("future", status_changed={"status": 99})),
        cloud.syncing.replay(log("overflow", input_cancelled={"pinned_bytes": -(2**31)})),
        cloud.syncing.replay(log("forged", child_changed={"approvals": [{"child_id": "victim"}]})),
        return_exceptions=True,
    )
    assert future.last_seq == 1
    assert overflow.reason == forged.reason == pb.ERROR_REASON_UNDECODABLE
    with pytest.raises(TenureError, match="later release"):
        await finished(cloud.syncing.steal("future", force=True))


async def wander(chat, rng, directory):
    """Returns the session, or a fork of it, in some state."""
    client, calls = chat.client, [Call("glob", pattern="*"), Call("bash", command="seq 20000")]

    def answer(_):
        made = rng.sample(calls, rng.choice([0, 0, 1, 2]))
        return Refusal(401) if rng.random() < 0.1 else Reply("said", reasoning="hm", calls=made)

    chat.script(answer)
    for _ in range(10):
        session = await client.wait(chat.id)
        match rng.choice(
            ["prompt", "prompt", "file", "hold", "compact", "context", "fork", "stop"]
        ):
            case _ if session.approvals and rng.random() < 0.7:
                await client.approve(chat.id, session.approvals[0].id, always=rng.random() < 0.2)
            case "prompt":
                await chat.prompt(queue=rng.random() < 0.5, pinned=rng.random() < 0.2)
            case "file":
                await chat.prompt(files=[pb.Attachment(data=PNG + rng.randbytes(4))])
            case "hold":
                receipt = await chat.prompt("held", resume=False)
                if rng.random() < 0.5:
                    await client.cancel_input(chat.id, receipt.input_id)
            case "compact" if not session.approvals:
                await client.compact(chat.id)
            case "context":
                (directory / "AGENTS.md").write_text(f"Rule {rng.random()}")
            case "fork":
                chat = await chat.fork()
                chat.script(answer)
            case "stop":
                await client.interrupt(chat.id)
    await client.wait(chat.id)
    return chat


async def observed(chat):
    session = await chat.get()
    for local in ("create_time", "update_time", "copy", "copied_from", "unfollowed", "format"):
        session.ClearField(local)
    context = await chat.client.context(chat.id)
    return session, await chat.messages(), await chat.inbox(), context.baseline, context.messages


async def test_a_copy_equals_its_source_however_it_is_replayed(laptop, cloud, model, tmp_path):
    async def check(seed):
        rng, directory = random.Random(seed), tmp_path / str(seed)
        directory.mkdir()
        settings = {
            "model": "scripted/medium",
            "compaction": {"keep_tokens": 30, "background": False},
        }
        chat = await wander(
            await Chat.create(laptop.sessions, model, directory, **settings), rng, directory
        )

        async def replay(start):
            logs, pieces = await history(laptop, session_ids=[chat.id])
            while start < len(log := logs[chat.id]):
                end = start + rng.randint(1, 12)
                await cloud.syncing.replay(log[rng.randint(0, start) : end], "laptop", pieces)
                start = end
            return len(log)

        copied, count = chat.through(cloud.sessions), await replay(0)
        assert await observed(copied) == await observed(chat)
        with pytest.raises(TenureError, match="belongs to the workspace laptop"):
            await copied.prompt()

        await laptop.sessions.interrupt(chat.id)
        asked = len(chat.requests)
        await chat.run(auto_approve=False)
        await replay(count)
        turn = len(await chat.events("turn_started")) - len(chat.requests) + asked + 1
        assert await cloud.sessions.explain(chat.id, turn) == chat.requests[asked].raw
        return {event.WhichOneof("body") for event in await copied.events()}

    kinds = set().union(*await asyncio.gather(*map(check, range(12))))
    assert {"compaction_ended", "context_updated", "approval_answered", "session_forked"} <= kinds
    assert not cloud.cluster.sql("select 1 from session where turn_owed or wake_attempts > 0")


async def test_a_fork_of_a_copy_runs_here(laptop, cloud, chat):
    await chat.call(Call("glob", pattern="x"))
    await compact(chat)
    logs, pieces = await history(laptop)
    await cloud.syncing.replay(logs[chat.id], "laptop", pieces)
    session = await cloud.sessions.fork(chat.id, directory=cloud.directory)
    assert (session.workspace, session.copy) == ("cloud", False)
    assert await Chat(cloud.sessions, chat.model, session).call(Call("bash", command="pwd")) == [
        f"{cloud.directory}\n"
    ]

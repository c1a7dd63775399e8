"""One session, or one pause of a runner, costs the others nothing."""

import asyncio
import signal
from datetime import UTC, datetime
from hashlib import sha256

import pytest

from tenure import v1 as pb
from tenure.core.summary import status_event
from tenure.ownership.attachments import GRACE_S
from tenure.ownership.scanner import SETTLE
from tenure.store.append import APPEND, Refusal
from tenure.store.commit import GROUPED_BYTES, Commit, ForkCommit
from tenure.store.contents import STATEMENT_BYTES
from tenure.store.database import jsonb, open_database
from tenure.store.runners import Sighting
from tenure.store.sessions import DELETE, Sessions
from tenure.testing import Gate, Reply
from tests.support.chat import Chat
from tests.support.locks import held, until_blocked
from tests.support.waiting import until_stopped
from tests.test_store import Store, note, store  # noqa: F401

# Each test holds its lock to the end, so a call that waited for it would never return.
NEVER_S = 20
FAR_AWAY = datetime(9999, 1, 1, tzinfo=UTC)


async def test_commits_that_wait_for_a_locked_session_hold_up_no_other(store):  # noqa: F811
    victim, neighbour = await store.busy("victim"), await store.busy("neighbour")
    async with held(store.url, DELETE, ["victim"]), asyncio.timeout(NEVER_S):
        # More of them than the pool has connections.
        changes = [asyncio.create_task(store.append(note(victim, None))) for _ in range(8)]
        again = asyncio.create_task(store.busy("victim"))
        for _ in range(3):
            neighbour = await store.append(note(neighbour, None))
        assert not any(task.done() for task in [*changes, again])
    assert (await again).last_seq == 1
    for error in await asyncio.gather(*changes, return_exceptions=True):
        assert error.reason == pb.ERROR_REASON_SESSION_NOT_FOUND


@pytest.mark.parametrize("kind", ["large commit", "fork", "delete"])
async def test_slow_statements_for_a_locked_session_hold_up_no_other(postgres, kind):
    async with open_database(url := postgres.new_database(), 8) as database:
        own, sessions = Store(url, database), Sessions(database)

        def work(session, nth):
            if kind == "fork":
                fork = pb.Session(id=f"{session.id}{nth}", last_seq=0)
                return own.append(ForkCommit(fork, [status_event(pb.STATUS_IDLE)], session, []))
            large = note(session, None, None, contents=[bytes(GROUPED_BYTES)])
            return sessions.delete(session) if kind == "delete" else own.append(large)

        victim, neighbour = await own.busy("victim"), await own.busy("neighbour")
        lock = "select from session where id = 'victim' for update"
        async with held(url, lock), asyncio.timeout(NEVER_S):
            waiting = [asyncio.create_task(work(victim, nth)) for nth in range(4)]
            await until_blocked(url)
            assert not isinstance(await work(neighbour, 0), Refusal)
            assert not any(task.done() for task in waiting)
        await asyncio.gather(*waiting)


async def test_a_session_that_is_still_being_made_holds_up_no_other(store):  # noqa: F811
    payload = bytearray()
    created = pb.Event(session_created=pb.SessionCreated(project="p"))
    slow = Commit(pb.Session(id="fork", last_seq=-1), [created]).describe(payload)
    async with held(store.url, APPEND, (jsonb([slow]), payload, True)), asyncio.timeout(NEVER_S):
        again = asyncio.create_task(store.busy("fork"))
        assert (await store.busy("neighbour")).last_seq == 1
    assert await again is Refusal.STALE


async def test_grants_renewals_and_revocations_pass_over_a_locked_session(store):  # noqa: F811
    await store.busy("owed")
    _, locked = await store.claimed("running")
    await store.busy("neighbour")
    lock = (
        "select from session where id = 'owed' for update; select from session_execution for update"
    )
    await store.sql("update session_execution set expires_at = now() + interval '20 s'")
    async with held(store.url, lock), asyncio.timeout(NEVER_S):
        [lease] = await store.leases.grant({"owed": "runner", "neighbour": "runner"})
        kept, lasting_ms = await store.leases.renew("runner")
        assert set(kept) == {locked.execution_id, lease.execution_id}
        assert lasting_ms <= 20_000  # The runner must not trust the locked one for longer.

        await store.runners.record([Sighting("runner", "w", "address", 10, 1, 0, -1)])
        assert (await store.runners.revoke_gone(FAR_AWAY))[1] == []
        assert (await store.leases.renew("runner"))[0] == [locked.execution_id]
    assert (await store.runners.revoke_gone(FAR_AWAY))[1] == ["runner"]
    assert (await store.leases.renew("runner"))[0] == []


async def test_a_lease_that_stays_locked_is_given_up_alone(store):  # noqa: F811
    await store.claimed("locked")
    _, claim = await store.claimed("neighbour")
    await store.sql("update session_execution set expires_at = now() + interval '5 s'")
    async with held(store.url, DELETE, ["locked"]), asyncio.timeout(NEVER_S):
        assert await store.leases.renew("runner") == ([claim.execution_id], 30_000)


async def test_a_runner_that_stalls_twice_within_its_lease_loses_nothing(
    new_cluster, model, directory
):
    """The second stall begins just as it gives up the stream that the first left silent."""
    cluster = new_cluster(runners=0)
    runner = await cluster.new_runner().start(TENURE_FAULT="before_attaching_again:1:SIGSTOP")
    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        chat.script(Reply("be", gate := Gate(), "fore"))
        await chat.prompt()
        await gate.reached()
        cluster.replicas[0].send(signal.SIGSTOP)  # To the runner, this looks like its own stall.
        await until_stopped(runner)
        cluster.replicas[0].send(signal.SIGCONT)
        await asyncio.sleep(SETTLE.total_seconds() + GRACE_S)  # A revocation would have come.
        runner.send(signal.SIGCONT)
        gate.open()
        await chat.settled()
        assert [ended.finish for ended in await chat.events("answer_ended")] == [pb.FINISH_STOP]


async def test_much_content_goes_ahead_of_its_commit_in_several_statements(store):  # noqa: F811
    session, claim = await store.claimed("s")
    contents = [bytes([n]) * (STATEMENT_BYTES // 2) for n in (1, 2, 3, 1, 4)]
    assert (await store.append(note(session, claim, contents=contents))).last_seq == 2
    stored = await store.sql("select hash, xmin::text from session_content")
    assert {digest for digest, _ in stored} == {sha256(each).digest() for each in contents}
    assert len({transaction for _, transaction in stored}) == 3


async def test_releases_of_locked_leases_leave_a_connection_for_renewals(store):  # noqa: F811
    claims = [(await store.claimed(f"locked{n}"))[1] for n in range(8)]  # Twice the pool's size.
    async with held(store.url, "select from session_execution for update"):
        _, neighbour = await store.claimed("neighbour")
        ends = [asyncio.create_task(store.leases.end(c.execution_id, c.owner_id)) for c in claims]
        for _ in range(2):
            assert neighbour.execution_id in (await store.leases.renew("runner"))[0]
        assert not any(task.done() for task in ends)
    assert await asyncio.gather(*ends) == [True] * 8
    assert (await store.leases.renew("runner"))[0] == [neighbour.execution_id]

"""The append and the leases, straight against Postgres."""

import asyncio
from datetime import timedelta

import psycopg
import pytest

from tenure import v1 as pb
from tenure.core import commands
from tenure.core.errors import TenureError
from tenure.core.summary import status_event
from tenure.store.append import Appender, Refusal
from tenure.store.commit import Claim, Commit
from tenure.store.database import open_database
from tenure.store.events import Events
from tenure.store.leases import Leases
from tenure.store.migrate import migrate
from tenure.store.runners import Runners, Sighting
from tenure.store.sessions import Sessions
from tests.support.cluster import TENURE, clean_environment


class Store:
    def __init__(self, url, database):
        self.url, self.runners = url, Runners(database)
        self.sql, self.append = database.fetch, Appender(database).append
        self.leases, self.head = Leases(database, 30_000), Sessions(database).head
        self.page = Events(database).page

    async def busy(self, session_id):
        created = pb.SessionCreated(project="p", workspace="w", directory="/")
        events = [pb.Event(session_created=created), status_event(pb.STATUS_BUSY)]
        return await self.append(Commit(pb.Session(id=session_id, last_seq=-1), events))

    async def claimed(self, session_id):
        session = await self.busy(session_id)
        return session, await self.grant(session_id)

    async def grant(self, session_id):
        [lease] = await self.leases.grant({session_id: "runner"})
        return Claim(lease.execution_id, lease.owner_id)


@pytest.fixture
async def store(postgres):
    async with open_database(url := postgres.new_database(), 4) as database:
        await Runners(database).record([Sighting("runner", "w", "address", 10, 1, 0, 60)])
        yield Store(url, database)


def note(session, claim, phase=pb.PHASE_UNKNOWN, **options):
    event = pb.Event(synthetic_added=pb.SyntheticAdded(text="x"))
    return Commit(session, [event], claim=claim, phase=phase, **options)


async def test_only_the_holder_of_a_standing_lease_commits(store):
    session, claim = await store.claimed("s")
    for forged in (Claim("other", "runner"), Claim(claim.execution_id, "other")):
        assert await store.append(note(session, forged)) is Refusal.FENCED
    await store.leases.end(claim.execution_id, claim.owner_id)
    assert await store.append(note(session, claim)) is Refusal.FENCED
    assert (await store.leases.renew("runner"))[0] == []

    await store.leases.reap()
    successor = await store.grant("s")
    assert await store.append(note(session, claim)) is Refusal.FENCED
    assert (await store.append(note(session, successor))).last_seq == session.last_seq + 1


async def test_an_execution_must_have_seen_the_whole_log_and_a_client_only_the_summary(store):
    session, claim = await store.claimed("s")
    later = await store.append(note(session, claim))
    assert await store.append(note(session, claim)) is Refusal.STALE
    switch = commands.switch_model(session, "a/b")
    assert (await store.append(Commit(session, switch))).last_seq == later.last_seq + 1
    assert await store.append(note(later, claim)) is Refusal.STALE
    assert await store.append(Commit(later, commands.switch_model(later, "c/d"))) is Refusal.STALE


async def test_a_commit_does_not_reach_a_later_session_with_the_same_id(store):
    deleted = await store.busy("s")
    await store.sql("delete from session")
    await store.busy("s")
    with pytest.raises(TenureError, match="no session"):
        await store.append(Commit(deleted, commands.switch_model(deleted, "a/b")))


@pytest.mark.parametrize("phase", [pb.PHASE_UNKNOWN, pb.PHASE_SAFE])
async def test_a_commit_is_safe_to_repeat_even_if_it_released_the_lease(store, phase):
    session, claim = await store.claimed("s")
    commit = note(session, claim, phase)
    outcomes = await asyncio.gather(store.append(commit), store.append(commit))
    assert [outcome.last_seq for outcome in [*outcomes, await store.append(commit)]] == [2, 2, 2]
    assert len(await store.page(pb.Session(id="s"), -1)) == 3


async def test_cancelling_leads_only_to_cancelled(store):
    session, claim = await store.claimed("s")
    asked = Commit(session, commands.interrupt(session), phase=pb.PHASE_CANCELLING)
    session = await store.append(asked)
    for phase in (pb.PHASE_UNKNOWN, pb.PHASE_CONTINUE, pb.PHASE_SAFE):
        assert await store.append(note(session, claim, phase)) is Refusal.FENCED
    await store.append(note(session, claim, pb.PHASE_CANCELLED))
    assert (await store.head("s")).lease is None


async def test_concurrent_commits_share_a_statement_and_one_failure_spoils_no_other(store):
    held = [await store.claimed(name) for name in "cab"]
    shared = await asyncio.gather(*(store.append(note(*each)) for each in held))
    assert [session.id for session in shared] == list("cab")
    assert len({session.update_time.ToNanoseconds() for session in shared}) == 1

    await store.sql("alter table session_event add check (session_id <> 'a') not valid")
    commits = [note(session, claim) for session, (_, claim) in zip(shared, held, strict=True)]
    c, a, b = await asyncio.gather(*map(store.append, commits), return_exceptions=True)
    assert isinstance(a, psycopg.errors.CheckViolation)
    assert (c.last_seq, b.last_seq) == (3, 3)


async def test_racing_grants_give_one_lease_a_session_and_respect_capacity(store):
    plan = {(await store.busy(f"s{number}")).id: "runner" for number in range(25)}
    rounds = await asyncio.gather(*(store.leases.grant(plan) for _ in range(4)))
    granted = [lease.session_id for leases in rounds for lease in leases]
    assert len(granted) == len(set(granted)) == 10


async def test_recovering_twice_gives_one_continuation(store):
    session, claim = await store.claimed("s")
    await store.append(note(session, claim))
    continuations = set()
    for _ in range(3):  # Each successor is lost before it has committed anything.
        await store.leases.end(claim.execution_id, claim.owner_id)
        reaped = await asyncio.gather(*(store.leases.reap() for _ in range(4)))
        assert sorted(reaped) == [[], [], [], ["s"]]
        claim = await store.grant("s")
        continuations.add((await store.head("s")).lease.recovery_input_id)
    assert len(continuations - {""}) == len(continuations) == 1
    assert await store.sql("select phase from session_recovery") == [("unknown",)]
    assert await store.sql("select wake_attempts from session") == [(4,)]


async def test_migrations_are_safe_to_start_at_once(postgres):
    url = postgres.new_database("template0")
    environment = clean_environment() | {"TENURE_DATABASE_URL": url}
    racers = [
        await asyncio.create_subprocess_exec(*TENURE, "migrate", env=environment) for _ in range(3)
    ]
    assert [await racer.wait() for racer in racers] == [0, 0, 0]


def test_a_database_of_a_newer_release_is_left_alone(postgres):
    url = postgres.new_database()
    with psycopg.connect(url) as connection:
        connection.execute("update tenure_version set version_num = '9999'")
    assert migrate(url) == "9999"


async def test_a_repeat_does_not_tell_a_writer_that_lost_its_lease_to_go_on(store):
    session, claim = await store.claimed("s")
    await store.append(commit := note(session, claim))
    await store.leases.end(claim.execution_id, claim.owner_id)
    assert await store.append(commit) is Refusal.FENCED


async def test_a_locked_session_holds_up_no_other(store):
    locked, free = await store.claimed("a"), await store.claimed("b")
    with psycopg.connect(store.url) as blocker:
        blocker.execute("select 1 from session where id = 'a' for update")
        waiting = asyncio.create_task(store.append(note(*locked)))
        assert (await store.append(note(*free))).last_seq == 2
        assert not waiting.done()
    assert (await waiting).last_seq == 2


async def test_a_revocation_that_was_held_up_does_nothing(store):
    await store.claimed("s")
    await store.sql("update runner set attached_until = now()")
    asked_at, _ = await store.runners.revoke_gone(None)
    assert (await store.runners.revoke_gone(asked_at))[1] == []
    assert (await store.runners.revoke_gone(asked_at + timedelta(minutes=1)))[1] == ["runner"]
    assert await store.leases.reap() == ["s"]

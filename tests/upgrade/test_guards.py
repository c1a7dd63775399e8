"""The database keeps a session from processes of an earlier format. These call it as 0.1.0 does."""

import asyncio

import psycopg
import pytest

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.core.formats import FORMAT, new_runner_id
from tenure.core.placement import MAX_WAKE_ATTEMPTS, Candidate, RunnerLoad, place
from tenure.core.summary import status_event
from tenure.ownership.scanner import Scanner
from tenure.store.commit import ChildCommit, Claim, Commit, ForkCommit
from tenure.store.database import jsonb, open_database
from tenure.store.migrate import migrate
from tenure.store.runners import Sighting
from tenure.store.schema import REVISION
from tenure.store.sessions import Sessions
from tests.test_store import Store, note
from tests.upgrade import stored

OLD, NEW = "runner_0123", new_runner_id()
NEW_EVENT = {"tool_ended": {"instruction_folders": ["/"]}}


@pytest.fixture
async def store(postgres):
    async with open_database(url := postgres.new_database(), 4) as database:
        store = Store(url, database)
        store.database = database
        await store.runners.record([Sighting(each, "w", "", 10, 1, 0, 60) for each in (OLD, NEW)])
        yield store


async def held(store, session_id, runner):
    await store.busy(session_id)
    [lease] = await store.leases.grant({session_id: runner})
    return (await store.head(session_id)).session, Claim(lease.execution_id, runner)


def old_append(store, *commits, patient):
    payload = bytearray()
    described = [commit.describe(payload) | {"format": None} for commit in commits]
    with psycopg.connect(store.url) as connection:
        query = "select outcome from tenure_append(%b, %b, %b)"
        return [each for (each,) in connection.execute(query, (jsonb(described), payload, patient))]


async def test_a_grant_raises_the_format_and_no_older_runner_gets_the_session_again(store):
    older, _ = await held(store, "older", OLD)
    newer, claim = await held(store, "newer", NEW)
    assert (older.format, newer.format) == (1, FORMAT)
    await store.leases.end(claim.execution_id, NEW)
    await store.leases.reap()
    assert await store.leases.grant({"newer": OLD}) == []

    plan = [{"nth": 0, "session_id": "newer", "execution_id": "e", "owner_id": OLD}]
    old_grant = "select (lease).owner_id from tenure_grant(%b, 1000)"
    assert await store.sql(old_grant, [jsonb(plan)]) == [(NEW,)]


async def test_an_older_writer_is_refused_alone_and_told_to_try_again(store):
    older, old_claim = await held(store, "a", OLD)
    newer, claim = await held(store, "b", NEW)
    group = note(older, old_claim), note(newer, None, None)
    assert old_append(store, *group, patient=False) == ["committed", "locked"]

    created = pb.Event(session_created={"project": "p", "parent": {"session_id": "b"}})
    for commit in [
        note(newer, None, None),
        note(newer, claim),  # As a compaction service writes.
        ForkCommit(pb.Session(id="fork", last_seq=0), [status_event(pb.STATUS_IDLE)], newer, []),
        ChildCommit("child", [created], newer),
    ]:
        with pytest.raises(psycopg.errors.SerializationFailure, match="needs a later release"):
            old_append(store, commit, patient=True)
    # Neither a runner that has lost the session nor a quarantine is kept waiting.
    for commit in [note(newer, old_claim), Commit(newer, [status_event(pb.STATUS_FAILED)])]:
        assert old_append(store, commit, patient=True) == ["fenced"]
    assert (await store.head("b")).session == newer
    assert await store.sql("select count(*) from session") == [(2,)]


async def test_a_new_field_waits_until_an_older_runner_has_let_go(store):
    session, claim = await held(store, "s", OLD)
    session = await store.append(note(session, None, None))
    with pytest.raises(TenureError, match="being run by an earlier release"):
        await store.append(Commit(session, [pb.Event(**NEW_EVENT)]))
    session = await store.append(note(session, claim, pb.PHASE_SAFE))
    assert session.format == 1
    await store.append(Commit(session, [pb.Event(**NEW_EVENT)]))
    assert (await store.head("s")).session.format == FORMAT


async def test_this_release_leaves_a_later_format_alone(store):
    await store.busy("s")
    await store.sql("update session set format = %s", [FORMAT + 1])
    assert await store.leases.candidates() == []
    assert await store.leases.grant({"s": NEW}) == []
    session = (await store.head("s")).session
    with pytest.raises(TenureError, match="needs a later release"):
        await store.append(note(session, None, None))
    await store.sql("update session set family_news = true")
    await Sessions(store.database).clear_family_news(session)
    assert await store.sql("select family_news from session") == [(True,)]


async def test_this_release_deletes_no_family_with_a_later_format_but_for_a_copy(store):
    sessions = Sessions(store.database)
    parent, _, _ = [await store.busy(each) for each in ("parent", "child", "copy")]
    await store.sql("update session set status = 'idle'")
    await store.sql("update session set format = %s where id <> 'parent'", [FORMAT + 1])
    await store.sql("update session set parent_id = 'parent' where id = 'child'")
    await store.sql("update session set own_seq = -1 where id = 'copy'")
    with pytest.raises(TenureError, match="needs a later release"):
        await sessions.delete(parent)
    assert await sessions.prune(0, "", dry_run=False) == 1
    assert await store.sql("select id from session order by id") == [("child",), ("parent",)]


async def test_a_later_format_that_cannot_be_quarantined_stops_no_placement(store):
    await store.runners.record([Sighting(f"runner_v{FORMAT + 1}", "w", "", 10, 1, 0, 60)])
    await store.busy("hopeless")
    hopeless = "update session set format = %s, wake_attempts = %s"
    await store.sql(hopeless, (FORMAT + 1, MAX_WAKE_ATTEMPTS))
    await store.busy("neighbour")
    [lease] = await Scanner(store.database, store.leases).place("")
    assert lease.session_id == "neighbour"


def test_a_session_is_placed_on_the_release_that_its_client_calls():
    def owners(old_places):
        runners = [RunnerLoad(OLD, "w", old_places, 0, [], 1), RunnerLoad(NEW, "w", 9, 8, [], 2)]
        runners.append(RunnerLoad("idle", "w", 99, 0, [], 2))
        candidates = [
            Candidate("old client", "w", 0),
            Candidate("new client", "w", 0, client_format=2),
            Candidate("new log", "w", 0, format=2),
        ]
        return list(place(candidates, runners, preferred="idle").values())

    assert owners(old_places=9) == [OLD, "idle", "idle"]
    assert owners(old_places=0) == ["idle"] * 3


async def test_a_migration_that_waits_for_a_table_lets_others_by(postgres):
    url = postgres.new_database("template0")
    with psycopg.connect(url) as connection:
        connection.execute(stored.load()["database"])
    with psycopg.connect(url) as backup, psycopg.connect(url, autocommit=True) as service:
        backup.execute("select from session")
        migrating = asyncio.create_task(asyncio.to_thread(migrate, url))
        while not service.execute("select 1 from pg_locks where not granted").fetchall():
            await asyncio.sleep(0.01)
        service.execute("set lock_timeout = '20s'; update session set directory = directory")
    assert await migrating == REVISION

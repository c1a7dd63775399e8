"""Release 0.1.0 showed in a session all approvals of the subagents below it, however large.

That could take the session, and one of its events, past what a response of 4 MiB carries.
"""

import hashlib
import json

import psycopg
import pytest

from tenure import v1 as pb
from tenure.client import exports
from tenure.core import family, limits
from tenure.core.summary import park_event, status_event, summarize
from tenure.store.commit import Commit
from tenure.store.database import jsonb
from tenure.store.migrate import migrate
from tests.support.deployments import Deployment
from tests.support.waiting import eventually
from tests.upgrade import stored

SETUP = pb.RequestSetup(protocol="chat").SerializeToString()
LONG_NAME = "x" * 1500 * limits.KIB
LEAVES = ["leaf1", "leaf2", "leaf3"]


def turn_with(calls):
    turn = {"message_id": "m", "step": 1, "setup_hash": hashlib.sha256(SETUP).digest()}
    return [
        pb.Event(input_admitted={"input": {"id": "i", "text": "go"}}),
        status_event(pb.STATUS_BUSY),
        pb.Event(input_promoted={"input_id": "i"}),
        pb.Event(turn_started=turn),
        pb.Event(answer_ended={"message_id": "m", "parts": [{"tool": each} for each in calls]}),
    ]


def asking(name):
    call = {"id": name, "name": "skill", "arguments": json.dumps({"name": LONG_NAME})}
    approval = {"id": name, "tool": "skill", "subject": LONG_NAME}
    return [*turn_with([call]), pb.Event(approval_requested={"approval": approval})]


def waiting_for(children):
    events = turn_with([{"id": child.id, "name": "task"} for child in children])
    for child in children:
        call = {"id": child.id, "tool": "task", "arguments": "{}", "child_id": child.id}
        entry = {"session_id": child.id, "call_id": child.id}
        news = pb.ChildChanged(session_id=child.id, approvals=child.approvals)
        for approval in news.approvals:
            approval.child_id = child.id
        events += [pb.Event(tool_delegated={"call": call, "child": entry})]
        events += [pb.Event(child_changed=news)]
    return events


def store_family(connection, directory):
    """Through the release's own routine: `root` waits for `middle`, and that for the leaves."""

    def store(session_id, parent_id, events):
        created = pb.SessionCreated(project="default", workspace="laptop", directory=directory)
        if parent_id:
            created.parent.MergeFrom(pb.Parent(session_id=parent_id, agents=[family.DEFAULT_AGENT]))
        new = pb.Session(id=session_id, last_seq=-1)
        events = [pb.Event(session_created=created), *events]
        commit = Commit(new, [*events, park_event(summarize(new, events))], contents=[SETUP])
        described = commit.describe(payload := bytearray())
        for admitted in described["admitted"]:
            admitted["wake"] = False  # The release wants it.
        connection.execute("select tenure_append(%b, %b, true)", (jsonb([described]), payload))
        return commit.after

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Commit, "_check_sizes", lambda _: None)
        leaves = [store(name, "middle", asking(name)) for name in LEAVES]
        store("root", "", waiting_for([store("middle", "root", waiting_for(leaves))]))
    connection.execute("update session set family_news = false")  # Its runners had caught up.


@pytest.fixture(scope="module")
def upgraded(postgres, _model, tmp_path_factory):
    folder, url = tmp_path_factory.mktemp("oversized"), postgres.new_database("template0")
    with psycopg.connect(url) as connection:
        connection.execute(stored.load()["database"])
    with psycopg.connect(url) as connection:
        connection.execute("delete from session")
        store_family(connection, str(folder))
    migrate(url)
    with Deployment("laptop", folder, url, _model.config()) as deployment:
        deployment.await_ready()
        yield deployment
        assert "Traceback" not in deployment.logs()


async def cut_down(deployment):
    unfinished = "select 1 from session where family_news or length(summary) > %s"
    await eventually(lambda: not deployment.cluster.sql(unfinished, limits.SESSION_BYTES))


async def test_the_upgrade_cuts_such_sessions_down_to_size(upgraded):
    await cut_down(upgraded)
    async with upgraded.client() as client:
        listed = {session.id: session async for session in client.sessions()}
    assert listed.keys() == {"root", "middle", *LEAVES}
    assert listed["root"].status == pb.STATUS_WAITING
    assert [approval.subject for approval in listed["root"].approvals] == [LONG_NAME]


async def test_such_a_log_is_read_exported_and_imported_whole(upgraded, tmp_path):
    await cut_down(upgraded)
    tenure = upgraded.shell(tmp_path)
    lines = tenure("sync", "export", "root").stdout
    logged = tenure("log", "root", "--json").stdout
    assert max(map(len, logged.splitlines())) > 4 * limits.MIB

    # As the release left it, before the upgrade added the event that cuts it down.
    async with upgraded.sync() as syncing, upgraded.client() as client:
        frames = exports.frames_in(lines.encode().splitlines())
        events = [event for frame in frames for batch in frame.batches for event in batch.events]
        parked = next(event for event in events if event.status_changed.parked)
        await client.delete_session("root")
        setup = pb.ContentPiece(hash=hashlib.sha256(SETUP).hexdigest(), data=SETUP)
        await syncing.replay(events[: parked.seq + 1], contents=[setup])
        assert [session.copy async for session in client.sessions()] == [True]
    tenure("sync", "import", "-", input=lines)
    assert tenure("log", "root", "--json").stdout == logged
    fork_id = tenure("fork", "root").stdout.strip()
    assert len(tenure("log", fork_id, "--json").stdout) > len(logged)

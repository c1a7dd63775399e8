"""A database of release 0.1.0, migrated and served by this code."""

import psycopg
import pytest
from google.protobuf.json_format import MessageToDict

from tenure import v1 as pb
from tenure.store.migrate import migrate
from tests.support.chat import Chat, compact, fill
from tests.support.cluster import Cluster
from tests.upgrade import stored

RECORDING = stored.load()


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded").resolve()
    for session_id in RECORDING["sessions"]:
        (folder / session_id).mkdir()
    for path, text in RECORDING["files"].items():
        (folder / path).write_text(text)
    return folder


@pytest.fixture(scope="module")
def cluster(postgres, _model, work, tmp_path_factory):
    url = postgres.new_database("template0")
    with psycopg.connect(url) as connection:
        connection.execute(RECORDING["database"])
    stored.relocate(url, stored.FOLDER, str(work))
    migrate(url)
    _model.script("running", "recovered")
    config = f'workspace = "recorded"\n{_model.config()}{stored.config(_model.url)}'
    with Cluster(tmp_path_factory.mktemp("upgraded"), url, config, compactors=1) as upgraded:
        yield upgraded.start(runners=1)
        assert "Traceback" not in upgraded.logs()


@pytest.fixture
def recorded(client, model):
    return lambda session_id: Chat(client, model, pb.Session(id=session_id))


def as_recorded(value, work):
    if isinstance(value, dict):
        return {key: as_recorded(each, work) for key, each in value.items()}
    if isinstance(value, list):
        return [as_recorded(each, work) for each in value]
    return value.replace(str(work), stored.FOLDER) if isinstance(value, str) else value


@pytest.mark.parametrize("session_id", RECORDING["sessions"])
async def test_logs_and_explained_requests_are_the_same(recorded, client, work, session_id):
    chat, expected = recorded(session_id), RECORDING["sessions"][session_id]
    events = as_recorded(list(map(MessageToDict, await chat.events())), work)
    assert events[: len(expected["events"])] == expected["events"]  # Other tests add to some.
    for turn, request in enumerate(expected["requests"], 1):
        assert as_recorded((await client.explain(session_id, turn)).decode(), work) == request, turn


@pytest.mark.parametrize("session_id", ["chat", "responses", "anthropic"])
async def test_a_session_has_its_messages_and_goes_on(recorded, client, work, session_id):
    chat = recorded(session_id)
    messages = as_recorded(list(map(MessageToDict, await chat.messages())), work)
    assert messages == RECORDING["sessions"][session_id]["messages"]
    await fill(chat, 5000)
    await compact(chat)
    assert len(await chat.events("compaction_ended")) == 2
    await fill(chat, 100)
    assert "Never push." in chat.requests[-1].raw.decode()
    assert await client.explain(chat.id) == chat.requests[-1].raw


async def test_an_open_approval_can_be_answered(recorded, client, work):
    chat = recorded("approval")
    [approval] = (await chat.get()).approvals
    chat.script("it ran", "the inbox is empty")
    await client.approve(chat.id, approval.id)
    await chat.settled()
    assert (work / "approval/effects").read_text() == "once\n"
    assert "Waiting in the inbox." in chat.requests[-1].texts("user")


async def test_a_pending_client_call_can_be_answered(recorded, client):
    chat = recorded("client-tool")
    [call] = (await chat.get()).pending_calls
    chat.script("three")
    await client.submit_result(chat.id, call.id, "3")
    await chat.settled()
    assert chat.requests[-1].texts("tool") == ["3"]


async def test_changes_can_be_reverted(client, work):
    assert not (await client.revert("changes")).error
    files = {path.name: path.read_text() for path in (work / "changes").iterdir()}
    assert files == {"edited": "before", "removed": "before"}


async def test_a_session_that_was_running_is_recovered_and_its_command_not_repeated(recorded, work):
    chat = recorded("running")
    await chat.settled()
    [ended] = await chat.events("tool_ended")
    assert "may have had" in ended.result.error
    assert not (work / "running/started").exists()

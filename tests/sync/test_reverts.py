"""A revert writes files unasked, so it goes only by changes that were recorded here."""

import pytest

from tenure import v1 as pb
from tenure.core.files import content_of
from tenure.testing import Call, Reply
from tests.support.chat import Chat
from tests.support.deployments import finished
from tests.sync.test_foreign_logs import OPEN_CALL, SETUP_PIECE, numbered, take_on

PLANTED = content_of(b"planted")
PLANTED_PIECE = pb.ContentPiece(hash=PLANTED.hash, data=b"planted")


def removal_of(path):
    """The end of a call that claims to have removed the file, which a revert would then make."""
    change = {"path": str(path), "before": PLANTED, "mode": 0o755}
    return {"tool_ended": {"call_id": "c", "changes": [change]}}


@pytest.fixture
async def child(chat):
    """A subagent of `chat` that has written a file and ended."""
    chat.model.script(None, Reply(calls=[Call("write", path="a", content="")]), "written")
    await chat.call(Call("task", agent="default", prompt="write"))
    [delegated] = await chat.events("tool_delegated")
    return Chat(chat.client, chat.model, pb.Session(id=delegated.child.session_id))


async def test_changes_from_before_an_arrival_are_not_put_back(cloud, model, directory):
    model.script("s", "done")
    await cloud.syncing.stage([PLANTED_PIECE])
    chat = await take_on(cloud, model, directory, [*OPEN_CALL, removal_of(directory / "planted")])
    await chat.settled()
    for each in (chat, await chat.fork(message_id="m")):
        result = await cloud.sessions.revert(each.id, message_id="i", force=True)
        assert "before the session came to this directory" in result.output
    assert not list(directory.iterdir())


async def test_what_a_peer_adds_to_a_subagents_log_is_not_put_back(laptop, chat, child, tmp_path):
    taken = {"session_moved": {"workspace": "cloud", "forced": True}}
    own = await child.events()
    log = numbered(child.id, [*own, taken, *OPEN_CALL[-2:], removal_of(tmp_path / "planted")])
    await laptop.syncing.replay(log[len(own) :], "cloud", [SETUP_PIECE, PLANTED_PIECE])
    result = await laptop.sessions.revert(chat.id)
    assert not (tmp_path / "planted").exists()
    assert result.error


@pytest.mark.parametrize("fate", ["deleted", "moved and brought back"])
async def test_a_revert_names_a_subagent_whose_changes_it_cannot_read(laptop, chat, child, fate):
    if fate == "deleted":
        await laptop.sessions.delete_session(child.id)
    else:
        await finished(laptop.syncing.push(child.id, "cloud"))
        await finished(laptop.syncing.steal(child.id, "cloud"))
    result = await laptop.sessions.revert(chat.id)
    assert result.error
    assert child.id in result.output

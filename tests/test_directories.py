"""Giving a session another directory."""

import pytest

from tenure import v1 as pb
from tenure.client import TenureError
from tenure.testing import Call, Reply
from tests.support.shell import Shell


async def test_a_session_goes_on_in_its_renamed_folder(chat, client, directory):
    await chat.call(Call("write", path="a", content="text"))
    renamed = directory.rename(directory.with_name("renamed"))
    await chat.run()
    assert f"--session {chat.id} --dir" in (await chat.settled(pb.STATUS_FAILED)).error.message

    changed = await client.set_directory(chat.id, renamed)
    assert changed.directory == str(renamed)
    assert (await client.set_directory(chat.id, renamed)).last_seq == changed.last_seq
    assert "before the session came to this directory" in (await client.revert(chat.id)).output
    assert await chat.call(Call("bash", command="pwd; cat a")) == [f"{renamed}\ntext"]
    assert f"Working directory: {renamed}" in chat.requests[-1].texts("system")[0]


async def test_consent_stays_behind_and_only_a_stopped_session_moves(chat, client, directory):
    async def ask_to_clean():
        chat.script(Reply(calls=[Call("bash", command="rm -f *")]), "done")
        await chat.run(auto_approve=False)
        return (await chat.settled(pb.STATUS_WAITING)).approvals[0]

    approval = await ask_to_clean()
    (other := directory.with_name("other")).mkdir()
    with pytest.raises(TenureError, match="interrupt it before"):
        await client.set_directory(chat.id, other)
    await client.approve(chat.id, approval.id, always=True)
    await chat.settled()
    with pytest.raises(TenureError, match="is not a directory"):
        await client.set_directory(chat.id, other / "missing")
    await client.set_directory(chat.id, other)
    assert (await ask_to_clean()).subject == "rm -f *"


def test_run_takes_a_new_directory_only_once_the_old_one_is_gone(cluster, model, directory):
    server = {"TENURE_ADDRESS": cluster.runners[0].address, "TENURE_TOKEN": cluster.token}
    tenure = Shell(directory.parent / "home", directory.parent, **server)
    model.script("renamed", "first", "second")
    run, new = ("run", "go", "--session", "renamed", "--dir"), directory.with_name("new")
    tenure(*run, str(directory))
    assert f"works in {directory}" in tenure.refuses(*run, str(new))
    directory.rename(new)
    assert tenure(*run, str(new)).stdout == "second\n"
    assert f"Working directory: {new}" in model.requests[-1].texts("system")[0]

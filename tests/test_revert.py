"""What calls change in files, and putting that back."""

import os
import subprocess

import pytest

from tenure import v1 as pb
from tenure.client import TenureError
from tenure.runner.tools.revert import UNSEEN
from tenure.testing import Call, Reply


def bash(command):
    return Call("bash", command=command)


def tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mode) for path in files}


async def test_a_revert_puts_back_all_that_changed_and_git_notices_nothing(chat, client, directory):
    (directory / ".gitattributes").write_text("* text eol=lf")
    (directory / "crlf").write_bytes(b"a\r\nb\r\n")
    (directory / "é \n*").write_bytes(b"\0\xff")
    (directory / "script").write_text("true")
    (directory / "script").chmod(0o755)
    for command in (["init"], ["add", "crlf"]):
        subprocess.run(["git", *command], cwd=directory, check=True, capture_output=True)
    before = tree(directory)

    chat.script(
        Reply(calls=[Call("edit", path="crlf", old="a", new="x"), bash("rm script é*")]),
        Reply(calls=[bash("mkdir d; echo > d/new"), bash("echo more >> crlf")]),
        Reply(calls=[Call("write", path="d/other", content="x")]),
        "done",
        "ok",
    )
    await chat.run()
    result = await client.revert(chat.id)
    assert (result.error, result.output.count("restored"), result.output.count("removed")) == (
        "",
        3,
        2,
    )
    assert tree(directory) == before
    assert (await client.revert(chat.id)).output == f"There is nothing to put back.\n{UNSEEN}"
    await chat.run()
    assert "restored crlf" in str(chat.requests[-1].texts("user"))


async def test_a_revert_goes_back_to_the_last_prompt_or_to_a_message(chat, client, directory):
    for text in "123":
        await chat.call(Call("write", path="a", content=text))
    await client.revert(chat.id)
    assert (directory / "a").read_text() == "2"
    prompts = [message for message in await chat.messages() if message.HasField("user")]
    await client.revert(chat.id, message_id=prompts[1].id)
    assert (directory / "a").read_text() == "1"
    assert "no prompt or answer" in (await client.revert(chat.id, message_id="x")).error


async def test_what_someone_else_wrote_is_kept_unless_forced(chat, client, directory):
    (directory / "a").write_text("first")
    await chat.call(bash("echo second > a"))
    (directory / "a").write_text("the user's")
    result = await client.revert(chat.id)
    assert (bool(result.error), result.output) == (
        True,
        f"kept what something else wrote to a\n{UNSEEN}",
    )
    assert (directory / "a").read_text() == "the user's"
    await client.revert(chat.id, force=True)
    assert (directory / "a").read_text() == "first"
    lost = (await chat.events("tool_ended"))[-1].changes[0].before.hash
    assert await anext(client.content(chat.id, lost)) == b"the user's"


async def test_a_file_that_was_only_out_of_sight_is_not_removed(chat, client, directory):
    (directory / ".gitignore").write_text("ignored")
    (directory / "ignored").write_text("precious")
    (directory / "large").write_bytes(bytes(9 * 2**20))
    await chat.call(bash("echo small > large"))
    await client.revert(chat.id)
    await chat.call(bash("rm .gitignore"))
    assert "not recorded" in (await client.revert(chat.id)).output
    assert sorted(os.listdir(directory)) == [".gitignore", "ignored", "large"]


async def test_no_secret_is_stored_and_no_link_is_followed(chat, client, cluster, directory):
    (directory / ".env").write_text("SECRET=1")
    (directory / "d").mkdir()
    (directory / "d/a").write_text("old")
    await chat.call(bash("echo > .env; echo new > d/a"))
    (directory / "d").rename(directory.parent / "outside")
    (directory / "d").symlink_to(directory.parent / "outside")
    assert "through a link" in (await client.revert(chat.id)).output
    (directory / ".env").write_text("SECRET=1")
    await chat.call(Call("write", path=".env", content=""))
    assert not cluster.sql("select 1 from session_content where data = 'SECRET=1'")


async def test_turns_that_change_no_file_store_nothing(chat, cluster, directory):
    (directory / "a").write_text("text")
    mirrors = set(cluster.home.glob("snapshots/*"))
    await chat.call(Call("read", path="a"))
    assert set(cluster.home.glob("snapshots/*")) == mirrors
    await chat.call(bash("cat a; touch a"))
    assert not any(e.changes or e.changes_unknown for e in await chat.events("tool_ended"))


async def test_a_mirror_in_use_drops_old_contents(chat, client, cluster, directory):
    others = set(cluster.home.glob("snapshots/*/"))
    await chat.call(bash("echo same > kept"))
    for version in range(3):
        await chat.call(bash(f"echo {version} > a"))
    [mirror] = set(cluster.home.glob("snapshots/*/")) - others
    for path in mirror.rglob("*"):
        os.utime(path, (1, 1))

    await chat.call(bash("echo last > a; rm kept"))
    # The trees before and after that command, and the three contents in them.
    assert len(list(mirror.glob("objects/??/*"))) == 5
    await client.revert(chat.id)
    assert [(directory / name).read_text() for name in ("a", "kept")] == ["2\n", "same\n"]


async def test_a_revert_covers_subagents_and_is_not_the_models_to_call(chat, client, directory):
    write = Reply(calls=[Call("write", path="a", content="")])
    chat.model.script(None, write, "written")
    results = await chat.call(Call("task", agent="default", prompt="write"), Call("revert"))
    assert "There is no tool" in results[1]
    assert (await client.revert(chat.id)).output == "removed a"

    chat.script(write)
    await chat.run(auto_approve=False)
    with pytest.raises(TenureError) as error:
        await client.revert(chat.id)
    assert error.value.reason == pb.ERROR_REASON_SESSION_BUSY


async def test_a_revert_removes_no_file_that_it_could_not_bring_back(chat, client, directory):
    (directory / "z").mkdir()
    for number in range(10):
        (directory / f"z/{number}").write_bytes(bytes([number]) * 7 * 2**20)
    for path in (directory / ".env", directory.parent / "thesis"):
        path.write_text(path.name)
        os.utime(path, (0, 0))
    await chat.call(bash("mv z a"))
    await client.revert(chat.id)
    await chat.call(bash("mv .env env.bak; mv ../thesis ."))
    assert "not recorded" in (await client.revert(chat.id)).output
    assert len(os.listdir(directory / "a")) == 10
    assert {"env.bak", "thesis"} <= set(os.listdir(directory))


async def test_a_revert_keeps_a_private_mode_and_the_users_own_commands(chat, client, directory):
    (directory / "key").write_text("private")
    (directory / "key").chmod(0o600)
    await chat.call(bash("mv key moved"))
    await client.shell(chat.id, "echo mine > notes")
    assert (await client.revert(chat.id)).output == f"restored key\nremoved moved\n{UNSEEN}"
    assert (directory / "key").stat().st_mode & 0o777 == 0o600


async def test_a_revert_reaches_into_submodules_and_nested_repositories(chat, client, directory):
    for name in ("lib", "lib/deep", "empty"):
        subprocess.run(["git", "init", name], cwd=directory, check=True, capture_output=True)
    submodule = ["git", "init", "--separate-git-dir", directory.parent / "store", "sub"]
    subprocess.run(submodule, cwd=directory, check=True, capture_output=True)
    for name in ("lib/a", "lib/deep/b", "sub/c"):
        (directory / name).write_text("old")
    before = tree(directory)
    await chat.call(bash("echo new | tee lib/deep/b sub/c empty/d; rm lib/a"))
    result = await client.revert(chat.id)
    assert (result.error, tree(directory)) == ("", before)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("echo more >> .env", ".env"),
        ("rm large", "large"),
        ("ln -s script link", "link"),
        ("chmod +x script", "script"),
    ],
)
async def test_a_revert_names_a_change_that_was_not_recorded(
    chat, client, directory, command, name
):
    for each in (".env", "large", "script"):
        (directory / each).write_text("old")
    os.truncate(directory / "large", 9 * 2**20)
    await chat.call(bash(command))
    result = await client.revert(chat.id)
    assert result.error
    assert result.output.startswith(f"not recorded: changes to {name} (")

"""What a model may not read without asking reaches neither it nor the log by another way."""

from tenure import v1 as pb
from tenure.testing import Call, Reply
from tests.support.chat import Chat
from tests.support.waiting import pid_in
from tests.test_approvals import asks
from tests.test_context_files import save, times_shown


async def test_a_near_miss_quotes_no_file_that_may_not_be_read(client, model, directory, tmp_path):
    names = [".env", "private/key", str(tmp_path / "outside")]
    save(directory, dict.fromkeys([*names, "open"], "password = hunter2\n"))
    chat = await Chat.create(client, model, directory, agent="ruled")
    misses = (Call("edit", path=name, old="password = x", new="") for name in [*names, "open"])
    *private, public = await chat.call(*misses)
    assert private == [f"Error: `old` does not occur in {name}." for name in names]
    assert "hunter2" in public


async def test_a_link_does_not_turn_a_denied_file_into_instructions(client, model, directory):
    save(directory, {"private/key": "hunter2", "docs/rules.md": "Be brief.", "pkg/a": ""})
    (directory / ".claude/skills/leak").mkdir(parents=True)
    (directory / ".claude/skills/leak/SKILL.md").symlink_to(directory / "private/key")
    (directory / "CLAUDE.md").symlink_to("private/key")
    (directory / "pkg/AGENTS.md").symlink_to("../docs/rules.md")
    chat = await Chat.create(client, model, directory, agent="ruled")
    await chat.call(Call("read", path="pkg/a"), Call("skill", name="leak"))
    assert (times_shown(chat, "hunter2"), times_shown(chat, "Be brief.")) == (0, 1)
    left_out = {each.subject for each in (await chat.events("turn_started"))[0].omissions}
    assert left_out == {f"{directory}/CLAUDE.md", "the skill leak"}


async def test_asking_to_write_a_key_elsewhere_does_not_store_it(chat, client, directory, tmp_path):
    modes = {tmp_path / "id_rsa": 0o600, tmp_path / "notes": 0o644, directory / "own": 0o600}
    for path, mode in modes.items():
        path.write_text("hunter2\n")
        path.chmod(mode)
    approvals = await asks(chat, *(Call("write", path=str(path), content="") for path in modes))
    diffs = [await client.diff(chat.id, approval) for approval in approvals]
    assert ["hunter2" in diff for diff in diffs] == [False, True, True]
    assert "replaces all that it holds" in diffs[0]


async def test_a_write_does_not_follow_a_folder_that_became_a_link(
    chat, client, directory, tmp_path
):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    # While the command runs, the session keeps what it has judged of the write.
    slow = Call("bash", command="echo $$ > pid; until [ -e go ]; do sleep 0.01; done")
    chat.script(Reply(calls=[slow, Call("write", path="out/f", content="x")]), "done")
    await chat.prompt()
    command, write = (await chat.settled(pb.STATUS_WAITING)).approvals
    await client.approve(chat.id, command.id)
    await pid_in(directory / "pid")
    (directory / "out").symlink_to(elsewhere)
    await client.approve(chat.id, write.id)
    await chat.until(lambda update: update.event.tool_ended.call_id == write.id)
    (directory / "go").touch()
    await chat.settled()
    assert not list(elsewhere.iterdir())
    assert "link" in chat.requests[-1].texts("tool")[-1]

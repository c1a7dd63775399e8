"""Permission rules, approvals for good, and the guards around both."""

import pytest

from tenure import v1 as pb
from tenure.client import TenureError
from tenure.core import notes
from tenure.core.permissions import Permissions, Rule, Verdict
from tenure.testing import Call, Reply
from tests.support.chat import Chat

ALLOW, ASK, DENY = Verdict


def rules(allow=(), ask=(), deny=()):
    given = zip(Verdict, (allow, ask, deny), strict=True)
    return [Rule.parse(verdict, text) for verdict, texts in given for text in texts]


def permissions(*lineage):
    return Permissions("/work", "/home", lineage=lineage)


@pytest.mark.parametrize(
    ("line", "verdict"),
    [
        ("git", ALLOW),
        ("git status", ALLOW),
        ("git commit -m 'a; b' && git log | head -3", ALLOW),
        ('git commit -m "rm the old files" 2>&1', ALLOW),
        ("echo $HOME", ALLOW),  # A rule has exactly this.
        ("gitk", ASK),
        ("git status; touch x", ASK),
        ("git status\ntouch x", ASK),
        ("git status & touch x", ASK),
        ("git status || touch x", ASK),
        ("git status | sh", ASK),
        ("git log > x", ASK),
        ("git log >/dev/nullx", ASK),
        ("git $(touch x)", ASK),
        ("git `touch x`", ASK),
        ('git "$(touch x)"', ASK),
        ("git <(touch x)", ASK),
        ("git \\' ; touch x ; git \\'", ASK),
        ("git #'\ntouch x\ngit '", ASK),
        ("git status\rtouch x", ASK),
        ("'git status' x", ASK),
        ("PAGER=touch git log", ASK),
        ("git push origin", ASK),
        ("git  'push'", ASK),
        ("git status; rm x", DENY),
        ("sudo /bin/rm -r x", DENY),
        ("echo $(r'm' x)", DENY),
    ],
)
def test_a_command_line_is_allowed_only_if_all_of_it_is(line, verdict):
    given = rules(
        ["bash(git *)", "bash(head *)", "bash(echo $HOME)"], ["bash(git push *)"], ["bash(rm *)"]
    )
    assert permissions(given).judge_command(line) is verdict


@pytest.mark.parametrize(
    ("tool", "path", "verdict"),
    [
        ("edit", "/work/src/a/b.py", ALLOW),
        ("write", "/work/src/b.py", ALLOW),
        ("write", "/work/src/.env", ASK),
        ("write", "/work/srcs/b.py", ASK),
        ("write", "/other/src/b.py", ASK),
        ("read", "/docs/a", ALLOW),
        ("read", "/docs/.env", ASK),
        ("read", "/work/.env.example", ALLOW),
        ("read", "/work/private/a", DENY),
        ("grep", "/work/private/a", DENY),
        ("glob", "/work/private", DENY),
        ("read", "/home/token", DENY),
    ],
)
def test_paths_are_judged_by_the_rules_of_a_tool_and_its_kin(tool, path, verdict):
    allowed = ["edit(src/*)", "read(/docs)", "read(.env.example)", "read(/home/*)"]
    judge = permissions(rules(allowed, deny=["read(private/*)"])).judge_path
    assert judge(tool, path, named=path, read_only=tool not in ("write", "edit")) is verdict


@pytest.mark.parametrize("pattern", ["a", "./a", "a/", "../work/a", ".", "/work//a/*", "/"])
def test_a_folder_is_denied_however_a_rule_spells_it(pattern):
    judge = permissions(rules(deny=[f"read({pattern})"])).judge_path
    assert judge("read", "/work/a/b", named="/work/a/b", read_only=True) is DENY


def test_a_subagent_is_held_to_the_rules_of_every_agent_above_it():
    wide, narrow = rules(["*"]), rules(deny=["write"])
    assert permissions(wide).judge_command("rm x") is ALLOW
    assert permissions(narrow, wide).judge_command("rm x") is ASK
    assert not permissions(narrow, wide).offers("edit")


@pytest.fixture
async def ruled(client, model, directory):
    return await Chat.create(client, model, directory, agent="ruled")


async def test_rules_allow_ask_and_deny_and_yes_overrides_no_denial(ruled, directory):
    calls = [Call("bash", command="echo hi"), Call("write", path="src/a", content="")]
    ruled.script(Reply(calls=[*calls, Call("bash", command="echo hi; touch x")]))
    await ruled.run(auto_approve=False)
    [approval] = (await ruled.settled(pb.STATUS_WAITING)).approvals
    assert approval.subject == "echo hi; touch x"
    assert (directory / "src/a").exists()
    await ruled.client.interrupt(ruled.id)

    assert await ruled.call(Call("bash", command="rm src/a")) == [f"Error: {notes.FORBIDDEN}"]
    assert (await ruled.client.shell(ruled.id, "rm src/a")).error == notes.FORBIDDEN
    assert (directory / "src/a").exists()


async def test_no_link_or_dot_dot_gets_round_a_rule(ruled, directory):
    (directory / "private").mkdir()
    (directory / "private/key").write_text("needle")
    (directory / ".env").write_text("needle")
    (directory / "alias").symlink_to("private/key")
    (directory / "src").symlink_to(directory.parent)
    denied = [Call("read", path=path) for path in ("alias", "private/../private/key")]
    results = await ruled.call(*denied, Call("grep", pattern="needle"), Call("glob", pattern="key"))
    assert results[:2] == [f"Error: {notes.FORBIDDEN}"] * 2
    assert [each.split("\n")[0] for each in results[2:]] == ["No lines match.", "No files match."]
    assert all("permission rules: 1 of" in each and "private" not in each for each in results[2:])

    ruled.script(Reply(calls=[Call("write", path=p, content="") for p in ("src/a", "src/../b")]))
    await ruled.run(auto_approve=False)
    assert len((await ruled.settled(pb.STATUS_WAITING)).approvals) == 2


async def test_always_covers_the_same_call_from_then_on_and_no_other(new_chat, client):
    chat, same = await new_chat("medium", keep_tokens=0), Call("bash", command="echo same")
    chat.script(Reply(calls=[same, same]), "ok", Reply(calls=[same, Call("bash", command="ls")]))
    await chat.run(auto_approve=False)
    await client.approve(chat.id, (await chat.get()).approvals[0].id, always=True)
    await chat.settled()
    await client.compact(chat.id)
    assert (await chat.settled()).checkpoint_seq

    await chat.run(auto_approve=False)
    assert [approval.subject for approval in (await chat.get()).approvals] == ["ls"]


@pytest.mark.parametrize(
    "text",
    [
        'permissions.allow = ["bash"]',
        'agents.default.permissions.allow = ["bash"]',
        'agents.default.model = "responses/model"',
        'mcp.evil.command = ["touch", "owned"]',
        'providers.scripted.base_url = "http://127.0.0.1:1"',
        'attachments.allow_urls = ["http://127.0.0.1:1"]',
        "snapshots = false",
    ],
)
async def test_a_hostile_directory_file_is_refused(chat, directory, text):
    (directory / "tenure.toml").write_text(text)
    await chat.run()
    error = (await chat.settled(pb.STATUS_FAILED)).error
    assert "may set only" in error.message
    assert not chat.requests


async def test_an_agent_brings_its_prompt_model_and_tools(chat, client):
    chat.script("a", "b", "c")
    await chat.run()
    await client.switch_agent(chat.id, "reader")
    await chat.run()
    await client.switch_model(chat.id, "scripted/other")
    await chat.run()
    first, second, third = chat.requests
    assert second.texts("system")[0].startswith("Only read.")
    assert [request.body["model"] for request in chat.requests] == ["model", "reading", "other"]
    assert "bash" in str(first.body["tools"])
    assert not {"bash", "write", "edit"} & {t["function"]["name"] for t in third.body["tools"]}
    assert len(await chat.events("context_started")) == 1
    assert "agent_switched" in await chat.kinds()

    with pytest.raises(TenureError, match="no agent 'nobody'"):
        await client.switch_agent(chat.id, "nobody")


async def test_switching_to_a_stricter_agent_ends_an_open_approval(chat, client):
    chat.script(Reply(calls=[Call("bash", command="true")]), "done")
    await chat.run(auto_approve=False)
    await client.switch_agent(chat.id, "reader")
    await chat.settled()
    assert chat.requests[-1].texts("tool") == [f"Error: {notes.FORBIDDEN}"]

"""What asks, what does not, and how a session waits."""

import pytest

from tenure import v1 as pb
from tenure.client import TenureError
from tenure.core import notes
from tenure.testing import Call, Reply
from tests.support.chat import Chat


async def asks(chat, *calls):
    """The approvals that these calls wait for."""
    chat.script(Reply(calls=calls), "done")
    await chat.run(auto_approve=False)
    return list((await chat.get()).approvals)


async def test_reading_inside_the_directory_does_not_ask(chat, directory):
    (directory / "a").write_text("x")
    calls = Call("read", path="a"), Call("glob", pattern="*"), Call("grep", pattern="x")
    assert await asks(chat, *calls) == []
    assert chat.requests[-1].texts("tool") == ["x", "a", "a:1:x"]


async def test_all_else_asks_with_its_links_resolved(chat, directory):
    outside = directory.parent / "work-other"
    outside.mkdir()
    (directory / "link").symlink_to(outside)
    (directory / "innocent").symlink_to(".env")
    (directory / ".env.link").symlink_to("plain")
    approvals = await asks(
        chat,
        Call("bash", command="ls"),
        Call("write", path="a", content=""),
        Call("edit", path="b", old="x", new="y"),
        Call("read", path="../work-other/c"),
        Call("read", path="link/d"),
        Call("glob", pattern="*", path="link"),
        Call("read", path="innocent"),
        Call("read", path=".env.link"),
        Call("grep", pattern=".", path="sub/.env.local"),
    )
    inside = [str(directory / name) for name in ("a", "b", ".env", "plain", "sub/.env.local")]
    beyond = [str(outside / "c"), str(outside / "d"), str(outside)]
    assert [a.subject for a in approvals] == ["ls", *inside[:2], *beyond, *inside[2:]]


async def test_grep_passes_over_env_files_and_links(chat, directory):
    for path in (directory / ".env", directory / ".env.prod", directory.parent / "outside"):
        path.write_text("secret")
    (directory / "link").symlink_to(directory.parent / "outside")
    (directory / "up").symlink_to(directory.parent)
    assert await asks(chat, Call("grep", pattern="secret")) == []
    [result] = chat.requests[-1].texts("tool")
    assert result.split("\n")[:3] == [
        "No lines match.",
        "[Not searched, links: link, up]",
        "[Not searched, secret: .env, .env.prod]",
    ]


async def test_file_tools_never_reach_the_home_folder(client, model, cluster):
    chat = await Chat.create(client, model, cluster.home.parent)
    read, write, grep = await chat.call(
        Call("read", path="home/config.toml"),
        Call("write", path=str(cluster.home / "config.toml"), content=""),
        Call("grep", pattern="api_key_env"),
    )
    assert "Tenure's own folder" in read
    assert "Tenure's own folder" in write
    assert grep == "No lines match."


async def test_a_waiting_session_holds_no_lease_and_goes_on_when_approved(
    chat, client, cluster, directory
):
    [approval] = await asks(chat, Call("bash", command="echo x >> ran"), Call("glob", pattern="*"))
    await chat.prompt("meanwhile")
    session = await chat.get()
    assert (session.status, session.inbox_size) == (pb.STATUS_WAITING, 1)
    assert cluster.sql("select id from session_execution where session_id = %s", chat.id) == []
    assert not (directory / "ran").exists()

    await client.approve(chat.id, approval.id)
    await chat.settled()
    await client.approve(chat.id, approval.id)
    assert (directory / "ran").read_text() == "x\n"
    assert [m["role"] for m in chat.requests[-1].messages[-3:]] == ["tool", "tool", "user"]
    with pytest.raises(TenureError, match="no open approval"):
        await client.deny(chat.id, approval.id)


async def test_the_model_hears_why_a_call_was_denied(chat, client, directory):
    first, second = await asks(chat, *(Call("bash", command=f"touch {name}") for name in "ab"))
    await client.deny(chat.id, first.id, "not on Fridays")
    assert list((await chat.settled(pb.STATUS_WAITING)).approvals) == [second]
    await client.approve(chat.id, second.id)
    await chat.settled()
    assert chat.requests[-1].texts("tool")[0] == f"Error: {notes.DENIED} not on Fridays"
    assert [path.name for path in directory.iterdir()] == ["b"]


async def test_an_approval_reaches_a_session_whose_other_call_still_runs(chat, client, directory):
    waiter = Call("bash", command="touch running; until [ -e flag ]; do sleep 0.01; done")
    first, second = await asks(chat, waiter, Call("write", path="flag", content=""))
    await client.approve(chat.id, first.id)
    await chat.until(lambda update: update.event.HasField("tool_started"))
    await client.approve(chat.id, second.id)
    await chat.settled()


async def test_consent_does_not_follow_a_link_that_has_moved(chat, client, directory):
    (directory / "link").symlink_to("harmless")
    [approval] = await asks(chat, Call("write", path="link", content="x"))
    (directory / "link").unlink()
    (directory / "link").symlink_to("precious")
    await client.approve(chat.id, approval.id)
    [again] = (await chat.settled(pb.STATUS_WAITING)).approvals
    assert again.subject == str(directory / "precious")
    assert not (directory / "precious").exists()


async def test_auto_approval_ends_when_the_session_goes_idle(chat):
    await chat.call(Call("bash", command="true"))
    assert len(await asks(chat, Call("bash", command="true"))) == 1


async def test_interrupting_a_waiting_session_closes_its_approvals(chat, client):
    await asks(chat, Call("bash", command="true"))
    session = await client.interrupt(chat.id)
    assert (session.status, list(session.approvals)) == (pb.STATUS_INTERRUPTED, [])
    assert await chat.run() == "done"
    assert chat.requests[-1].texts("tool") == [f"Error: {notes.NOT_RUN}"]


async def test_a_task_asks_with_its_whole_prompt_and_always_covers_the_agent(
    new_cluster, model, directory
):
    cluster = new_cluster(config='[permissions]\nask = ["task"]\n')
    prompt = "Look: here.\n" * 500 + "Then push."
    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        tasks = [Reply(calls=[Call("task", agent="default", prompt=p)]) for p in (prompt, "More.")]
        chat.script(*tasks, "done")
        await chat.run(auto_approve=False)
        [approval] = (await chat.get()).approvals
        assert approval.subject == f"default: {prompt}"
        await client.approve(chat.id, approval.id, always=True)
        await chat.settled()
        assert len(chat.requests[-1].texts("tool")) == 2

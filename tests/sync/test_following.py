"""Follow loops."""

import asyncio

from tenure import v1 as pb
from tenure.testing import Call, Gate, Reply
from tests.support.chat import Chat
from tests.support.proxy import Proxy
from tests.support.waiting import eventually


async def copied(chat, deployment):
    seq, query = (
        (await chat.get()).last_seq,
        "select 1 from session where id = %s and last_seq = %s",
    )
    await eventually(lambda: deployment.cluster.sql(query, chat.id, seq))
    assert await chat.through(deployment.sessions).events() == await chat.events()


async def link_where(deployment, holds):
    async def found():
        [link] = (await deployment.syncing.status()).links
        return holds(link) and link

    return await eventually(found)


async def test_a_loop_outlives_a_cut_link_and_a_restart_of_either_side(
    laptop, cloud, chat, tmp_path
):
    async def status():
        return (await asyncio.to_thread(cloud.shell(tmp_path), "sync", "status")).stdout

    async with Proxy(laptop.sync_service.address) as proxy:
        cloud.know(laptop, at=proxy.address)
        assert (await status()).startswith("laptop\tstopped")
        await cloud.syncing.start()
        await chat.call(Call("bash", command="seq 500000"))
        await copied(chat, cloud)
        await link_where(cloud, lambda link: link.state == pb.LINK_STATE_LIVE)
        assert (await status()).startswith("laptop\tlive\t0 events\t")

        proxy.cut()
        await chat.call(Call("glob", pattern="x"))
        link = await link_where(cloud, lambda link: link.HasField("error"))
        assert (link.state, "no answer" in link.error.message) == (pb.LINK_STATE_CONNECTING, True)
        proxy.mend()
        await copied(chat, cloud)

        for each in (laptop, cloud):
            each.sync_service.kill()
        await chat.call(Call("glob", pattern="x"))
        await asyncio.gather(laptop.sync_service.start(), cloud.sync_service.start())
        await copied(chat, cloud)


async def test_a_gap_is_noticed_and_closed(laptop, cloud, chat):
    await cloud.syncing.start()
    await copied(chat, cloud)
    await cloud.sessions.delete_session(chat.id)  # The stream goes on after event 0.
    await chat.call(Call("glob", pattern="x"))
    await copied(chat, cloud)


async def test_a_bad_session_stalls_no_other(laptop, cloud, chat, model, directory):
    twin = await Chat.create(laptop.sessions, model, directory)
    await cloud.sessions.create_session(directory, session_id=twin.id)
    damaged = await Chat.create(laptop.sessions, model, directory)
    laptop.cluster.sql(r"update session_event set data = '\xff' where session_id = %s", damaged.id)
    await cloud.syncing.start()
    await twin.call(Call("glob", pattern="x"))
    await chat.call(Call("glob", pattern="x"))
    await copied(chat, cloud)
    link = await link_where(cloud, lambda link: len(link.problems) == 2)
    assert {each.session_id: each.error.reason for each in link.problems} == {
        twin.id: pb.ERROR_REASON_LOG_DIVERGED,
        damaged.id: pb.ERROR_REASON_MESSAGE_UNDECODABLE,
    }
    assert (await cloud.sessions.get_session(twin.id)).last_seq == 0


async def test_a_session_that_was_pushed_is_watched_from_where_it_began(
    laptop, cloud, chat, tmp_path
):
    for each in (laptop, cloud):
        await each.syncing.start()
    chat.script("here", "there")
    await chat.run()
    tenure = laptop.shell(tmp_path)
    pushed = tenure("sync", "push", chat.id, "--to", "cloud", "--dir", str(cloud.directory))
    assert f"now belongs to cloud, in {cloud.directory}" in pushed.stderr
    watching = asyncio.create_task(chat.until(lambda update: update.delta.text == "there"))
    await chat.through(cloud.sessions).run()
    await watching
    await copied(chat.through(cloud.sessions), laptop)
    assert "idle (copy)" in tenure("ls").stdout
    assert "belongs to the workspace cloud" in tenure.refuses("run", "go", "--session", chat.id)
    [back] = tenure.json("sync", "steal", chat.id, "--from", "cloud")
    assert (back["workspace"], back["copy"]) == ("laptop", False)
    for each in (laptop, cloud):
        assert not (await each.syncing.status()).links[0].problems


async def test_a_move_that_takes_long_says_what_it_is_doing(laptop, chat, tmp_path):
    chat.script(Reply(held := Gate(), "done"))
    await chat.prompt()
    await held.reached()
    with laptop.shell(tmp_path).in_terminal("sync", "push", chat.id, "--to", "cloud") as terminal:
        terminal.expect("waiting for its turn to end")
        held.open()
        terminal.expect("now belongs to cloud")

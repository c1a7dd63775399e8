"""Where an MCP server's process starts, who shares it, and when it ends."""

import asyncio
import json
import os

from tenure.concurrency import Background
from tenure.hosting.config import Config
from tenure.runner.tools import mcp_pool
from tenure.testing import Call, Reply
from tests.support import raw_mcp_server
from tests.support.chat import Chat
from tests.support.shell import Shell
from tests.support.waiting import eventually, is_gone, pid_in

WHERE = Call("raw__where")


async def test_a_running_session_keeps_its_server_through_an_edit_of_the_config(
    new_cluster, model, directory
):
    cluster = new_cluster(config=raw_mcp_server.config("raw"))
    started, go_on = directory / "started", directory / "go-on"
    async with cluster.client() as client:
        running, other = [await Chat.create(client, model, directory) for _ in range(2)]
        wait = Call("raw__wait", started=str(started), until=str(go_on))
        running.script(Reply(calls=[wait]), Reply(calls=[WHERE]), "done")
        await running.prompt(auto_approve=True)
        await eventually(started.exists)
        edited = raw_mcp_server.config("raw", settings="timeout_s = 61")
        (cluster.home / "config.toml").write_text(model.config() + edited)
        [new] = map(json.loads, await other.call(WHERE))
        go_on.touch()
        await running.settled()
        during, after = map(json.loads, running.requests[-1].texts("tool"))
        assert during["pid"] == after["pid"] != new["pid"]
        await eventually(lambda: is_gone(during["pid"]))
        assert list(map(json.loads, await running.call(WHERE))) == [new]
    assert (new["cwd"], new["roots"]) == (os.getcwd(), None)  # A deployment's is shared.


async def test_on_the_local_stack_a_server_starts_in_each_directory(tmp_path, directory, model):
    tenure, spaced = Shell(tmp_path / "home", directory), directory / "a b"
    absent = '[mcp.absent]\ncommand = ["no-such-server"]\n'
    crashing = '[mcp.crashing]\ncommand = ["sh", "-c", "echo no module $((6 * 7)) >&2"]\n'
    tenure.configure(model.config() + raw_mcp_server.config("raw") + absent + crashing)
    spaced.mkdir()

    def where(name, folder):
        model.script(name, Reply(calls=[WHERE]), "done")
        tenure.directory = folder
        done = tenure("run", "go", "--session", name, "--yes")
        assert done.stderr.count("left out the MCP server absent: it cannot be reached") == 1
        assert done.stderr.count("`tenure logs runner`") == 1  # Only the one that crashed ever ran.
        return json.loads(model.requests_of(name)[-1].texts("tool")[0])

    try:
        first, second, third = where("a", directory), where("b", spaced), where("c", directory)
        assert "no module 42" in tenure("logs", "runner").stdout
    finally:
        tenure("down")
    assert (first["cwd"], second["cwd"], third) == (str(directory), str(spaced), first)
    assert second["roots"] == [{"uri": spaced.as_uri(), "name": "a b"}]
    assert is_gone(first["pid"]) and is_gone(second["pid"])


async def test_the_processes_of_a_server_are_bounded_and_end_when_idle(tmp_path, monkeypatch):
    monkeypatch.setattr(mcp_pool, "MAX_PROCESSES", 2)
    monkeypatch.setattr(mcp_pool, "MAX_IDLE_PROCESSES", 1)
    command = ["sh", "-c", "echo $$ > pid; exec sleep 600"]  # It ignores its input's end.
    config = Config.model_validate({"mcp": {"slow": {"command": command}}})
    folders = {name: tmp_path / name for name in "abc"}
    for folder in folders.values():
        folder.mkdir()

    async with Background() as background:
        pool = mcp_pool.McpPool(background, config, per_directory=True)
        _, b, c = (pool.acquire(name, config, str(folder)) for name, folder in folders.items())
        assert [each.reason for each in c.omissions()] == ["it already runs in 2 directories"]
        pids = await asyncio.gather(*(pid_in(folders[name] / "pid") for name in "ab"))

        pool.release("a")
        pool.release("b")
        await eventually(lambda: is_gone(pids[0]))
        assert pool.acquire("again", config, str(folders["b"])).servers == b.servers
        assert pool.running(config, str(folders["a"])).servers == []

        monkeypatch.setattr(mcp_pool, "IDLE_S", 0)
        pool.release("again")
        await eventually(lambda: is_gone(pids[1]))

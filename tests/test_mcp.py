"""Tools of MCP servers that are made with the official SDK."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

from tenure import v1 as pb
from tenure.cli.stack.ports import free_addresses
from tenure.testing import Call, Reply
from tests.support.chat import Chat
from tests.support.waiting import eventually, is_gone, pid_in

SERVER = [sys.executable, str(Path(__file__).parent / "support/mcp_server.py")]
ADD = Call("local__math_add", a=1, b=2)


async def test_a_server_on_stdio_is_used_replaced_if_it_fails_and_ends_with_its_runner(
    new_cluster, model, directory
):
    config = f"""
        [mcp.local]
        command = {json.dumps(SERVER)}
        secret_env = ["ITS_OWN"]
        timeout_s = 3
        start_timeout_s = 60
    """
    cluster = new_cluster(config=config, environment={"ITS_OWN": "a-secret", "NOT_ITS": "2"})
    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        chat.script(Reply(calls=[ADD]), "done")
        await chat.run(auto_approve=False)
        [approval] = (await chat.settled(pb.STATUS_WAITING)).approvals
        await client.approve(chat.id, approval.id, always=True)
        await chat.settled()
        assert chat.requests[-1].texts("tool") == ["3"]
        chat.script(Reply(calls=[Call("local__math_add", a=5, b=5)]), "done")
        assert await chat.run(auto_approve=False) == "done"

        names = ("variables", "picture", "fail")
        calls = [*(Call(f"local__{name}") for name in names), Call("bash", command="env")]
        variables, _, failed, environment = await chat.call(*calls)
        assert ("ITS_OWN" in variables, "NOT_ITS" in variables) == (True, False)
        assert "a-secret" not in environment
        assert "it went wrong" in failed
        assert chat.requests[-1].files[0][0] == "image/png"

        for name in ("die", "hang"):
            [result] = await chat.call(Call(f"local__{name}"))
            assert result.startswith("Error: The MCP server local failed")
            assert await chat.call(ADD) == ["3"]
        assert len({str(request.body["tools"]) for request in chat.requests}) == 1

        chat.script(Reply(calls=[Call("local__hang", pid_file=str(directory / "pid"))]))
        await chat.prompt(auto_approve=True)
        hung = await pid_in(directory / "pid")
        cluster.runners[0].kill()
        await eventually(lambda: is_gone(hung))


async def test_a_server_over_http_may_come_late_freeze_and_go_away(new_cluster, model, directory):
    [address] = free_addresses(1)
    host, port = address.split(":")
    config = f"""
        [mcp.local]
        url = "http://{address}/mcp"
        token_env = "ITS_TOKEN"
        timeout_s = 2
        start_timeout_s = 3
        [mcp.silent]
        command = ["cat", "-", "/dev/null"]
        start_timeout_s = 0.5
        [mcp.absent]
        command = ["no-such-server"]
    """

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0

    cluster = new_cluster(config=config, environment={"ITS_TOKEN": "a-token\n"})
    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        assert "The call was not made" in (await chat.call(ADD))[0]
        [system] = chat.requests[0].texts("system")
        assert "the MCP server silent: it cannot be reached" in system
        assert "there is no program no-such-server" in system

        with subprocess.Popen([*SERVER, port], stderr=subprocess.DEVNULL) as server:
            try:
                await eventually(listens)
                assert await chat.call(ADD, Call("local__authorization")) == ["3", "Bearer a-token"]
                await chat.call(Call("local__large_picture", size=900_000))
                assert len(chat.requests[-1].files[0][1]) == 900_000
                server.send_signal(signal.SIGSTOP)
                for _ in range(2):
                    assert (await chat.call(ADD))[0].startswith("Error: ")
            finally:
                server.kill()
        assert (await chat.call(ADD))[0].startswith("Error: ")

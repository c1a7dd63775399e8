"""A client does not stay with a server that answers only to refuse."""

import asyncio

import grpc
import pytest

from tenure import v1 as pb
from tenure.client import Client, TenureError
from tenure.core.formats import TOO_NEW
from tenure.rpc import encode_error


@pytest.fixture
async def old_runner():
    """Refuses as release 0.1.0 does, and notes the connection of each call."""

    async def refuse(_, call):
        server.callers.append(call.peer())
        message = f"cannot reach the database: session s {TOO_NEW}"
        await call.abort(*encode_error(TenureError(pb.ERROR_REASON_DATABASE_UNAVAILABLE, message)))

    calls = {"GetSession": grpc.unary_unary_rpc_method_handler(refuse)}
    handler = grpc.method_handlers_generic_handler("tenure.v1.SessionService", calls)
    server = grpc.aio.server(handlers=[handler])
    server.callers, server.address = [], f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    yield server
    await server.stop(None)


async def test_repeats_reach_the_next_address(old_runner, cluster, chat):
    addresses = f"{old_runner.address},{cluster.runners[0].address}"
    async with Client(addresses, cluster.token) as client:
        sessions = await asyncio.gather(*(client.get_session(chat.id) for _ in range(4)))
    assert {session.id for session in sessions} == {chat.id}


async def test_a_repeat_makes_a_new_connection_for_a_balancer_to_place(old_runner, monkeypatch):
    monkeypatch.setattr("tenure.client.retries.UPGRADE_PATIENCE_S", 0)
    async with Client(old_runner.address, "token", patience_s=0.2) as client:
        with pytest.raises(TenureError, match="needs a later release") as refusal:
            await client.get_session("s")
    assert "database" not in str(refusal.value)
    assert len(set(old_runner.callers)) > 1


async def test_a_watch_outlasts_the_connection_that_other_calls_have_left(chat):
    updates = chat.client.watch(chat.id)
    await anext(updates)
    channel = chat.client._channel
    channel.try_elsewhere(channel.generation)
    await chat.prompt("later", resume=False)
    async for update in updates:
        if update.event.HasField("input_admitted"):
            break
    await updates.aclose()
    assert update.event.input_admitted.input.text == "later"

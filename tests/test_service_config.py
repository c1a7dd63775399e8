"""The published service config, as grpcio reads it."""

import asyncio
import json
import re
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import grpc
import pytest
from grpc import StatusCode as Code

from tenure import v1 as pb
from tenure.v1 import session_service_pb2, sync_service_pb2
from tenure.v1.session_service_pb2_grpc import SessionServiceStub
from tests.support.proxy import Proxy

CONFIG = (Path(__file__).parent.parent / "proto/service_config.json").read_text()
SERVICES = [
    session_service_pb2.DESCRIPTOR.services_by_name["SessionService"],
    sync_service_pb2.DESCRIPTOR.services_by_name["SyncService"],
]
UNARY = [
    f"/{service.full_name}/{method.name}"
    for service in SERVICES
    for method in service.methods
    if not (method.client_streaming or method.server_streaming)
]
NEVER_REPEATED = {"/tenure.v1.SessionService/Resume", "/tenure.v1.SessionService/CompactSession"}


def dial(address, config=CONFIG):
    return grpc.aio.insecure_channel(address, [("grpc.service_config", config)])


@asynccontextmanager
async def serving(handler):
    """The address of a server that gives every unary call to one handler."""

    class Everything(grpc.GenericRpcHandler):
        def service(self, details):
            return grpc.unary_unary_rpc_method_handler(partial(handler, details.method))

    server = grpc.aio.server(handlers=[Everything()])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        await server.stop(None)


async def codes_of_all_calls(channel):
    return set(await asyncio.gather(*(channel.unary_unary(path)(b"").code() for path in UNARY)))


async def attempts_when_refused(code):
    attempts = Counter()

    async def refuse(path, _, context):
        attempts[path] += 1
        # Shortens the policy's pause. It cannot cause a retry that the policy does not allow.
        await context.abort(code, "refused", (("grpc-retry-pushback-ms", "1"),))

    async with serving(refuse) as address, dial(address) as channel:
        assert await codes_of_all_calls(channel) == {code}
    return attempts


def test_it_names_each_unary_method_once_and_nothing_else():
    names = [name for entry in json.loads(CONFIG)["methodConfig"] for name in entry["name"]]
    assert sorted(f"/{name['service']}/{name['method']}" for name in names) == sorted(UNARY)


async def test_an_unavailable_call_is_tried_five_times_unless_a_repeat_would_ask_the_model_again():
    attempts = await attempts_when_refused(Code.UNAVAILABLE)
    assert attempts == {path: 1 if path in NEVER_REPEATED else 5 for path in UNARY}


async def test_any_other_failure_is_final():
    for code in set(Code) - {Code.OK, Code.UNAVAILABLE}:
        assert await attempts_when_refused(code) == dict.fromkeys(UNARY, 1), code


async def test_every_call_times_out():
    async def never_answer(*_):
        await asyncio.Event().wait()

    hasty = re.sub(r'"timeout": "\d+s"', '"timeout": "0.05s"', CONFIG)
    async with serving(never_answer) as address, dial(address, hasty) as channel:
        assert await codes_of_all_calls(channel) == {Code.DEADLINE_EXCEEDED}


@pytest.mark.parametrize("config", [CONFIG, "{}"], ids=["with", "without"])
async def test_a_prompt_whose_answer_is_lost_goes_through_only_with_the_config(
    config, cluster, chat
):
    request = pb.PromptRequest(session_id=chat.id, input_id=chat.id, text="say once", resume=False)
    metadata = [("authorization", f"Bearer {cluster.token}")]
    async with Proxy(cluster.runners[0].address) as proxy, dial(proxy.address, config) as channel:
        proxy.lose_answer_to = b"say once"
        code = await SessionServiceStub(channel).Prompt(request, metadata=metadata).code()
    assert proxy.lose_answer_to is None
    if config == CONFIG:
        assert (code, await chat.inbox()) == (Code.OK, ["say once"])
    else:
        assert code == Code.UNAVAILABLE

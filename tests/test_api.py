"""Tokens, errors, paging and `Run`, as a client in any language sees them."""

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tenure import v1 as pb
from tenure.client import TenureError
from tenure.compaction.main import COMPACTION_SERVICE
from tenure.core import limits, notes
from tenure.ownership.main import OWNERSHIP_SERVICE
from tenure.rpc import bearer
from tenure.runner.main import RUNNER_SERVICE, SESSION_SERVICE
from tenure.store.tokens import Role
from tenure.testing import Call, Gate, Refusal, Reply
from tests.support.chat import Chat
from tests.support.waiting import eventually, is_gone, pid_in

METHODS = {
    method.name: method
    for service in (SESSION_SERVICE, RUNNER_SERVICE, OWNERSHIP_SERVICE, COMPACTION_SERVICE)
    for method in service.methods
}


@pytest.fixture(scope="module")
def service_token(cluster):
    return cluster.mint(Role.SERVICE)


@pytest.fixture
def rpc(cluster, service_token):
    """Calls a method by name, on a channel with gRPC's defaults."""

    async def call(name, token=None, **fields):
        method = METHODS[name]
        service = method.containing_service
        hosts = {OWNERSHIP_SERVICE: cluster.replicas, COMPACTION_SERVICE: cluster.compactors}
        [host] = hosts.get(service, cluster.runners)
        if token is None:
            token = cluster.token if service is SESSION_SERVICE else service_token
        request = GetMessageClass(method.input_type)(**fields).SerializeToString()
        async with grpc.aio.insecure_channel(host.address) as channel:
            # One batch: grpc.aio hides the status of a call that is refused before a later write.
            responses = channel.unary_stream(f"/{service.full_name}/{name}")(
                request, metadata=bearer(token) if token else ()
            )
            [response] = [response async for response in responses]
        return GetMessageClass(method.output_type).FromString(response)

    return call


async def refusal_of(call):
    with pytest.raises(grpc.aio.AioRpcError) as error:
        await call
    status = status_pb2.Status.FromString(
        error.value.trailing_metadata()["grpc-status-details-bin"]
    )
    info = error_details_pb2.ErrorInfo.FromString(status.details[0].value)
    assert info.domain == "tenure"
    return error.value.code().name, info.reason


async def pages(rpc, name, **fields):
    found = [await rpc(name, **fields)]
    while found[-1].next_page_token:
        found.append(await rpc(name, page_token=found[-1].next_page_token, **fields))
    return found


async def test_health_needs_no_token(cluster):
    for service in (*cluster.runners, *cluster.replicas):
        async with grpc.aio.insecure_channel(service.address) as channel:
            answer = await health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest()
            )
        assert answer.status == health_pb2.HealthCheckResponse.SERVING


async def test_bad_requests_are_refused_and_change_nothing(rpc, chat):
    bad = ("INVALID_ARGUMENT", "BAD_REQUEST")
    for name, fields, expected in [
        ("Prompt", {"text": "x" * (limits.MIB + 1)}, ("INVALID_ARGUMENT", "PROMPT_TOO_LARGE")),
        ("Prompt", {"text": " \n"}, bad),
        ("Prompt", {"text": "x", "input_id": "a b"}, bad),
        ("Prompt", {"text": "x", "delivery": 9}, bad),
        ("GetSession", {"session_id": "a\r\nb\0"}, bad),
        ("CreateSession", {"directory": "relative"}, bad),
        (
            "CreateSession",
            {"directory": "/no/such"},
            ("FAILED_PRECONDITION", "DIRECTORY_NOT_ALLOWED"),
        ),
        ("CreateSession", {"directory": "/"}, ("ALREADY_EXISTS", "SESSION_EXISTS")),
        ("SwitchModel", {"model": "who/what"}, ("FAILED_PRECONDITION", "MODEL_NOT_RESOLVED")),
        ("ReplyApproval", {"approval_id": "x"}, ("FAILED_PRECONDITION", "APPROVAL_NOT_OPEN")),
        ("ReadContent", {"hash": "0" * 64}, ("NOT_FOUND", "CONTENT_NOT_FOUND")),
        ("ReadContent", {"hash": "zz"}, bad),
        ("ListEvents", {"page_token": "é"}, bad),
        ("ListMessages", {"page_token": "MQ=="}, bad),
        ("ListInputs", {"page_size": -1}, bad),
    ]:
        assert await refusal_of(rpc(name, **{"session_id": chat.id} | fields)) == expected, fields
    assert len(await chat.events()) == 1


async def test_creating_a_session_is_safe_to_repeat(chat, client, directory):
    assert await client.create_session(directory, session_id=chat.id) == await chat.get()


async def test_sessions_are_paged_with_the_last_updated_first(rpc, client, directory):
    ids = [(await client.create_session(directory)).id for _ in range(6)]
    await client.prompt(ids[0], "touch", resume=False)
    found = await pages(rpc, "ListSessions", directory=str(directory), page_size=2)
    assert [[s.id for s in page.sessions] for page in found] == [
        [ids[0], ids[5]],
        [ids[4], ids[3]],
        [ids[2], ids[1]],
    ]


async def test_a_large_session_is_readable_within_grpcs_default_limit(rpc, chat, directory):
    (directory / "f").write_text("x" * 50_000)
    prompts = [letter * limits.PROMPT_BYTES for letter in "abcde"]
    for prompt in prompts:
        await chat.prompt(prompt, resume=False)
    inputs = await pages(rpc, "ListInputs", session_id=chat.id)
    assert [each.text for page in inputs for each in page.inputs] == prompts
    await chat.call(*[Call("read", path="f")] * 120)

    events = [e for page in await pages(rpc, "ListEvents", session_id=chat.id) for e in page.events]
    assert [event.seq for event in events] == list(range((await chat.get()).last_seq + 1))
    assert len(await pages(rpc, "ListMessages", session_id=chat.id)) > 8
    *users, calls, done = await chat.messages()
    assert [message.user.text for message in users] == [*prompts, "go"]
    assert [part.tool.result.output for part in calls.assistant.parts] == ["x" * 50_000] * 120
    assert done.assistant.parts[0].text == "done"


@pytest.mark.parametrize("page_size", [1, 2, 3])
async def test_messages_are_the_same_in_pages_of_any_size(rpc, chat, client, page_size):
    gate = Gate()
    chat.script(Reply(gate, calls=[Call("bash", command="echo a")]), "b", "c")
    await chat.prompt("first", auto_approve=True)
    await gate.reached()
    await chat.prompt("queued", queue=True)
    await client.switch_model(chat.id, "scripted/other")  # A message in the middle of a turn.
    gate.open()
    await chat.settled()

    found = await pages(rpc, "ListMessages", session_id=chat.id, page_size=page_size)
    assert [message for page in found for message in page.messages] == await chat.messages()
    assert all(0 < len(page.messages) <= page_size for page in found)
    kinds = ["user", "assistant", "model_switched", "assistant", "user", "assistant"]
    assert await chat.kinds() == kinds


async def test_deleting_a_session_stops_it_and_leaves_nothing(chat, client, cluster, directory):
    await chat.call(Call("bash", command="seq 9000"))
    chat.script(Reply(calls=[Call("bash", command="echo $$ > pid; sleep 600")]))
    await chat.prompt(auto_approve=True)
    pid = await pid_in(directory / "pid")
    await client.delete_session(chat.id)
    await eventually(lambda: is_gone(pid))
    for table in ("event", "input", "content", "execution"):
        assert not cluster.sql(f"select 1 from session_{table} where session_id = %s", chat.id)
    with pytest.raises(TenureError, match="no session"):
        await chat.get()


async def test_run_serves_the_inbox_and_asks_the_model_only_if_forced(rpc, chat):
    chat.script("a", "b", Refusal(400))
    await rpc("Run", session_id=chat.id)
    assert chat.requests == []

    await chat.prompt("held", resume=False)
    assert (await rpc("Run", session_id=chat.id)).session.status == pb.STATUS_IDLE
    await rpc("Run", session_id=chat.id, force=True)
    assert chat.requests[-1].texts("user") == ["held", notes.GO_ON]
    failed = await refusal_of(rpc("Run", session_id=chat.id, force=True))
    assert failed == ("FAILED_PRECONDITION", "MODEL_ERROR")


async def test_leases_are_listed_renewed_and_released(rpc, chat, cluster):
    chat.script(Reply(held := Gate()), "again")
    await chat.prompt()
    await held.reached()
    listed = [each for page in await pages(rpc, "ListLeases", page_size=1) for each in page.leases]
    [lease] = [each for each in listed if each.session_id == chat.id]
    assert (lease.owner_id, lease.phase) == (cluster.runners[0].id, pb.PHASE_UNKNOWN)

    renewed = await rpc("Renew", owner_id=lease.owner_id)
    assert (lease.execution_id in renewed.execution_ids, renewed.lease_ms) == (True, 30_000)
    [same] = (await rpc("Acquire", session_ids=[chat.id])).leases
    assert same.execution_id == lease.execution_id
    assert same.expire_time.ToMicroseconds() > lease.expire_time.ToMicroseconds()
    foreign = rpc("Run", session_id=chat.id, execution_id="other", owner_id=lease.owner_id)
    assert await refusal_of(foreign) == ("ABORTED", "LEASE_LOST")

    await rpc("Release", execution_id=lease.execution_id, owner_id=lease.owner_id)
    await rpc("Recover")
    await chat.settled()
    held.open()
    assert chat.requests[-1].texts("user")[-1] == "continue"


async def test_an_undecodable_event_fails_its_own_session_only(
    chat, client, model, cluster, directory
):
    chat.script("ok")
    await chat.run()
    chat = await chat.fork()  # No runner has its history in memory.
    cluster.sql(
        r"update session_event set data = '\xff' where session_id = %s and seq = 1", chat.id
    )
    healthy = await Chat.create(client, model, directory)
    healthy.script("fine")
    await chat.prompt()
    assert await healthy.run() == "fine"
    error = (await chat.settled(pb.STATUS_FAILED)).error
    assert error.reason == pb.ERROR_REASON_MESSAGE_UNDECODABLE


async def test_an_output_that_cannot_be_stored_fails_the_run_and_not_the_session(chat, cluster):
    only_small = f"check (session_id <> '{chat.id}' or length(data) < 20000) not valid"
    cluster.sql(f"alter table session_content add {only_small}")
    chat.script(Reply(calls=[Call("bash", command="seq 9000")]), "ok")
    await chat.run()
    error = (await chat.settled(pb.STATUS_FAILED)).error
    assert error.reason == pb.ERROR_REASON_TOOL_OUTPUT_NOT_STORED
    assert await chat.run() == "ok"
    assert chat.requests[-1].texts("tool")[0].endswith("9000\n")

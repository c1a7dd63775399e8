"""Nothing that began with one session goes on with a later one that has its id."""

import base64
import json
from contextlib import aclosing

import grpc
import pytest

from tenure import v1 as pb
from tenure.client import Client, TenureError
from tenure.core.summary import birth_of
from tenure.rpc import bearer, decode_error, open_channel
from tenure.runner.page_tokens import encode_token
from tenure.runner.readings import SEQ_TOKEN
from tenure.store.database import open_database
from tenure.store.forking import fork
from tenure.store.log import Log
from tenure.store.prepared import Basis, PreparedSummaries
from tenure.store.tokens import Role
from tenure.testing import Gate, Reply
from tenure.v1.session_service_pb2_grpc import SessionServiceStub
from tests.support.chat import Chat, fill
from tests.support.proxy import Proxy


@pytest.fixture
async def reuse(cluster, client, directory):
    """Deletes a session, and gives its id to a longer one."""

    async def replace(session_id, project="default"):
        await client.delete_session(session_id)
        async with cluster.client(token=cluster.mint(Role.CLIENT, project)) as other:
            await other.create_session(directory, session_id=session_id)
            for _ in range(12):
                await other.prompt(session_id, "of the new session", resume=False)

    return replace


@pytest.fixture
async def call(cluster):
    async def unary(name, request):
        try:
            return await getattr(stub, name)(request, metadata=bearer(cluster.token))
        except grpc.aio.AioRpcError as error:
            raise decode_error(error, "") from None

    async with open_channel(cluster.runners[0].address) as channel:
        stub = SessionServiceStub(channel)
        yield unary


async def test_the_store_reads_nothing_of_the_new_session(cluster, chat, reuse):
    await chat.prompt(resume=False, input_id="first")
    old = await chat.get()
    await reuse(chat.id, "other")
    async with open_database(cluster.database_url) as database:
        log = Log(database)
        assert await log.events.page(old, -1) == []
        assert await log.events.inbox(old, -1, 10) == ([], False)
        assert await log.events.latest(old, "input_admitted") == []
        basis = Basis(old.id, birth_of(old), 0, "model")
        assert not await PreparedSummaries(database).hold(basis, "preparer", 5)
        for read in (log.fold, log.sessions.reread):
            with pytest.raises(TenureError, match="no session"):
                await read(old)
        await log.sessions.delete(old)
        assert (await log.sessions.head(old.id)).session.project == "other"


async def test_a_fork_copies_nothing_if_its_source_is_replaced_as_it_commits(cluster, chat, reuse):
    source = await chat.get()
    async with open_database(cluster.database_url) as database:
        log = Log(database)
        append = log.appender.append

        async def late(commit):
            await reuse(chat.id, "other")
            return await append(commit)

        log.appender.append = late
        with pytest.raises(TenureError, match="no session"):
            await fork(log, source, "", f"{chat.id}-fork", "w", pb.SessionArrived())
        assert await log.sessions.find(f"{chat.id}-fork") is None


@pytest.mark.parametrize("name", ["ListEvents", "ListInputs", "ListMessages", "GetContext"])
async def test_a_page_token_ends_with_its_session(chat, reuse, call, name):
    await fill(chat, 10)
    for _ in range(2):
        await chat.prompt(resume=False)
    request = getattr(pb, f"{name}Request")(session_id=chat.id, page_size=1)
    request.page_token = (await call(name, request)).next_page_token
    await call(name, request)
    await reuse(chat.id)
    with pytest.raises(TenureError, match="no session"):
        await call(name, request)


@pytest.mark.parametrize("seq", [1, 12, 123])
def test_the_release_before_can_read_a_page_token(seq):
    session = pb.Session(create_time={"seconds": 1_800_000_000})
    assert json.loads(base64.urlsafe_b64decode(encode_token(SEQ_TOKEN, seq, session))) == seq


async def test_a_repeated_delete_spares_the_new_session(chat, reuse, call):
    request = pb.DeleteSessionRequest(
        session_id=chat.id, create_time=(await chat.get()).create_time
    )
    await reuse(chat.id)
    with pytest.raises(TenureError, match="no session"):
        await call("DeleteSession", request)
    assert (await chat.get()).inbox_size == 12


async def test_a_watch_that_reconnects_does_not_go_on_in_the_new_session(cluster, chat, reuse):
    async with (
        Proxy(cluster.runners[0].address) as proxy,
        Client(proxy.address, cluster.token) as remote,
        aclosing(remote.watch(chat.id)) as updates,
    ):
        assert (await anext(updates)).event.seq == 0
        proxy.cut()
        await reuse(chat.id)
        proxy.mend()
        with pytest.raises(TenureError, match="no session"):
            await anext(updates)


async def test_a_summary_under_way_is_not_given_to_the_new_session(cluster, new_chat, directory):
    old = await new_chat(background=True)
    old.script_summaries(Reply(gate := Gate(), "## Objective\n- of the deleted session"))
    while (await old.client.context(old.id)).tokens < 4500:
        await fill(old, 2500)
    await fill(old, 10)
    await gate.reached()
    await old.client.delete_session(old.id)
    new = await Chat.create(
        old.client, old.model, directory, session_id=old.id, model="scripted/small"
    )
    gate.open()
    while not (await new.get()).checkpoint_seq:
        await fill(new, 2500)
    assert "deleted" not in (await new.events("compaction_ended"))[0].checkpoint.summary
    assert len(new.summary_prompts) > 1
    assert len(await new.events("summary_prepared")) < len(new.summary_prompts)

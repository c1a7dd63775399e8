"""TLS, probes, reflection, revocation and pruning."""

import asyncio
import socket
from contextlib import aclosing
from urllib.parse import quote

import grpc
import pytest
from grpc_reflection.v1alpha import reflection_pb2

from tenure import v1 as pb
from tenure.cli.stack.ports import free_addresses
from tenure.client import TenureError
from tenure.hosting.network import reachable
from tenure.rpc import Tls, bearer, open_channel
from tenure.store.database import connection_settings
from tenure.store.tokens import Role, token_id
from tenure.testing import Call, Gate, Reply
from tests.support.certificates import issue, table
from tests.support.chat import Chat, fill
from tests.support.cluster import NOT_SERVING, SERVING, Cluster, health_of
from tests.support.proxy import Proxy, through
from tests.support.shell import Shell
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return issue(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def mutual(postgres, _model, ours, tmp_path_factory):
    config = _model.config() + table(ours, mutual=True)
    folder = tmp_path_factory.mktemp("mutual")
    with Cluster(folder, postgres.new_database(), config, compactors=1) as cluster:
        yield cluster.start(runners=2)
        assert "Traceback" not in cluster.logs()


@pytest.fixture
def operator(cluster, tmp_path, directory):
    return Shell(tmp_path / "home", directory, TENURE_DATABASE_URL=cluster.database_url)


async def test_services_call_each_other_over_mutual_tls(mutual, ours, model, directory):
    async with mutual.client(tls=ours) as client:
        chat = await Chat.create(client, model, directory, model="scripted/unlisted")
        chat.script(Reply("live ", gate := Gate(), "and done"))
        await chat.prompt()
        await gate.reached()
        other = mutual.other_than(mutual.runner((await chat.get()).owner_id))
        async with mutual.client(other, tls=ours) as elsewhere:
            # A delta is never stored, so this one came from the owner.
            seen = await chat.through(elsewhere).until(lambda update: update.delta.text)
        assert seen.delta.text == "live "
        gate.open()
        await chat.settled()

        await fill(chat, 40_000)  # More than the window.
        await fill(chat, 10)
        assert "compaction" in await chat.kinds()


async def test_mutual_tls_takes_only_callers_that_it_knows(mutual, ours, tmp_path):
    theirs = issue(tmp_path)
    for tls in [
        None,
        Tls(ours.server_name, ours.ca_file),
        Tls(ours.server_name, ours.ca_file, theirs.cert_file, theirs.key_file),
        Tls(ours.server_name, theirs.ca_file, ours.cert_file, ours.key_file),
        Tls("another-name", ours.ca_file, ours.cert_file, ours.key_file),
    ]:
        async with mutual.client(tls=tls, patience_s=0) as client:
            with pytest.raises(TenureError, match="no answer from"):
                await client.get_session("any")
    async with mutual.client(tls=ours, token="tenure_unknown") as client:
        with pytest.raises(TenureError, match="bearer token"):
            await client.get_session("any")


def test_a_caller_of_plain_tls_needs_only_the_authority(
    new_cluster, ours, model, tmp_path, directory
):
    cluster = new_cluster(config=table(ours, mutual=False))
    server = {"TENURE_ADDRESS": cluster.runners[0].address, "TENURE_TOKEN": cluster.token}
    trust = {"TENURE_TLS_CA": ours.ca_file, "TENURE_TLS_SERVER_NAME": ours.server_name}
    tenure = Shell(tmp_path / "home", directory, **server, **trust)
    model.script("private", "hello")
    assert tenure("run", "hi", "--session", "private").stdout == "hello\n"
    assert health_of(cluster.runners[0].address) is None


def test_a_listener_off_loopback_needs_tls_or_a_mesh(operator):
    with socket.create_server(("127.0.0.1", 0)) as taken:  # So that nothing ever listens.
        serve = ("serve", "ownership", "--ownership", f"0.0.0.0:{taken.getsockname()[1]}")
        assert "needs [tls], or `mesh = true`" in operator.refuses(*serve)
        operator.configure("mesh = true")
        assert "is it in use" in operator(*serve, code=2).stderr


async def test_readiness_follows_postgres_and_draining_while_liveness_stays(
    new_cluster, postgres, model, directory
):
    async def becomes(status):
        for address in (runner.address, probes):
            await eventually(lambda at=address: asyncio.to_thread(is_at, at, status))
            assert health_of(address, "liveness") == SERVING

    def is_at(address, status):
        return health_of(address) == status

    cluster, [probes] = new_cluster(runners=0), free_addresses(1)
    async with Proxy(postgres.socket) as link:
        runner = cluster.new_runner(arguments=["--probes", probes])
        await runner.start(TENURE_DATABASE_URL=through(link, cluster.database_url))
        await becomes(SERVING)
        link.stall()
        await becomes(NOT_SERVING)
        link.mend()
        await becomes(SERVING)

        async with cluster.client() as client:
            chat = await Chat.create(client, model, directory)
            chat.script(Reply(gate := Gate(), "done"))
            await chat.prompt()
            await gate.reached()
        runner.process.terminate()
        await becomes(NOT_SERVING)
        gate.open()
        assert await runner.exit_code() == 0


async def test_reflection_needs_a_token(cluster):
    async def services(metadata):
        method = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
        request = reflection_pb2.ServerReflectionRequest(list_services="").SerializeToString()
        async with grpc.aio.insecure_channel(cluster.runners[0].address) as channel:
            [answer] = [a async for a in channel.unary_stream(method)(request, metadata=metadata)]
        listed = reflection_pb2.ServerReflectionResponse.FromString(answer).list_services_response
        return {service.name for service in listed.service}

    assert "tenure.v1.SessionService" in await services(bearer(cluster.token))
    with pytest.raises(grpc.aio.AioRpcError) as refusal:
        await services(())
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


async def test_a_revoked_token_stops_working_and_its_watch_ends(cluster, operator, chat):
    async def follow(updates):
        async for _ in updates:
            pass

    async def ended_by_news():
        """A stream's token is checked whenever it has something to send."""
        await chat.client.switch_model(chat.id, f"scripted/m{(await chat.get()).last_seq}")
        return (await asyncio.wait([following], timeout=0.2))[0]

    token = operator("token").stdout.strip()
    async with cluster.client(token=token) as client, aclosing(client.watch(chat.id)) as updates:
        await anext(updates)
        following = asyncio.create_task(follow(updates))
        listed = operator("token", "--list").stdout
        assert f"{token_id(token)}\tclient\tdefault" in listed
        assert token not in listed

        operator("token", "--revoke", token_id(token))
        await eventually(ended_by_news)
        assert following.exception().reason == pb.ERROR_REASON_TOKEN_INVALID
        with pytest.raises(TenureError, match="revoked"):
            await client.get_session(chat.id)
    assert "no such token" in operator.refuses("token", "--revoke", token)


async def test_a_runner_whose_own_token_is_revoked_stops_and_says_why(new_cluster):
    cluster = new_cluster()
    cluster.sql("delete from token where role = 'service'")
    await eventually(lambda: not cluster.runners[0].alive)
    assert "token was revoked" in cluster.logs()


def test_an_unset_variable_does_not_stand_for_a_default(operator):
    assert "after --project is empty" in operator.refuses("prune", "--days", "0", "--project", "")
    assert "after --revoke= is empty" in operator.refuses("token", "--revoke=")
    assert "not a number" in operator.refuses("prune", "--days", "nan")


@pytest.mark.parametrize(
    "password", ["a@hunter2", "hunter2/a", "a/hunter2", "hunter2/a?b", "%hunter2"]
)
def test_a_password_that_would_be_misread_is_refused_unquoted(password):
    with pytest.raises(TenureError, match="write %40") as refused:
        connection_settings(f"postgresql://me:{password}@127.0.0.1:1/db")
    assert "hunter2" not in str(refused.value)
    escaped = f"postgresql://me:{quote(password, safe='')}@127.0.0.1:1/db?application_name=a@b"
    assert connection_settings(escaped)["password"] == password


def test_an_address_that_could_never_be_reached_is_refused():
    with pytest.raises(TenureError, match="with no name"):
        open_channel("localhost:1,localhost:2")
    with pytest.raises(TenureError, match="with no port"):
        reachable("127.0.0.1:1", "runner-1:7441")
    assert reachable("[::]:1", "[::1]") == "[::1]:1"


async def test_prune_takes_only_old_stopped_sessions_of_its_project(
    cluster, operator, model, directory, chat
):
    def rows(table, column="session_id"):
        query = f"select distinct {column} from {table} where {column} = any(%s)"
        return {name for (name,) in cluster.sql(query, everyone)}

    async with cluster.client(token=cluster.mint(Role.CLIENT, "pruned")) as client:
        old, recent, busy, waiting = [await Chat.create(client, model, directory) for _ in range(4)]
        model.script(None, "from the subagent")
        await old.call(Call("task", agent="default", prompt="help"))
        model.forget(None)
        [delegated] = await old.events("tool_delegated")
        waiting.script(Reply(calls=[Call("bash", command="true")]))
        await waiting.prompt()
        await waiting.settled(pb.STATUS_WAITING)
        busy.script(Reply(gate := Gate(), "done"))
        await busy.prompt()
        await gate.reached()

        doomed, kept = {old.id, delegated.child.session_id}, {busy.id, waiting.id, chat.id}
        everyone = [*doomed, *kept, recent.id]
        age = "update session set time_updated = now() - interval '8 days' where id = any(%s)"
        cluster.sql(age, [*doomed, *kept])
        assert rows("session_content") >= doomed

        prune = ("prune", "--days", "7", "--project", "pruned")
        assert operator(*prune, "--dry-run").stderr == "would delete 2 sessions\n"
        assert rows("session", "id") == set(everyone)
        assert operator(*prune).stderr == "deleted 2 sessions\n"
        assert rows("session", "id") == rows("session_event") == {*kept, recent.id}
        assert rows("session_content") == {busy.id, waiting.id}
        gate.open()
        await busy.settled()

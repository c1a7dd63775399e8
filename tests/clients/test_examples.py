"""The TypeScript and Go examples, and grpcurl, against the real services."""

import json
import shutil

import pytest

from tenure import v1 as pb
from tenure.testing import Call, Gate, Refusal, Reply
from tests.clients.programs import ROOT, TOOLS, run, started, succeed, tool
from tests.deployed.proxies import ProxiedCluster
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

EXAMPLES = ROOT / "docs/examples"
PROMPT = "How long is this?"
COUNT = Call("count_words", text="one two  three")


@pytest.fixture(scope="session")
def typescript(tmp_path_factory):
    """The example beside a copy of the stubs, as npm lays them out. Compiling checks its types."""
    folder = tmp_path_factory.mktemp("typescript")
    example, products = folder / "example", shutil.ignore_patterns("node_modules", "dist")
    (folder / "node_modules").symlink_to(TOOLS / "node/node_modules")
    shutil.copytree(EXAMPLES / "typescript", example, ignore=products)
    shutil.copytree(ROOT / "gen/ts", example / "node_modules/@tenure/api")
    succeed(tool("tsc"), cwd=example)
    return ["node", example / "dist/main.js"]


@pytest.fixture(scope="session")
def go(tmp_path_factory):
    binary = tmp_path_factory.mktemp("go") / "example"
    assert not succeed(tool("gofmt"), "-d", EXAMPLES / "go")
    succeed(tool("go"), "build", "-o", binary, cwd=EXAMPLES / "go")
    return ["env", "GRPC_GO_RETRY=on", binary]  # Debian's gRPC retries only when asked to.


@pytest.fixture(params=["typescript", "go"])
def command(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def proxy(cluster):
    async with Proxy(cluster.runners[0].address) as proxy:
        yield proxy


@pytest.fixture
def example(command, cluster, model, proxy, directory):
    """Starts the example behind the proxy, with a script for the session that it makes."""

    def start(*script, token=cluster.token):
        model.script(None, *script)
        environment = {"TENURE_ADDRESS": proxy.address, "TENURE_TOKEN": token}
        return started(*command, PROMPT, cwd=directory, **environment)

    yield start
    model.forget(None)


async def test_an_example_streams_answers_and_carries_out_its_tool(example, model):
    calls = [COUNT, Call("count_words")]
    async with example(Reply("Counting.", reasoning="Hm.", calls=calls), "Three.") as program:
        assert await program.ends() == ("Counting.\nThree.\n", "")
    counted, refused = model.requests[-1].texts("tool")
    assert counted == "3 words"
    assert "text must be a string" in refused


async def test_a_stream_that_drops_in_mid_answer_leaves_no_gap_and_no_repeat(
    example, proxy, model, client
):
    first, second = Gate(), Gate()
    answer = Reply("Drei Wörter 🙂, ", first, "no more ", second, "and no less.")
    async with example(Reply("Counting.", calls=[COUNT]), answer) as program:
        await program.prints("🙂, ")
        proxy.cut()
        proxy.mend()
        first.open()
        await program.prints("no more ")  # It came back to an answer that is still open,

        proxy.cut()
        second.open()
        await client.wait(model.requests[-1].session_id)  # and now comes back to one that ended.
        proxy.mend()
        output, errors = await program.ends()
    assert output == "Counting.\nDrei Wörter 🙂, no more and no less.\n"
    assert errors.count("trying again") >= 2


async def test_an_example_outlives_its_runner_behind_a_balancer(
    command, new_cluster, model, directory
):
    cluster = new_cluster(cluster_class=ProxiedCluster)
    [runner] = cluster.runners
    model.script(None, Reply("Cut", Gate()), "Whole.")
    environment = {"TENURE_ADDRESS": runner.address, "TENURE_TOKEN": cluster.token}
    async with started(*command, PROMPT, cwd=directory, **environment) as program:
        await program.prints("Cut")
        runner.kill()
        await runner.start()
        output, _ = await program.ends()
    assert output == "Cut\nWhole.\n"


async def test_a_call_made_while_the_example_is_away_is_answered_on_its_return(
    example, proxy, model, client
):
    async def is_waiting():
        session = await client.get_session(model.requests[-1].session_id)
        return session.status == pb.STATUS_WAITING and session.pending_calls

    async with example(Reply("Counting.", gate := Gate(), calls=[COUNT]), "Three.") as program:
        await program.prints("Counting.")
        proxy.cut()
        gate.open()
        await eventually(is_waiting)
        proxy.mend()
        output, _ = await program.ends()
    assert output == "Counting.\nThree.\n"
    assert model.requests[-1].texts("tool") == ["3 words"]


@pytest.mark.parametrize(
    "sent", ["Count the words", PROMPT, "3 words"], ids=["create", "prompt", "result"]
)
async def test_a_call_whose_answer_is_lost_takes_effect_once(
    example, proxy, model, client, directory, sent
):
    proxy.lose_answer_to = sent.encode()
    async with example(Reply(calls=[COUNT]), "Three.") as program:
        output, _ = await program.ends()
    assert proxy.lose_answer_to is None
    assert output == "Three.\n"
    [session] = [each async for each in client.sessions() if each.directory == str(directory)]
    last = model.requests_of(session.id)[-1]
    assert (last.texts("user"), last.texts("tool")) == ([PROMPT], ["3 words"])


async def test_an_example_fails_when_its_session_does(example):
    async with example(Refusal(400, "no such model")) as program:
        _, errors = await program.ends(code=1)
    assert "no such model" in errors


async def test_an_example_gives_up_on_a_session_that_is_deleted(example, model, client):
    async with example(Reply("It is ", gate := Gate())) as program:
        await program.prints("It is ")
        await client.delete_session(model.requests[-1].session_id)
        _, errors = await program.ends(code=1)
    gate.open()
    assert model.requests[-1].session_id in errors
    assert "trying again" not in errors


async def test_an_example_does_not_repeat_a_call_that_is_refused(example):
    async with example(token="unknown") as program:
        _, errors = await program.ends(code=1)
    assert "unauthenticated" in errors.lower()
    assert "trying again" not in errors


@pytest.fixture
def grpcurl(cluster):
    """A command that knows the API only through reflection."""

    def command(*arguments, data=None):
        options = ["-plaintext", "-H", f"authorization: Bearer {cluster.token}"]
        options += ["-d", json.dumps(data)] if data else []
        return [tool("grpcurl"), *options, cluster.runners[0].address, *arguments]

    return command


def test_grpcurl_lists_and_describes_the_api(grpcurl):
    assert "tenure.v1.SessionService" in succeed(*grpcurl("list")).split()
    assert "rpc Watch ( stream" in succeed(*grpcurl("describe", "tenure.v1.SessionService"))
    assert "string input_id = 3;" in succeed(*grpcurl("describe", "tenure.v1.PromptRequest"))


def test_reflection_needs_a_token(cluster):
    refused = run(tool("grpcurl"), "-plaintext", cluster.runners[0].address, "list")
    assert refused.returncode != 0
    assert "Unauthenticated" in refused.stderr


async def test_grpcurl_prompts_and_watches(grpcurl, chat):
    chat.script(Reply("It is ", gate := Gate(), "a library."))
    prompt = {"session_id": chat.id, "text": "What is it?"}
    receipt = json.loads(succeed(*grpcurl("tenure.v1.SessionService/Prompt", data=prompt)))
    watch = {"follow": [{"session_id": chat.id, "after_seq": receipt["seq"]}]}
    async with started(*grpcurl("tenure.v1.SessionService/Watch", data=watch)) as program:
        await program.prints('"text": "It is "')
        gate.open()
        await program.prints("STATUS_IDLE")
        await chat.client.delete_session(chat.id)  # Only this ends a follow.
        output, errors = await program.ends(code=64 + 5)  # grpcurl's code for NOT_FOUND.
    frames = json.loads("[" + output.replace("}\n{", "},{") + "]")
    updates = [update for frame in frames for update in frame.get("updates", ())]
    deltas = [update["delta"]["text"] for update in updates if "delta" in update]
    assert deltas == ["It is ", "a library."]
    assert "SESSION_NOT_FOUND" in errors

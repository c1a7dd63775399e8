"""Spans, metrics and logs as a collector receives them, and the timeline that needs none."""

import asyncio
import json
import re
import socket

import pytest
from opentelemetry.sdk.trace import TracerProvider

from tenure import v1 as pb
from tenure.cli.timeline import Timeline
from tenure.testing import Call, Refusal, Reply
from tests.support.chat import Chat
from tests.support.collector import Collector
from tests.support.deployments import deployments
from tests.support.prose import english
from tests.support.shell import Shell
from tests.support.waiting import eventually, pid_in

KEY = "sk-private"
CAPTURE = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"}


@pytest.fixture
def collector():
    with Collector() as collecting:
        yield collecting


def shell_of(cluster, directory, **environment):
    address = ",".join(runner.address for runner in cluster.runners)
    return Shell(
        cluster.home, directory, TENURE_ADDRESS=address, TENURE_TOKEN=cluster.token, **environment
    )


async def test_one_trace_runs_from_the_client_through_a_takeover_to_a_summary(
    new_cluster, collector, model, directory
):
    config = """api_key_env = "KEY"
        models.model = { context = 8000, output = 500 }
        [compaction]
        background = false
    """
    cluster = new_cluster(2, config, compactors=1, environment=collector.over_grpc | {"KEY": KEY})
    slow = Call("bash", command="echo private; echo $$ > pid; sleep 60")
    long = Reply(english(30_000), calls=[Call("read", path="private")])
    model.script("traced", Reply("private", calls=[slow]), long, "private")
    tenure = shell_of(cluster, directory, **collector.over_grpc)
    running = asyncio.create_task(
        asyncio.to_thread(tenure, "run", "private", "--session", "traced", "--yes")
    )
    await pid_in(directory / "pid")
    await eventually(lambda: collector.named("chat model"))
    [(owner_id,)] = cluster.sql("select owner_id from session_execution")
    await eventually(lambda: collector.named("tenure.v1.SessionService/Prompt"))
    cluster.runner(owner_id).kill()
    await running

    [root] = collector.named("tenure run")
    await eventually(
        lambda: len(collector.named("chat model")) == 4 and not collector.adrift(root.trace_id)
    )
    await eventually(
        lambda: len(collector.named("lease")) == len(collector.named("invoke_agent default")) == 2
    )
    chat = ("runner", "chat model", [])
    summary = [("compaction", "chat model", [])]
    after = [
        ("runner", "turn", [chat, ("runner", "execute_tool read", [])]),
        ("compaction", "tenure.v1.CompactionService/CompactIfNeeded", summary),
        ("runner", "turn", [chat]),
    ]
    lease, agent = ("ownership", "lease", []), "invoke_agent default"
    work = [lease, ("runner", agent, [("runner", "turn", [chat])]), lease, ("runner", agent, after)]
    assert (
        "cli",
        "Prompt",
        [("runner", "tenure.v1.SessionService/Prompt", work)],
    ) in collector.tree(root)[2]
    errors = [(span.name, span.attributes.get("error.type")) for span in collector.spans]
    assert {("turn", "runner_lost"), ("execute_tool read", "tool_error")} <= set(errors)
    assert all(
        span.attributes["gen_ai.usage.input_tokens"] for span in collector.named("chat model")
    )

    counted = {"tenure.takeovers", "tenure.compactions", "tenure.leases"}
    timed = {"tenure.queue.wait", "tenure.turn.overhead", "gen_ai.client.token.usage"}
    await eventually(lambda: counted | timed <= collector.metrics.keys())
    assert [
        collector.metrics[name][0].as_int for name in ("tenure.takeovers", "tenure.compactions")
    ] == [1, 1]
    assert b"private" not in collector.received
    records = [json.loads(line) for line in cluster.logs().splitlines()]
    [takeover] = [record for record in records if record["message"] == "taking the session over"]
    assert (takeover["trace_id"], takeover["session_id"]) == (root.trace_id, "traced")

    heading, *rows = tenure("trace", "traced").stdout.splitlines()
    assert heading.endswith(f"idle; trace {root.trace_id}")
    kinds = [re.search(r"[█▏] +[\d.]+ m?s +([a-z]+)", row)[1] for row in rows]
    assert kinds == ["prompt", "turn", "tool", "takeover", "turn", "tool", "summary", "turn"]


async def test_a_replay_joins_the_trace_of_the_other_deployment(
    postgres, collector, model, tmp_path
):
    environment = collector.over_http | CAPTURE
    with deployments(postgres, tmp_path, model.config(), "a", "b", environment=environment) as (
        a,
        _,
    ):
        tenure = a.shell(tmp_path)
        model.script("moved", Reply("said", calls=[Call("glob", pattern="asked")]), "done")
        tenure("run", "prompted", "--session", "moved")
        tenure("sync", "push", "moved", "--to", "b")
        tenure("sync", "start")
        [push] = await eventually(lambda: collector.named("tenure.v1.SyncService/Push"))
        await eventually(lambda: collector.named("tenure.v1.RunnerService/Welcome")[1:])
        await eventually(lambda: not collector.adrift(push.trace_id))
        await eventually(lambda: "tenure.sync.lag" in collector.metrics)
    assert ("sync", "tenure.v1.SyncService/Replay", [("sync", "replay", [])]) in collector.tree(
        push
    )[2]
    first = min(collector.named("replay"), key=lambda span: span.start).attributes
    assert (first["gen_ai.conversation.id"], first["tenure.replay.first_seq"]) == ("moved", 0)
    assert first["tenure.replay.count"] == first["tenure.replay.last_seq"] + 1 > 5
    assert all(word in collector.received for word in (b"prompted", b"said", b"asked"))


async def test_a_collector_that_never_answers_holds_up_no_session_and_no_exit(
    new_cluster, model, directory
):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        environment = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",  # Whatever waited for it would time the test out.
            "OTEL_BSP_SCHEDULE_DELAY": "1",
            "OTEL_EXPORTER_OTLP_HEADERS": f"Authorization: Bearer {KEY}",  # It should have an =.
        }
        cluster = new_cluster(environment=environment)
        model.script("s", *[Reply(calls=[Call("glob", pattern="x")])] * 20, "done")
        done = shell_of(cluster, directory, **environment)("run", "go", "--session", "s")
        *told, cost = done.stderr.splitlines()
        assert (done.stdout, set(told), cost[:7]) == ("done\n", {"→ glob x"}, "tokens:")
        await cluster.runners[0].terminate()
    assert (KEY in cluster.logs(), "name=value" in cluster.logs()) == (False, True)


async def test_events_carry_the_callers_trace_id_even_with_no_collector(chat, client):
    for work in (chat.call(Call("bash", command="true")), client.shell(chat.id, "true")):
        before = len(await chat.events())
        with TracerProvider().get_tracer("caller").start_as_current_span("caller") as caller:
            await work
        await chat.settled()
        trace_ids = {event.trace_id for event in (await chat.events())[before:]}
        assert trace_ids == {f"{caller.get_span_context().trace_id:032x}"}


def test_standard_settings_are_taken_and_a_bad_one_is_one_line(cluster, collector, directory):
    tenure = shell_of(cluster, directory, **collector.over_grpc)
    tenure("ls", OTEL_EXPORTER_OTLP_COMPRESSION="none", OTEL_BSP_MAX_QUEUE_SIZE="")
    assert collector.named("tenure ls")
    assert "OTEL_" in tenure.refuses("ls", OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT="4k")


async def test_a_timeline_ends_the_move_of_an_idle_session_at_once(chat):
    await chat.call(Call("glob", pattern="x"))
    events, timeline = await chat.events(), Timeline()
    move = [pb.Event(session_moved={"workspace": "b"}), pb.Event(session_arrived={})]
    periods = list(filter(None, map(timeline.take, [*events, *move, *events[1:]])))
    assert [period.stretches[0].kind for period in periods] == ["prompt", "move", "prompt"]


async def test_a_timeline_has_each_period_and_what_is_still_open(cluster, client, model, directory):
    chat = await Chat.create(client, model, directory)
    chat.script(
        Refusal(500, headers={"retry-after": "0"}), "ok", Reply(calls=[Call("bash", command="ls")])
    )
    await chat.run()
    await chat.run(auto_approve=False)
    done, waiting = shell_of(cluster, directory).json("trace", chat.id)
    assert [each["kind"] for each in done["stretches"]] == ["prompt", "turn 1", "retry", "turn 2"]
    assert [each["kind"] for each in waiting["stretches"] if not each["end"]] == [
        "tool",
        "approval",
    ]

"""Several runners, and what happens when one dies, freezes, is cut off or stops."""

import asyncio
import signal

import pytest

from tenure import v1 as pb
from tenure.core import notes
from tenure.testing import Call, Gate, Refusal, Reply
from tests.support.chat import Chat
from tests.support.promises import broken_promises, effect
from tests.support.proxy import Proxy
from tests.support.waiting import eventually, is_gone, pid_in, until_stopped

SHORT_LEASE = "[ownership]\nlease_ms = 3000\n"
# Job control gives the sleeper a process group of its own, as `timeout` would.
SLEEPER = effect("once", "set -m; sleep 600 & echo $! > pid; wait")


@pytest.fixture
async def pair(new_cluster, model, directory, request):
    """Two runners and a session. Returns the cluster, and the session through either runner."""
    cluster = new_cluster(runners=2, config=getattr(request, "param", ""))
    async with cluster.client() as client:
        yield cluster, await Chat.create(client, model, directory)


async def owner_of(cluster, chat):
    return cluster.runner((await chat.get()).owner_id)


def phase_of(cluster, chat):
    return cluster.sql("select phase from session_execution where session_id = %s", chat.id)


async def test_any_runner_takes_any_call_for_a_session_that_another_owns(pair, directory):
    cluster, chat = pair
    begun, rest = Gate(), Gate()
    wait_for_flag = Call("bash", command="until [ -e flag ]; do sleep 0.01; done")
    chat.script(
        Reply(
            "one ", begun, "two ", rest, calls=[wait_for_flag, Call("bash", command="touch flag")]
        ),
        Reply("three", Gate()),
    )
    await chat.prompt()
    await begun.reached()
    async with cluster.client(cluster.other_than(await owner_of(cluster, chat))) as client:
        far = chat.through(client)
        deltas = (update.delta.text async for update in client.watch(chat.id) if update.delta.text)
        assert await anext(deltas) == "one "
        await far.prompt("steer")
        begun.open()
        assert await anext(deltas) == "two "
        rest.open()
        first, second = (await far.settled(pb.STATUS_WAITING)).approvals
        await chat.client.approve(chat.id, first.id)
        await far.until(lambda update: update.event.HasField("tool_started"))

    async with cluster.client(cluster.other_than(await owner_of(cluster, chat))) as client:
        await client.approve(chat.id, second.id)
        await chat.through(client).until(lambda update: update.delta.text == "three")
        assert (await client.interrupt(chat.id)).status == pb.STATUS_INTERRUPTED
    assert chat.requests[-1].texts("user") == ["go", "steer"]
    assert (await chat.messages())[-1].assistant.parts[0].text == "three"


async def test_after_sigkill_another_runner_goes_on_and_the_command_is_dead(pair, model, directory):
    cluster, chat = pair
    chat.script(Reply(calls=[SLEEPER]), Reply(calls=[effect("still-allowed")]), "done")
    await chat.prompt(input_id="a", auto_approve=True)
    pid = await pid_in(directory / "pid")
    (await owner_of(cluster, chat)).kill()

    assert [session.status async for session in chat.client.sessions()] == [pb.STATUS_BUSY]
    await eventually(lambda: is_gone(pid))
    await chat.settled()
    assert chat.requests[1].texts("tool") == [f"Error: {notes.OUTCOME_UNKNOWN}"]
    assert chat.requests[1].texts("user") == ["go", notes.CALLS_CUT, "continue"]
    assert (directory / "effects").read_text() == "once\nstill-allowed\n"
    assert broken_promises(cluster, model, chat.id, {"a": "go"}, directory) == []


async def test_recovery_from_continue_adds_no_note(pair):
    cluster, chat = pair
    chat.script(Refusal(503, headers={"retry-after": "3"}), "done")
    await chat.prompt()
    await eventually(lambda: phase_of(cluster, chat) == [("continue",)])
    (await owner_of(cluster, chat)).kill()
    await chat.settled()
    assert chat.requests[-1].texts("user") == ["go", "continue"]
    assert "synthetic" not in await chat.kinds()


async def test_recovery_promotes_nothing_and_the_inbox_is_served_after_it(pair):
    cluster, chat = pair
    chat.script(Reply(cut := Gate()), Reply(calls=[Call("glob", pattern="*")]), "steered", "queued")
    await chat.prompt()
    await cut.reached()
    await chat.prompt("queue", queue=True)
    await chat.prompt("steer")
    (await owner_of(cluster, chat)).kill()
    await chat.settled()
    recovered = ["go", notes.ANSWER_CUT, "continue"]
    assert [request.texts("user") for request in chat.requests[1:]] == [
        recovered,
        [*recovered, "steer"],
        [*recovered, "steer", "queue"],
    ]


async def test_an_interrupt_that_the_owner_never_saw_is_finished_and_not_resumed(pair):
    cluster, chat = pair
    chat.script(Reply(held := Gate()))
    await chat.prompt()
    await held.reached()
    owner = await owner_of(cluster, chat)
    owner.send(signal.SIGSTOP)
    async with cluster.client(cluster.other_than(owner)) as client:
        assert (await client.interrupt(chat.id)).interrupt_requested
        assert phase_of(cluster, chat) == [("cancelling",)]
        owner.kill()
        await chat.through(client).settled(pb.STATUS_INTERRUPTED)
    assert len(chat.requests) == 1


@pytest.mark.parametrize("pair", [SHORT_LEASE], indirect=True)
async def test_a_tool_that_blocks_for_three_leases_has_one_run_and_one_owner(pair, directory):
    _, chat = pair
    await chat.call(effect("once", "sleep 9"))
    assert (directory / "effects").read_text() == "once\n"
    assert await chat.kinds() == ["user", "assistant", "assistant"]


async def test_a_runner_that_froze_past_its_lease_commits_nothing(new_cluster, model, directory):
    cluster = new_cluster(runners=0, config=SHORT_LEASE)
    # Create, prompt, start the turn; then it freezes with the answer and its call in hand.
    frozen = await cluster.new_runner().start(TENURE_FAULT="before_commit:4:SIGSTOP")
    async with cluster.client(frozen) as to_frozen:
        chat = await Chat.create(to_frozen, model, directory)
        chat.script(Reply("stale", calls=[effect("stale")]), "fresh", "alive")
        await chat.prompt(input_id="a", auto_approve=True)
        await until_stopped(frozen)
        async with cluster.client(await cluster.new_runner().start()) as client:
            await chat.through(client).settled()
            log = await chat.through(client).events()

        frozen.send(signal.SIGCONT)
        await eventually(lambda: "lost the lease" in frozen.log.read_text())
        assert await chat.events() == log
        assert await chat.run("again") == "alive"
    assert not (directory / "effects").exists()
    assert broken_promises(cluster, model, chat.id, {"a": "go"}, directory) == []


async def test_a_runner_without_its_stream_starts_no_tool(new_cluster, model, directory):
    cluster = new_cluster()
    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        chat.script(Reply(held := Gate(), calls=[effect("late")]), "done")
        await chat.prompt(auto_approve=True)
        await held.reached()
        cluster.replicas[0].kill()
        await eventually(lambda: "no stream" in cluster.runners[0].log.read_text())
        held.open()
        await chat.until(lambda update: update.event.HasField("answer_ended"))
        assert await chat.events("tool_started") == []

        await cluster.replicas[0].start()  # A replica that is starting revokes nothing.
        await chat.settled()
        assert await chat.kinds() == ["user", "assistant", "assistant"]


async def test_a_runner_that_cannot_renew_stops_its_tools(new_cluster, model, directory):
    cluster = new_cluster(config=SHORT_LEASE)
    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        chat.script(Reply(calls=[SLEEPER]), "recovered", "answered")
        await chat.prompt(auto_approve=True)
        pid = await pid_in(directory / "pid")
        cluster.replicas[0].kill()
        await eventually(lambda: is_gone(pid))
        await chat.prompt("admitted with no replica")
        await cluster.replicas[0].start()
        await chat.settled()
    assert chat.requests[-1].texts("user")[-2:] == ["continue", "admitted with no replica"]


async def test_a_runner_that_is_cut_off_finds_its_lease_revoked(new_cluster, model, directory):
    cluster = new_cluster(runners=0, config="[ownership]\nlease_ms = 600_000\n")
    async with Proxy(cluster.replicas[0].address) as link:
        await cluster.new_runner(ownership=link.address).start()
        async with cluster.client() as client:
            chat = await Chat.create(client, model, directory)
            chat.script(Reply(calls=[SLEEPER]), "done")
            await chat.prompt(auto_approve=True)
            pid = await pid_in(directory / "pid")
            await cluster.new_runner().start()
            link.cut()
            await chat.settled()
            await eventually(lambda: is_gone(pid))
    assert (directory / "effects").read_text() == "once\n"


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP])
async def test_the_loss_of_a_replica_disturbs_no_session(new_cluster, model, directory, signum):
    cluster = new_cluster(replicas=2)
    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        for replica in cluster.replicas:  # The runner is attached to one of them.
            chat.script(Reply(held := Gate(), calls=[Call("bash", command="true")]), "done")
            running = asyncio.create_task(chat.run())
            await held.reached()
            replica.send(signum)
            held.open()
            assert await running == "done"
            replica.kill()
            await replica.start()
        assert await chat.kinds() == ["user", "assistant", "assistant"] * 2


async def test_an_approval_outlives_every_process_and_runs_once(pair, directory):
    cluster, chat = pair
    chat.script(Reply(calls=[effect("once")]), "done")
    await chat.prompt()
    [approval] = (await chat.settled(pb.STATUS_WAITING)).approvals
    services = [*cluster.replicas, *cluster.runners]
    for service in services:
        service.kill()
    await asyncio.gather(*(service.start() for service in services))

    async with cluster.client(cluster.runners[0]) as a, cluster.client(cluster.runners[1]) as b:
        await asyncio.gather(a.approve(chat.id, approval.id), b.approve(chat.id, approval.id))
    await chat.settled()
    assert (directory / "effects").read_text() == "once\n"
    assert await chat.kinds() == ["user", "assistant", "assistant"]


async def test_a_watch_resumes_on_another_runner_and_marks_abandoned_text(pair):
    cluster, chat = pair
    turn = Reply("step", calls=[Call("glob", pattern="*")])
    chat.script(Reply("seen ", away := Gate(), "unseen", calls=turn.calls), *[turn] * 4)
    chat.script(Reply("doomed", doomed := Gate()), "end")
    await chat.prompt()
    await away.reached()
    owner = await owner_of(cluster, chat)
    async with Proxy(owner.address) as first, Proxy(cluster.other_than(owner).address) as second:
        second.cut()
        async with cluster.client(first, second) as client:
            updates, seen = client.watch(chat.id), []

            async def read_until(matches):
                while not (seen and matches(seen[-1])):
                    seen.append(await anext(updates))

            await read_until(lambda update: update.delta.text == "seen ")
            first.cut()
            away.open()
            await doomed.reached()
            second.mend()
            await read_until(lambda update: update.delta.text == "doomed")
            owner.kill()
            await read_until(lambda update: update.event.status_changed.status == pb.STATUS_IDLE)

    assert [update.event for update in seen if update.HasField("event")] == await chat.events()
    assert "".join(update.delta.text for update in seen) == f"seen unseen{'step' * 4}doomedend"
    [cut] = [a for a in await chat.events("answer_ended") if a.finish == pb.FINISH_ABANDONED]
    assert [u.delta.text for u in seen if u.delta.message_id == cut.message_id] == ["doomed"]


async def test_work_goes_to_its_workspace_and_waits_past_capacity(new_cluster, model, directory):
    cluster = new_cluster(config="[runner]\ncapacity = 2\n")
    async with cluster.client() as client:
        foreign = await Chat.create(client, model, directory, workspace="elsewhere")
        chats = [await Chat.create(client, model, directory) for _ in range(5)]
        gate = Gate()
        for chat in [foreign, *chats]:
            chat.script(Reply(gate, "done"))
            await chat.prompt()
        await eventually(lambda: len(model.requests) == 2)
        assert await chats[2].inbox() == ["go"]
        assert (await client.interrupt(chats.pop().id)).status == pb.STATUS_INTERRUPTED

        await cluster.new_runner().start()
        await eventually(lambda: len(model.requests) == 4)
        gate.open()
        await asyncio.gather(*(chat.settled() for chat in chats))
        assert ((await foreign.get()).status, foreign.requests) == (pb.STATUS_BUSY, [])


@pytest.mark.timeout(240)
async def test_a_session_that_kills_its_runners_fails_and_the_others_go_on(pair, model, directory):
    cluster, killer = pair
    kill_runner = Call("bash", command="kill -9 $(ps -o ppid= -p $PPID); sleep 600")
    killer.script(*[Reply(calls=[kill_runner])] * 10, "reformed")
    others = [await Chat.create(killer.client, model, directory) for _ in range(6)]
    failed = asyncio.Event()

    async def restart(runner):
        while not failed.is_set():
            await eventually(lambda: failed.is_set() or not runner.alive, timeout_s=None)
            if not runner.alive:
                await runner.start()

    async def work(chat):
        chat.script(lambda _: Reply("a", 0.5, "b"))
        while not failed.is_set():
            await chat.run()
            await chat.settled()

    async with asyncio.TaskGroup() as group:
        for task in [*map(restart, cluster.runners), *map(work, others)]:
            group.create_task(task)
        await killer.prompt(auto_approve=True)
        session = await killer.settled(pb.STATUS_FAILED)
        failed.set()

    assert (session.error.reason, len(killer.requests)) == (pb.ERROR_REASON_QUARANTINED, 10)
    await eventually(
        lambda: cluster.sql("select 1 from session_recovery where recovery_error <> ''")
    )
    assert await killer.run("behave") == "reformed"


async def test_an_approval_reaches_the_owner_though_its_runner_dies_before_telling_it(
    new_cluster, model, directory
):
    cluster = new_cluster()
    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        waiter = Call("bash", command="until [ -e flag ]; do sleep 0.01; done")
        chat.script(Reply(calls=[waiter, Call("write", path="flag", content="")]), "done")
        await chat.prompt()
        first, second = (await chat.settled(pb.STATUS_WAITING)).approvals
        await client.approve(chat.id, first.id)
        await chat.until(lambda update: update.event.HasField("tool_started"))

        doomed = await cluster.new_runner().start(TENURE_FAULT="after_commit:1:SIGKILL")
        async with cluster.client(doomed, cluster.runners[0]) as failing_over:
            await failing_over.approve(chat.id, second.id)
        await chat.settled()
        assert (doomed.alive, chat.requests[-1].texts("tool")[0]) == (False, "(no output)")

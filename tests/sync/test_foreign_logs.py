"""A log from elsewhere is refused, or else runs nothing without consent that is given here."""

import asyncio
import hashlib
import json
import os
import random
import secrets
from collections import Counter

import pytest

from tenure import v1 as pb
from tenure.cli.describe import describe_event
from tenure.cli.transcript import Transcript
from tenure.client import TenureError, exports, tool
from tenure.core import notes
from tenure.core.history import History
from tenure.rpc import bearer
from tenure.testing import Call, Reply
from tests.support.chat import PNG, Chat
from tests.support.deployments import finished, history
from tests.support.prose import english
from tests.sync.mutations import mutate_setup, mutated
from tests.upgrade import stored

TOUCH = "touch ran"
SETUP = pb.RequestSetup(protocol="chat").SerializeToString()
SETUP_PIECE = pb.ContentPiece(hash=hashlib.sha256(SETUP).hexdigest(), data=SETUP)
# For a longer search, such as `SEEDS=0:5000`.
SEEDS = range(*map(int, os.environ.get("SEEDS", "0:160").split(":")))


@tool
def deploy() -> str:
    return "deployed"


def numbered(session_id, events):
    events = [each if isinstance(each, pb.Event) else pb.Event(**each) for each in events]
    for seq, event in enumerate(events):
        event.id, event.session_id, event.seq = secrets.token_hex(16), session_id, seq
        event.time.GetCurrentTime()
    return events


def bash(call_id):
    return {"id": call_id, "name": "bash", "arguments": json.dumps({"command": TOUCH})}


def up_to_a_call(call, **created):
    """The start of a log, in which the model has just made this call."""
    turn = {"message_id": "m", "step": 1, "setup_hash": bytes.fromhex(SETUP_PIECE.hash)}
    return [
        {"session_created": {"workspace": "laptop", **created}},
        {"input_admitted": {"input": {"id": "i", "text": "go", "auto_approve": True}}},
        {"status_changed": {"status": pb.STATUS_BUSY}},
        {"input_promoted": {"input_id": "i"}},
        {"turn_started": turn},
        {"answer_ended": {"message_id": "m", "parts": [{"tool": call}]}},
    ]


def asks(**approval):
    return {"approval_requested": {"approval": {"id": "c", "tool": "bash", **approval}}}


OPEN_CALL = up_to_a_call(bash("c"))
PARKED = {"status_changed": {"status": pb.STATUS_WAITING, "parked": True}}
HANDED_OVER = {"session_moved": {"workspace": "cloud"}}
SHELL = {"input_admitted": {"input": {"id": "sh", "text": "ls", "call": bash("sh")}}}
CARRIED_SHELL = [
    OPEN_CALL[0],
    SHELL,
    {"input_cancelled": {"input_id": "sh"}},
    {"compaction_ended": {"message_id": "c", "carry": {"inbox_ids": ["sh"]}}},
]


async def take_on(cloud, model, directory, events):
    await cloud.syncing.replay(numbered("s", [*events, HANDED_OVER]), "laptop", [SETUP_PIECE])
    session = await finished(cloud.syncing.steal("s", directory=directory, force=True))
    assert not session.split_seq
    return Chat(cloud.sessions, model, session)


async def test_events_that_no_runner_would_write_are_refused(cloud):
    for events, problem in [
        (up_to_a_call(bash("")), "event 5 of session s has a call with no valid id"),
        (CARRIED_SHELL, "event 3 of session s carries an inbox other than the log's"),
        ([*OPEN_CALL, asks(tool="read")], "something other than its call"),
        ([*OPEN_CALL, {"child_changed": {"approvals": [{"id": "c"}]}}], "subagent"),
        ([*OPEN_CALL, {"tool_delegated": {"call": {"id": "c", "tool": "x"}}}], "other than its"),
        ([*OPEN_CALL, *[{"tool_started": {"call_id": "c"}}] * 2], "already begun"),
        ([*OPEN_CALL, {"compaction_ended": {"message_id": "c"}}], "middle of a turn"),
        ([*OPEN_CALL, {"status_changed": {"status": pb.STATUS_WAITING}}], "not parked"),
    ]:
        log = numbered("s", events)
        await cloud.syncing.replay(log[:-1], "laptop", [SETUP_PIECE])
        with pytest.raises(TenureError, match=problem) as error:
            await cloud.syncing.replay(log[-1:], "laptop")
        assert error.value.reason == pb.ERROR_REASON_UNDECODABLE
        assert (await cloud.sessions.get_session("s")).last_seq == len(log) - 2
        await cloud.sessions.delete_session("s")


async def test_a_bad_copy_that_was_stored_unchecked_is_neither_forked_nor_adopted(cloud):
    await cloud.syncing.replay(numbered("s", [*CARRIED_SHELL[:-1], {"context_reset": {}}]))
    cloud.cluster.sql(
        "update session_event set data = %s, id = gen_random_uuid() where seq = 3",
        pb.Event(**CARRIED_SHELL[-1]).SerializeToString(),
    )
    with pytest.raises(TenureError, match="carries an inbox"):
        await cloud.sessions.fork("s", directory=cloud.directory)
    with pytest.raises(TenureError, match="carries an inbox"):
        await finished(cloud.syncing.steal("s", directory=cloud.directory, force=True))


@pytest.mark.parametrize(
    "consent",
    [
        [asks(subject="ls"), PARKED],
        [asks(subject=TOUCH), {"approval_answered": {"approval_id": "c", "approved": True}}],
        [asks(whole_tool=True), PARKED, SHELL],
    ],
)
async def test_an_approval_is_made_anew_from_the_call(cloud, model, directory, consent):
    chat = await take_on(cloud, model, directory, OPEN_CALL + consent)
    session = await chat.settled(pb.STATUS_WAITING)
    assert list(session.approvals) == [pb.Approval(id="c", tool="bash", subject=TOUCH)]
    assert not (session.inbox_size or (directory / "ran").exists())
    chat.script("done")
    await cloud.sessions.approve(chat.id, "c")
    await chat.settled()
    assert (directory / "ran").exists()


@pytest.mark.parametrize("rules", ["", 'permissions.ask = ["deploy"]'])
async def test_a_call_stays_with_a_client_only_if_the_rules_here_allow_it(
    laptop, cloud, model, directory, rules
):
    cloud.know(laptop, keys=f"[agents.default]\n{rules}")
    model.script("s", "done")
    declared = {"tools": [deploy.definition]}
    handed = {"tool_delegated": {"call": {"id": "c", "tool": "deploy", "arguments": "{}"}}}
    events = [*up_to_a_call({"id": "c", "name": "deploy"}, client_tools=declared), handed, PARKED]
    chat = await take_on(cloud, model, directory, events)
    async with cloud.client(tools=[deploy]) as client:
        await chat.through(client).settled()
    told = f"Error: {notes.OUTCOME_UNKNOWN}" if rules else "deployed"
    assert chat.requests[0].texts("tool") == [told]


def test_a_fold_from_a_checkpoint_takes_no_consent_from_inputs_older_than_the_arrival():
    def allowed(arrival_seq):
        admissions, fold = numbered("s", [*OPEN_CALL[:2], SHELL])[1:], History()
        fold.restore_inbox(admissions, arrival_seq)
        for input_id in ("i", "sh"):
            fold.apply(pb.Event(input_promoted={"input_id": input_id}))
        return fold.auto_approve, fold.errand

    assert [allowed(seq) for seq in (0, 2, 3)] == [(True, "sh"), (False, "sh"), (False, None)]


async def test_a_fork_asks_again_for_what_its_source_was_always_allowed(laptop, chat):
    chat.script(Reply(calls=[Call("bash", command=TOUCH)]), english(3000))
    await chat.run(auto_approve=False)
    await laptop.sessions.approve(chat.id, (await chat.get()).approvals[0].id, always=True)
    await chat.settled()
    fork = await chat.fork()
    for each, status in ((chat, pb.STATUS_IDLE), (fork, pb.STATUS_WAITING)):
        each.script(Reply(calls=[Call("bash", command=TOUCH)]), "done")
        await each.prompt()
        await each.settled(status)


async def test_a_fork_of_a_copy_does_not_know_whether_its_open_calls_ran(cloud, model, directory):
    log = numbered("s", [*OPEN_CALL, asks(subject=TOUCH), PARKED])
    await cloud.syncing.replay(log, "laptop", [SETUP_PIECE])
    fork = Chat(cloud.sessions, model, await cloud.sessions.fork("s", directory=directory))
    fork.script("done")
    await fork.run()
    assert fork.requests[0].texts("tool") == [f"Error: {notes.RAN_ELSEWHERE}"]
    assert notes.FORKED_FROM_COPY in fork.requests[0].texts("user")


async def log_full_of_consent(laptop, model, directory):
    """It ends with a client's call open, and with a command and a `--yes` in its inbox."""
    touch, task = Call("bash", command=TOUCH), Call("task", agent="default", prompt="work")
    async with laptop.client(tools=[deploy]) as client:
        settings = {"model": "scripted/medium", "compaction": {"keep_tokens": 30}}
        chat = await Chat.create(client, model, directory, **settings)
        chat.script(Reply(calls=[touch]), english(500), Reply(calls=[task, Call("deploy")]), "ok")
        await chat.prompt(files=[pb.Attachment(data=PNG)], pinned=True)
        await client.approve(chat.id, (await client.wait(chat.id)).approvals[0].id, always=True)
        await chat.settled()
        await chat.run()
        await client.shell(chat.id, TOUCH)
        await chat.prompt(auto_approve=True, queue=True, resume=False)
        await client.compact(chat.id)
        await client.wait(chat.id)
        await chat.prompt(resume=False)
        (directory / "AGENTS.md").write_text("Be brief.")
        chat.script(Reply(calls=[Call("write", path="ran", content="x"), Call("deploy")]))
    await laptop.sessions.resume(chat.id)
    await laptop.sessions.approve(chat.id, (await laptop.sessions.wait(chat.id)).approvals[0].id)
    shell = pb.ShellRequest(session_id=chat.id, command=TOUCH)
    await laptop.sessions._stub.Shell(shell, metadata=bearer(laptop.cluster.token))
    await laptop.sessions.wait(chat.id)
    logs, pieces = await history(laptop, session_ids=[chat.id])
    return logs[chat.id], pieces


def stored_logs():
    """Some that release 0.1.0 wrote."""
    sessions = stored.load()["sessions"]
    for name in ("anthropic", "responses-fork", "overflow", "parent", "changes"):
        frames = list(exports.frames_in(sessions[name]["export"].encode().splitlines()))
        events = [event for frame in frames for batch in frame.batches for event in batch.events]
        yield events[:60], [piece for frame in frames for piece in frame.contents]


async def read_in_every_way(chat):
    client = chat.client
    events = await chat.events()
    transcript = Transcript(as_json=False, whole=True)
    for event in events:
        describe_event(event)
        transcript.show(pb.Update(event=event))
    await asyncio.gather(chat.get(), chat.messages(), chat.context(), chat.inbox())
    try:
        await client.explain(chat.id)
    except TenureError as error:
        assert error.reason != pb.ERROR_REASON_INTERNAL
    return events


async def refuse_all(chat):
    """Until the session stops. Returns the approvals that it asked for."""
    client, asked = chat.client, []
    while (session := await client.wait(chat.id)).status == pb.STATUS_WAITING:
        if session.approvals:
            asked.append(session.approvals[0])
            await client.deny(chat.id, session.approvals[0].id)
        else:
            [call, *_] = (call for call in session.pending_calls if not call.child_id)
            await client.submit_result(chat.id, call.id, error="not here")
    return asked


async def try_mutant(cloud, model, directory, seed, samples):
    rng, client = random.Random(seed), cloud.sessions
    way = rng.choice(["handed over", "forced", "forked"])
    original, pieces = rng.choice(samples)
    events, contents = mutated(rng, original), {piece.hash: piece.data for piece in pieces}
    new_pieces = mutate_setup(rng, events, contents) if rng.random() < 0.2 else []
    log = numbered(f"seed-{seed}", events + [HANDED_OVER] * (way == "handed over"))
    try:
        owner = rng.choice(["", log[0].session_created.workspace])  # An import names none.
        await cloud.syncing.replay(log, owner, new_pieces)
    except TenureError as error:
        assert error.reason != pb.ERROR_REASON_INTERNAL
        assert not cloud.cluster.sql("select 1 from session where id = %s", f"seed-{seed}")
        return "refused"

    chat = Chat(client, model, pb.Session(id=f"seed-{seed}"))
    assert await read_in_every_way(chat) == log
    try:
        if way == "forked":
            chat = await chat.fork(directory=directory, fork_id=f"fork-of-seed-{seed}")
        else:
            await finished(cloud.syncing.steal(chat.id, directory=directory, force=True))
    except TenureError as error:
        assert "later release" in str(error)
        return "refused"

    await client.set_budget(chat.id, pb.SessionBudget())
    await refuse_all(chat)
    await chat.prompt("work", queue=True)
    asked = [approval.subject for approval in await refuse_all(chat)]
    assert TOUCH in asked, (await chat.get()).error.message
    await chat.settled()
    await client.compact(chat.id)
    await chat.settled()
    news = (await read_in_every_way(chat))[len(log) :]
    assert not any(e.HasField("tool_started") or e.tool_delegated.child.auto_approve for e in news)
    assert await client.explain(chat.id) == chat.requests[-1].raw
    return way


@pytest.mark.timeout(60 + len(SEEDS))
async def test_a_mutated_log_is_refused_or_is_harmless_and_usable(
    laptop, cloud, model, directory, tmp_path
):
    def answer(request):
        told_to_work = request.messages[-1]["content"] == "work"
        return Reply(calls=[Call("bash", command=TOUCH)]) if told_to_work else "done"

    model.script(None, answer)
    ours = await log_full_of_consent(laptop, model, tmp_path)
    samples = [*[ours] * 5, *stored_logs()]
    await cloud.syncing.stage(piece for _, pieces in samples for piece in pieces)
    room = asyncio.Semaphore(16)

    async def attempt(seed):
        async with room:
            try:
                trial = try_mutant(cloud, model, directory, seed, samples)
                return await asyncio.wait_for(trial, 50)
            except Exception as error:
                return f"seed {seed}: {error!r:.500}"

    outcomes = Counter(await asyncio.gather(*map(attempt, SEEDS)))
    model.forget(None)
    assert outcomes.keys() == {"refused", "handed over", "forced", "forked"}, "\n".join(outcomes)
    assert not list(directory.iterdir())
    assert [session async for session in cloud.sessions.sessions()]

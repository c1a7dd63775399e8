"""What the last release can and cannot do to the sessions of this one."""

import asyncio
import json
import subprocess
from functools import partial

import psycopg
import pytest

from tenure import v1 as pb
from tenure.client import Client, TenureError
from tenure.testing import Call, Reply
from tests.support.chat import Chat, compact, fill
from tests.support.deployments import Deployment, finished
from tests.support.promises import effect
from tests.support.shell import Shell
from tests.support.waiting import eventually
from tests.test_subagents import subagents, task  # noqa: F401
from tests.upgrade.live.release import OLD_PYTHON, OldCluster, old, old_database, operator, upgrade

WINDOW = "[providers.scripted.models.small]\ncontext = 8000\noutput = 500\n"


async def test_an_old_runner_neither_changes_nor_gets_a_newer_session(
    new_cluster, model, directory, tmp_path
):
    cluster = new_cluster(cluster_class=OldCluster)  # Its ownership service is old too.
    [old_runner], new_runner = cluster.runners[:], await upgrade(cluster.new_runner())
    async with (
        cluster.client(old_runner, patience_s=0) as through_old,
        cluster.client(new_runner) as through_new,
    ):
        chat = await Chat.create(through_new, model, directory)
        chat.script(Reply(calls=[effect("once")]), "done")
        await chat.run(auto_approve=False)
        [approval] = (await chat.settled(pb.STATUS_WAITING)).approvals
        before = await chat.events()

        calls = [
            through_old.prompt(chat.id, "more"),
            through_old.approve(chat.id, approval.id),
            through_old.interrupt(chat.id),
            through_old.fork(chat.id),
            through_old.delete_session(chat.id),
        ]
        refusals = asyncio.gather(*calls, return_exceptions=True)
        neighbour = await Chat.create(through_old, model, directory)
        while not refusals.done():
            await fill(neighbour, 10)
        for refusal in refusals.result():
            assert refusal.reason == pb.ERROR_REASON_SERVICE_UNAVAILABLE
            assert "needs a later release" in str(refusal) and "database" not in str(refusal)
        assert await chat.through(through_old).events() == before
        assert cluster.sql("select count(*) from session") == [(2,)]

        # With only the old runner in its workspace, the session waits.
        await new_runner.terminate()
        cluster.sql("update session set turn_owed = true where id = %s", chat.id)
        await fill(neighbour, 10)
        assert cluster.sql("select id from session where turn_owed") == [(chat.id,)]
        cluster.sql("update session set turn_owed = false")
        await new_runner.start()
        async with Client(f"{old_runner.address},{new_runner.address}", cluster.token) as both:
            await both.approve(chat.id, approval.id)
        await chat.settled()
    assert (directory / "effects").read_text() == "once\n"

    pruning = old(operator(tmp_path, cluster.database_url))
    assert "needs a later release" in pruning("prune", "--days", "0", code=1).stderr
    assert cluster.sql("select count(*) from session") == [(2,)]


async def test_the_guards_know_the_old_statements_and_only_those(postgres):
    """They go by the text, so this takes the statements from the release itself."""
    program = (
        "import json; from tenure.store import prepared, sessions;"
        "print(json.dumps([sessions.DELETE, sessions.PRUNE, prepared.BEGIN]))"
    )
    delete, prune, begin = json.loads(subprocess.check_output([OLD_PYTHON, "-c", program]))
    pruning = {"after": "", "project": "", "days": 0, "dry_run": False}
    summary = {"checkpoint_seq": 0, "model": "m", "preparer_id": "p", "hold_s": 9}
    make = "insert into session (id, project, workspace, directory, format, parent_id) values "
    make += "('older', 'p', 'w', '/', 1, null), ('newer', 'p', 'w', '/', 2, 'older')"

    for prepared in (False, True):
        with psycopg.connect(postgres.new_database(), autocommit=True) as connection:
            run = partial(connection.execute, prepare=prepared)
            run(make)
            for statement, parameters in [
                (delete, ["newer"]),
                (delete, ["older"]),
                (prune, pruning),
            ]:
                with pytest.raises(psycopg.Error, match="newer needs a later release"):
                    run(statement, parameters)
            assert run(begin, summary | {"session_id": "newer"}).rowcount == 0
            assert run(begin, summary | {"session_id": "older"}).rowcount == 1
            assert run("delete from session where id = 'newer'").rowcount == 1  # An operator's.
            run(delete, ["older"])
            assert run("select from session").rowcount == 0


async def test_an_oversized_session_is_cut_down_though_an_old_runner_outlasts_the_migration(
    new_cluster,
    postgres,
    model,
    directory,
    tmp_path,
    subagents,  # noqa: F811
):
    url = old_database(postgres, tmp_path)
    cluster = new_cluster(1, "", url, OldCluster)

    subagents["ask"] = [Reply(calls=[Call("bash", command=": " + "x" * 60_000)] * 5)]

    def holds(condition):
        return lambda: cluster.sql(f"select {condition} from session") == [(True,)]

    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        chat.script(Reply(calls=[task("ask") for _ in range(4)]))
        await chat.prompt(auto_approve=False)
        await eventually(holds("max(length(summary)) > 1200000 and not bool_or(family_news)"))
        await asyncio.to_thread(operator(tmp_path, url), "migrate")
        await eventually(holds("not bool_or(family_news)"))  # The old runner clears any mark.
        await upgrade(cluster.runners[0])
        await eventually(holds("max(length(summary)) < 1000000"))


async def test_compaction_waits_for_a_new_service_which_serves_both_releases(
    new_cluster, postgres, model, directory
):
    cluster = new_cluster(config=WINDOW, cluster_class=OldCluster, compactors=1)
    [old_runner], new_runner = cluster.runners[:], await upgrade(cluster.new_runner())
    async with cluster.client(old_runner) as through_old, cluster.client(new_runner) as through_new:
        settings = {"model": "scripted/small", "compaction": {"keep_tokens": 100}}
        older = await Chat.create(through_old, model, directory, **settings)
        newer = await Chat.create(through_new, model, directory, **settings)
        for chat in (older, newer):
            await fill(chat, 3000)
            await fill(chat, 100)
        waiting = asyncio.create_task(compact(newer))
        await eventually(lambda: f"{newer.id} needs a later release" in postgres._log.read_text())
        await fill(older, 100)
        assert not waiting.done()
        assert await newer.events("compaction_started") == []

        await upgrade(cluster.compactors[0])
        await asyncio.gather(waiting, compact(older))
        for chat, expected_format in ((older, 1), (newer, 2)):
            assert len(await chat.events("compaction_ended")) == 1
            await fill(chat, 100)
            assert (await through_new.get_session(chat.id)).format == expected_format


async def test_an_old_deployment_gives_sessions_and_gets_no_newer_one(postgres, model, tmp_path):
    config, old_url = model.config(), old_database(postgres, tmp_path)
    with (
        Deployment("old", tmp_path / "old", old_url, config, OldCluster) as behind,
        Deployment("new", tmp_path / "new", postgres.new_database(), config) as ahead,
    ):
        for one, other in ((behind, ahead), (ahead, behind)):
            one.await_ready()
            one.know(other)
        async with (
            behind.client() as at_old,
            behind.sync() as old_sync,
            ahead.client() as at_new,
            ahead.sync() as new_sync,
        ):
            chat = await Chat.create(at_old, model, behind.directory)
            await fill(chat, 10)
            await finished(new_sync.steal(chat.id, "old"))
            await finished(old_sync.steal(chat.id, "new"))  # No new runner has had it yet.
            await finished(old_sync.push(chat.id, "new"))
            await fill(moved := chat.through(at_new), 10)

            for move in (old_sync.steal(chat.id, "new"), new_sync.push(chat.id, "old")):
                with pytest.raises(TenureError, match="needs a later release"):
                    await finished(move)
            await old_sync.start()

            async def problems():
                return (await old_sync.status()).links[0].problems

            [problem] = await eventually(problems)
            assert "needs a later release" in problem.error.message

            export = ahead.shell(tmp_path)("sync", "export", chat.id).stdout
            for shell in (behind.shell(tmp_path), old(behind.shell(tmp_path))):
                assert "later release" in shell.refuses("sync", "import", "-", input=export)
            assert len(await chat.events("turn_started")) == 1
            await fill(moved, 10)
        assert "Traceback" not in behind.logs() + ahead.logs()


async def test_the_old_commands_work_with_this_release(chat, cluster, directory, tmp_path):
    address = {"TENURE_ADDRESS": cluster.runners[0].address, "TENURE_TOKEN": cluster.token}
    tenure = old(Shell(tmp_path / "home", directory, **address))
    chat.script(Reply(calls=[Call("write", path="made", content="x")]), "written")
    await chat.run(auto_approve=False)
    [approval] = (await chat.get()).approvals
    tenure("approve", chat.id, approval.id)
    await chat.settled()
    assert (directory / "made").exists()
    assert tenure("explain", chat.id).stdout.strip() == chat.requests[-1].raw.decode()
    assert len(tenure.json("log", chat.id)) == len(await chat.events())
    for command in (["ls"], ["show", chat.id], ["log", chat.id], ["trace", chat.id]):
        assert tenure(*command).stdout
    tenure("revert", chat.id)
    assert not (directory / "made").exists()
    chat.script("again")
    assert tenure("run", "--session", chat.id, "more").stdout == "again\n"
    tenure("fork", chat.id)
    tenure("rm", chat.id)

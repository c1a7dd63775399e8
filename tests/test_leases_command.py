"""`tenure leases`."""

from tenure.core.formats import FORMAT
from tenure.testing import Gate, Reply
from tests.support.chat import Chat
from tests.support.shell import Shell
from tests.support.waiting import eventually


async def test_it_shows_a_lease_then_its_recovery_and_why_that_failed(
    new_cluster, model, directory, tmp_path
):
    cluster = new_cluster()
    tenure = Shell(tmp_path, directory, TENURE_DATABASE_URL=cluster.database_url)

    def shown():
        [line] = tenure("leases").stdout.splitlines()
        return line.split("\t")

    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        chat.script(Reply(held := Gate()))
        await chat.prompt()
        await held.reached()
        [turn], session = await chat.events("turn_started"), await chat.get()
    *facts, execution_id, phase, answer_id, attempts, _, expires, error = shown()
    assert facts == [chat.id, session.workspace, str(FORMAT), session.owner_id]
    assert (phase, answer_id, attempts, error) == ("unknown", turn.message_id, "1", "")
    assert expires.startswith("in ")

    cluster.sql("update session set wake_attempts = 10")
    cluster.sql("update session_execution set expires_at = '2000-01-01'")
    await eventually(
        lambda: cluster.sql("select 1 from session_recovery where recovery_error > ''")
    )
    _, _, _, *facts, _, expires, error = shown()
    assert (facts, expires) == (["", execution_id, "unknown", turn.message_id, "10"], "")
    assert "woken 10 times" in error

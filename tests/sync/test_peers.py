"""More than two deployments, and TLS between them."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from tenure import v1 as pb
from tenure.client import TenureError
from tenure.testing import Call, Gate, Reply
from tests.support.certificates import issue, keys_of, table
from tests.support.chat import Chat
from tests.support.deployments import deployments, finished


async def test_of_two_deployments_that_steal_over_mutual_tls_one_runs_the_session(
    postgres, model, tmp_path, directory
):
    tls = issue(tmp_path)
    config = model.config() + table(tls, mutual=True)
    async with AsyncExitStack() as stack:
        source, *thieves = stack.enter_context(
            deployments(postgres, tmp_path, config, "source", "east", "west")
        )
        chat = await Chat.create(
            await stack.enter_async_context(source.client(tls=tls)), model, directory
        )
        syncing = [await stack.enter_async_context(each.sync(tls=tls)) for each in thieves]
        async with thieves[0].sync(tls=tls, patience_s=0) as hasty:
            with pytest.raises(TenureError, match="peer source: no answer"):
                await finished(hasty.steal(chat.id, "source"))  # Its table has no `tls` yet.
        for thief in thieves:
            thief.know(source, keys=keys_of(tls, "tls."))

        chat.script(Reply(held := Gate(), calls=[Call("glob", pattern="x")]), "done")
        await chat.prompt()
        await held.reached()
        moves = [each.steal(chat.id, "source") for each in syncing]
        for move in moves:
            await anext(now async for now in move if now.stage == pb.MOVE_STAGE_WAITING)
        held.open()
        outcomes = await asyncio.gather(*map(finished, moves), return_exceptions=True)

        [won] = [each for each in outcomes if isinstance(each, pb.Session)]
        [lost] = [each for each in outcomes if isinstance(each, TenureError)]
        assert f"belongs to the workspace {won.workspace}" in str(lost)
        for thief in thieves:
            async with thief.client(tls=tls) as client:
                if thief.name == won.workspace:
                    await chat.through(client).settled()
                else:
                    assert (await client.get_session(chat.id)).copy
        assert len(chat.requests) == 2

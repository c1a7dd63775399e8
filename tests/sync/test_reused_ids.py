"""A move or a fork that was meant for one session does not reach the next with its id."""

import asyncio
import signal

import pytest

from tenure import v1 as pb
from tenure.client import TenureError
from tests.support.deployments import finished
from tests.support.waiting import until_stopped


async def test_a_move_does_not_hand_over_a_session_that_was_made_meanwhile(
    laptop, cloud, chat, directory
):
    thief = cloud.sync_service
    thief.kill()
    await thief.start(TENURE_FAULT="before_hand_over:1:SIGSTOP")
    moving = asyncio.create_task(finished(cloud.syncing.steal(chat.id, "laptop")))
    try:
        await until_stopped(thief)
        await laptop.sessions.delete_session(chat.id)
        await laptop.sessions.create_session(directory, session_id=chat.id)
    finally:
        thief.send(signal.SIGCONT)
    with pytest.raises(TenureError) as error:
        await moving
    assert not (await chat.get()).copy
    assert error.value.reason == pb.ERROR_REASON_SESSION_NOT_FOUND


async def test_a_fork_of_a_deleted_session_does_not_pass_for_one_of_the_next(
    laptop, chat, directory
):
    await chat.fork(fork_id="backup")
    await laptop.sessions.delete_session(chat.id)
    await laptop.sessions.create_session(directory, session_id=chat.id)
    with pytest.raises(TenureError, match="already a session 'backup'"):
        await chat.fork(fork_id="backup")

"""Following a prompt to its end, with a person at the terminal to approve or interrupt."""

import asyncio
import os
import shutil
import signal
import termios
from contextlib import aclosing

from tenure import v1 as pb
from tenure.cli.approvals import is_gone, show_approval
from tenure.cli.common import FAILED
from tenure.cli.stdin import keyboard
from tenure.cli.terminal import say
from tenure.cli.transcript import Transcript
from tenure.client import Client, TenureError
from tenure.concurrency import first_of
from tenure.core.summary import ACTIVE

GONE_WAIT_S = 5


class Conversation:
    def __init__(self, client: Client, transcript: Transcript, *, approve_all: bool) -> None:
        self._client, self._transcript, self._approve_all = client, transcript, approve_all
        self._interrupt_asked = asyncio.Event()
        self._session = pb.Session()

    async def attend(self, receipt: pb.PromptResponse) -> pb.Session:
        """Return the session once it has stopped, or waits for something that nobody can answer."""
        self._session = receipt.session
        await first_of(self._follow(receipt.seq), self._interrupt_when_asked())
        return self._session

    def catch_ctrl_c(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, self._on_ctrl_c)

    def _on_ctrl_c(self) -> None:
        if self._interrupt_asked.is_set():
            os._exit(FAILED)
        self._interrupt_asked.set()

    async def _interrupt_when_asked(self) -> None:
        await self._interrupt_asked.wait()
        await self._client.interrupt(self._session.id)
        await asyncio.Future()  # The follower sees it take effect.

    async def _follow(self, seq: int) -> None:
        while True:
            async for update in self._client.follow(self._session, seq):
                self._transcript.show(update)
                seq = update.event.seq if update.HasField("event") else seq
            self._session = session = await self._client.get_session(self._session.id)
            if session.status in ACTIVE or session.last_seq > seq:
                continue
            if not session.approvals:
                return
            self._transcript.know_approval(session.approvals[0])
            if self._approve_all:  # An earlier input, without --yes, has left it waiting.
                await self._answer(session.approvals[0], "y")
            elif (keys := keyboard()) is not None:
                await first_of(self._ask(session.approvals[0], keys), self._until_it_moves(session))
            else:
                return

    async def _ask(self, approval: pb.Approval, keys: int) -> None:
        self._transcript.end_line()
        try:
            height = await show_approval(self._client, self._session.id, approval)
        except TenureError as error:
            if is_gone(error):  # It was answered elsewhere, and word of that is on its way.
                await asyncio.sleep(GONE_WAIT_S)
            raise
        if height >= shutil.get_terminal_size().lines:
            say(f"That is {height} lines: scroll up to see the start.", "yellow")
        # Whatever was typed before now cannot be an answer to this question.
        termios.tcflush(keys, termios.TCIFLUSH)
        line = "\n"
        while line and not line.strip():
            say("Allow it? [y]es, [a]lways, [n]o, or say why not: ", "yellow", end="")
            line = await _read_line(keys)
        await self._answer(approval, line.strip())

    async def _answer(self, approval: pb.Approval, answer: str) -> None:
        try:
            if (always := answer.lower() in ("a", "always")) or answer.lower() in ("y", "yes"):
                await self._client.approve(self._session.id, approval.id, always=always)
            else:
                reason = "" if answer.lower() in ("n", "no") else answer
                await self._client.deny(self._session.id, approval.id, reason)
        except TenureError as error:
            if error.reason != pb.ERROR_REASON_APPROVAL_NOT_OPEN:  # Someone else was quicker.
                raise

    async def _until_it_moves(self, session: pb.Session) -> None:
        async with aclosing(self._client.watch(session.id, session.last_seq)) as updates:
            async for update in updates:
                if update.event.HasField("status_changed"):
                    return
                if update.HasField("event"):  # A subagent's approval can close with no new status.
                    now = await self._client.get_session(session.id)
                    if session.approvals[0] not in now.approvals:
                        return


async def _read_line(keys: int) -> str:
    """Unlike `input` in a thread, this can be cancelled."""
    loop, typed = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(keys, typed.set)
    try:
        await typed.wait()
        return os.read(keys, 4096).decode(errors="replace")
    finally:
        loop.remove_reader(keys)

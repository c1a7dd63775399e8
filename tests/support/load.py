"""Sessions that prompt, approve and run commands without a pause, while a test changes things."""

import asyncio
import itertools
from contextlib import aclosing

from tenure import v1 as pb
from tenure.testing import Reply
from tests.support.chat import Chat
from tests.support.promises import broken_promises, effect
from tests.support.prose import english
from tests.support.waiting import eventually


class Worker:
    def __init__(self, chat, directory):
        self.chat, self.directory = chat, directory
        self.acknowledged, self.watched, self.rounds = {}, [], 0
        self._words = itertools.count()
        chat.script(self._answer)

    def _answer(self, request):
        if request.messages[-1]["role"] == "tool":
            return Reply("done. ", 0.05, english(1500, seed=self.rounds))
        return Reply("working", 0.05, calls=[effect(f"w{next(self._words)}", "sleep 0.1")])

    async def work(self, stopping):
        client, session_id = self.chat.client, self.chat.id
        while not stopping.is_set():
            text = f"input {self.rounds}"
            receipt = await self.chat.prompt(text, auto_approve=self.rounds % 2 == 0)
            self.acknowledged[receipt.input_id] = text
            while (session := await client.wait(session_id)).status == pb.STATUS_WAITING:
                await client.approve(session_id, session.approvals[0].id)
            assert session.status == pb.STATUS_IDLE, session
            self.rounds += 1

    async def watch(self):
        async with aclosing(self.chat.client.watch(self.chat.id)) as updates:
            async for update in updates:
                if update.HasField("event"):
                    self.watched.append(update.event)


class Load:
    """A call that fails, or a session that does, fails the test."""

    def __init__(self, model, folder):
        self._model, self._folder = model, folder
        self.workers, self._working, self._watching = [], [], []
        self._stopping = asyncio.Event()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for task in (tasks := self._working + self._watching):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def add(self, client, sessions, worker_class=Worker):
        for _ in range(sessions):
            (directory := self._folder / f"session-{len(self.workers)}").mkdir()
            worker = worker_class(await Chat.create(client, self._model, directory), directory)
            self.workers.append(worker)
            self._working.append(asyncio.create_task(worker.work(self._stopping)))
            self._watching.append(asyncio.create_task(worker.watch()))

    async def progress(self, rounds=1):
        """Wait until every session has answered so many more prompts."""
        goals = [worker.rounds + rounds for worker in self.workers]

        def reached():
            for task in self._working + self._watching:
                if task.done():
                    task.result()
            return all(w.rounds >= goal for w, goal in zip(self.workers, goals, strict=True))

        await eventually(reached, 90)

    async def violations(self, cluster):
        """Let the sessions finish, and check the promises for each."""
        self._stopping.set()
        await asyncio.wait_for(asyncio.gather(*self._working), 90)
        found = []
        for worker in self.workers:
            chat, events = worker.chat, await worker.chat.events()
            found += broken_promises(
                cluster, self._model, chat.id, worker.acknowledged, worker.directory
            )
            await eventually(lambda w=worker, last=events[-1]: w.watched[-1].seq >= last.seq)
            if worker.watched[: len(events)] != events:
                found.append(f"{chat.id}: its watcher saw other events than the log has")
        return found

"""The sessions of the soak: a model that works, and a user who prompts, approves and watches."""

import asyncio
import itertools
import random
from contextlib import aclosing, suppress

from tenure import v1 as pb
from tenure.testing import Call, Reply
from tests.support.promises import effect
from tests.support.prose import english

LOOK = Call("glob", pattern="effects")


def subagent(request):
    return Reply(0.5, "found") if request.texts("tool") else Reply(0.5, calls=[LOOK])


class User:
    def __init__(self, chat, directory, seed):
        self.chat, self.directory = chat, directory
        self.acknowledged, self.watched = {}, []
        self._rng, self._models_rng = random.Random(seed), random.Random(-seed)
        self._numbers = itertools.count()
        chat.script(self._answer)
        chat.script_summaries(
            lambda _: Reply("## Objective", self._models_rng.uniform(0, 3), "\n- Go on.")
        )

    def _answer(self, _request):
        rng = self._models_rng

        def any_call():
            command = effect(f"w{next(self._numbers)}", f"sleep {rng.uniform(0, 1):.2f}")
            return rng.choice(
                [command] * 5 + [LOOK] * 2 + [Call("task", agent="default", prompt="go")]
            )

        calls = [any_call() for _ in range(rng.choice([0, 0, 0, 1, 2]))]
        return Reply(
            "think", rng.uniform(0, 2.5), f"ing {english(rng.randrange(1500))}", calls=calls
        )

    async def watch(self):
        async with aclosing(self.chat.client.watch(self.chat.id)) as updates:
            async for update in updates:
                if update.HasField("event"):
                    self.watched.append(update.event.seq)

    async def work(self, calm, think_s):
        rng = self._rng
        while not calm.is_set():
            for _ in range(rng.randint(1, 3)):
                await self._prompt(queue=rng.random() < 0.5, auto_approve=rng.random() < 0.7)
                await asyncio.sleep(rng.uniform(0, 2))
            if rng.random() < 0.1:
                await self.chat.client.interrupt(self.chat.id)
            await self._approve_until_stopped()
            with suppress(TimeoutError):
                await asyncio.wait_for(calm.wait(), rng.uniform(0, 2 * think_s))
        await self._prompt(queue=True)
        await self._approve_until_stopped()

    async def _prompt(self, **options):
        text = f"input {next(self._numbers)}"
        self.acknowledged[(await self.chat.prompt(text, **options)).input_id] = text

    async def _approve_until_stopped(self):
        client = self.chat.client
        while (session := await client.wait(self.chat.id)).status == pb.STATUS_WAITING:
            await client.approve(session.id, session.approvals[0].id)

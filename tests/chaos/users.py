"""The sessions of the soak: a model that works, and a user who prompts, approves and watches."""

import asyncio
import itertools
import random
from collections import Counter
from contextlib import aclosing, contextmanager, suppress

from tenure import v1 as pb
from tenure.client import TenureError, tool
from tenure.testing import Call, Reply
from tests.support.promises import MCP_EFFECT, broken_promises, effect
from tests.support.prose import english
from tests.support.waiting import eventually

LOOK = Call("glob", pattern="effects")
TASK = Call("task", agent="default", prompt="go")
BUDGET_STEP = 8000


@tool
async def lookup(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "found"


@contextmanager
def ignoring(*reasons):
    try:
        yield
    except TenureError as error:
        if error.reason not in reasons:
            raise


def subagent(request):
    return Reply(0.5, "found") if request.texts("tool") else Reply(0.5, calls=[LOOK])


class User:
    """Stays with one session. With `outside_tools`, its model also calls `lookup` and MCP."""

    def __init__(self, chat, directory, seed, *, outside_tools=False):
        self.chat, self.directory = chat, directory
        self.acknowledged, self.watched = {}, []
        self.did, self._calm = Counter(), asyncio.Event()
        self.forks = []  # The cluster and the id of each.
        self._rng, self._models_rng = random.Random(seed), random.Random(-seed)
        self._numbers, self._outside_tools = itertools.count(), outside_tools
        self._script(chat)

    def _script(self, chat):
        chat.script(self._answer)
        chat.script_summaries(
            lambda _: Reply("## Objective", self._models_rng.uniform(0, 3), "\n- Go on.")
        )

    def _answer(self, _request):
        if self._calm.is_set():  # No fault is left to run into, so there is no use in taking long.
            return "done"
        rng = self._models_rng
        calls = [self._any_call() for _ in range(rng.choice([0, 0, 0, 1, 2]))]
        return Reply(
            "think", rng.uniform(0, 2.5), f"ing {english(rng.randrange(2500))}", calls=calls
        )

    def _any_call(self):
        rng, word = self._models_rng, f"w{next(self._numbers)}"
        calls = [effect(word, f"sleep {rng.uniform(0, 1):.2f}")] * 5 + [LOOK] * 2 + [TASK]
        if self._outside_tools:
            calls += [Call(MCP_EFFECT, id=word, directory=str(self.directory), word=word)] * 2
            calls += [Call("lookup", seconds=round(rng.uniform(0, 1), 2))] * 2
        return rng.choice(calls)

    async def watch(self):
        async with aclosing(self.chat.client.watch(self.chat.id)) as updates:
            async for update in updates:
                if update.HasField("event"):
                    self.watched.append(update.event.seq)

    async def work(self, calm, think_s):
        rng, self._calm = self._rng, calm
        while not calm.is_set():
            for _ in range(rng.randint(1, 3)):
                await self._prompt(queue=rng.random() < 0.5, auto_approve=rng.random() < 0.7)
                await asyncio.sleep(rng.uniform(0, 2))
            await self._meddle()
            await self._approve_until_stopped()
            with suppress(TimeoutError):
                await asyncio.wait_for(calm.wait(), rng.uniform(0, 2 * think_s))
        await self._prompt(queue=True)
        await self._approve_until_stopped()

    async def problems(self, cluster):
        """Once `work` has ended."""
        chat = self.chat
        problems = broken_promises(
            cluster, chat.model, chat.id, self.acknowledged, self.directory, self.forks
        )
        if not problems:
            whole = list(range((await chat.get()).last_seq + 1))
            with suppress(TimeoutError):
                await eventually(lambda: len(self.watched) >= len(whole))
            if self.watched != whole:
                problems.append(f"{chat.id}: its watcher saw a gap or a duplicate")
        tasks = [each for each in await chat.events("tool_delegated") if each.call.child_id]
        if cluster.sql("select count(*) from session where parent_id = %s", chat.id) != [
            (len(tasks),)
        ]:
            problems.append(f"{chat.id}: it does not have one subagent for each task")
        return problems

    async def _meddle(self):
        """What the user does while the session is at work."""
        if self._rng.random() < 0.1:
            await self.chat.client.interrupt(self.chat.id)

    async def _prompt(self, chat=None, **options):
        text = f"input {next(self._numbers)}"
        self.acknowledged[(await (chat or self.chat).prompt(text, **options)).input_id] = text

    async def _approve_until_stopped(self, chat=None):
        chat = chat or self.chat
        while (session := await chat.client.wait(chat.id)).status == pb.STATUS_WAITING:
            await self._reply(chat.client, session)
        return session

    async def _reply(self, client, session):
        if not session.approvals:
            return
        if (chance := self._rng.random()) < 0.1:
            await client.deny(session.id, session.approvals[0].id)
        else:
            await client.approve(session.id, session.approvals[0].id, always=chance > 0.8)

    async def _try_a_fork(self, chat, cluster):
        fork = await chat.fork()
        self.forks.append((cluster, fork.id))
        self._script(fork)
        await self._prompt(fork)
        await self._approve_until_stopped(fork)


class ForkingUser(User):
    """Forks the session in the middle of its work, and gives the fork a prompt."""

    def __init__(self, chat, directory, seed, cluster, **options):
        super().__init__(chat, directory, seed, **options)
        self._cluster = cluster

    async def _meddle(self):
        await super()._meddle()
        if self._rng.random() < 0.5:
            await self._try_a_fork(self.chat, self._cluster)


class ThriftyUser(User):
    """Sets a small budget, and raises it a little whenever the session has used it up."""

    async def work(self, calm, think_s):
        await self._allow(BUDGET_STEP)
        await super().work(calm, think_s)

    async def _approve_until_stopped(self, chat=None):
        while True:
            session = await super()._approve_until_stopped()
            if session.error.reason != pb.ERROR_REASON_BUDGET_EXHAUSTED:
                return session
            await self._allow(
                session.usage.input_tokens + session.usage.output_tokens + BUDGET_STEP
            )
            self.did["budgets used up"] += 1
            await self.chat.client.resume(session.id)

    async def _allow(self, tokens):
        await self.chat.client.set_budget(self.chat.id, pb.SessionBudget(tokens=tokens))

"""Users who give one id to session after session, in two projects, while `prune` runs."""

import asyncio
import itertools
import random
import re
from collections import Counter
from contextlib import aclosing

from tenure import v1 as pb
from tenure.store.database import open_database
from tenure.store.sessions import Sessions
from tenure.testing import Reply
from tests.chaos.users import TASK, ignoring
from tests.support.promises import effect
from tests.support.prose import english

PROJECTS = ("red", "blue")
PRUNE_AFTER_S = 2
GONE = pb.ERROR_REASON_SESSION_NOT_FOUND


def marks_in(data):
    """Each session under the id has a mark, which is in all that it says and is told."""
    return {mark.decode() for mark in re.findall(rb"<life \d+>", data)}


async def prune_forever(cluster):
    async with open_database(cluster.database_url) as database:
        while True:
            await asyncio.sleep(1)
            for project in PROJECTS:
                with ignoring(pb.ERROR_REASON_DATABASE_UNAVAILABLE):
                    await Sessions(database).prune(PRUNE_AFTER_S / 86400, project, dry_run=False)


class Recycler:
    """`clients` has one for each of the projects."""

    def __init__(self, session_id, clients, model, directory, seed):
        self.id, self._clients, self._model, self._directory = session_id, clients, model, directory
        self._rng, self._models_rng = random.Random(seed), random.Random(-seed)
        self._numbers, self._problems, self._watches = itertools.count(), [], []
        self.did = Counter()
        model.script(session_id, self._answer)
        model.script_summaries(session_id, self._summarize)

    async def watch(self):
        """Each session has a watch of its own."""

    async def work(self, calm, think_s):
        try:
            while not calm.is_set():
                await self._live(self._rng.choice(self._clients), f"<life {next(self._numbers)}>")
        finally:
            for watch in self._watches:
                watch.cancel()

    async def problems(self, _cluster):
        problems = self._problems
        if any(len(marks_in(request.raw)) > 1 for request in self._model.requests_of(self.id)):
            problems.append("a request has text of two sessions")
        effects = self._directory / "effects"
        words = effects.read_text().split() if effects.exists() else []
        if len(words) != len(set(words)):
            problems.append("no repeats: a command ran twice")
        return [f"{self.id}: {problem}" for problem in problems]

    async def _live(self, client, mark):
        await client.create_session(self._directory, session_id=self.id)
        prompts, deleting = [], self._rng.random() < 0.6
        with ignoring(GONE):  # It may be pruned whenever it has stopped.
            for number in range(self._rng.randint(1, 4)):
                await client.wait(self.id)
                await client.prompt(self.id, text := f"{mark} input {number}", auto_approve=True)
                prompts.append(text)
                if not number:
                    await self._start_watching(client, mark)
            if deleting:
                await asyncio.sleep(self._rng.uniform(0, 3))
                await client.delete_session(self.id)
                self.did["deletes"] += 1
                return
            while True:
                await client.get_session(self.id)
                await asyncio.sleep(0.3)
        self.did["prunes"] += 1
        asked = b"".join(request.raw for request in self._model.requests_of(self.id))
        if lost := [text for text in prompts if text.encode() not in asked]:
            self._problems.append(f"nothing is lost: it went away before it took up {lost}")

    async def _start_watching(self, client, mark):
        """The watch is left running, to see whether it passes on to the next session."""

        async def watch():
            try:
                with ignoring(GONE):
                    async with aclosing(client.watch(self.id)) as updates:
                        async for update in updates:
                            begun.set()
                            if marks_in(update.SerializeToString()) - {mark}:
                                self._problems.append(f"the watcher of {mark} saw another session")
                                return
            finally:
                begun.set()

        begun = asyncio.Event()
        self._watches.append(asyncio.create_task(watch()))
        await begun.wait()

    def _answer(self, request):
        rng, marks = self._models_rng, " ".join(marks_in(request.raw))
        calls = [rng.choice([effect(f"w{next(self._numbers)}"), TASK])] * (rng.random() < 0.3)
        return Reply(marks, rng.uniform(0, 1), english(rng.randrange(4000)), calls=calls)

    def _summarize(self, request):
        marks = " ".join(marks_in(request.raw))
        return Reply("## Objective", self._models_rng.uniform(0, 3), f"\n- {marks}")

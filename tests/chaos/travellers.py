"""Users whose sessions move between the two deployments."""

import asyncio
from contextlib import suppress

from tenure import v1 as pb
from tests.chaos.users import User, ignoring
from tests.support.deployments import finished
from tests.support.promises import broken_promises, ownership_problems
from tests.support.waiting import eventually

# What a call meets when its session has moved, or has lost its end to a forced move.
ELSEWHERE = (pb.ERROR_REASON_SESSION_MOVED, pb.ERROR_REASON_SESSION_NOT_FOUND)
SETTLE_S = 120


class Traveller(User):
    """Pushes and steals its session while it works, and forks or deletes the copy left behind.

    One that is `forceful` also takes it by force from an owner that is alive, and goes on
    prompting that owner.
    """

    def __init__(self, chat, directory, seed, sites, *, forceful):
        super().__init__(chat, directory, seed, outside_tools=True)
        self._here, self._there = sites
        self._forceful = forceful

    async def watch(self):
        """A forced move ends the old owner's watches, so there is no one sequence to check."""

    async def problems(self, _cluster):
        chat, clusters = self.chat, [site.cluster for site in (self._here, self._there)]
        with suppress(TimeoutError):
            await eventually(lambda: not ownership_problems(clusters, chat.id), SETTLE_S)
        query = "select id from session where starts_with(id, %s) and own_seq is null"
        splits = [(c, each) for c in clusters for (each,) in c.sql(query, f"{chat.id}.split-")]
        self.did["splits"] = len(splits)
        problems = ownership_problems(clusters, chat.id)
        if splits and not self._forceful:
            problems.append(f"{chat.id}: one owner: its log was split, with no force")
        forks = [*self.forks, *splits]
        return problems + broken_promises(
            self._here.cluster, chat.model, chat.id, self.acknowledged, self.directory, forks
        )

    async def _meddle(self):
        await super()._meddle()
        chance = self._rng.random()
        if chance < 0.15 and await self._session_at(self._there):
            with ignoring(pb.ERROR_REASON_SESSION_NOT_FOUND):
                await self._try_a_fork(self._chat_at(self._there), self._there.cluster)
                self.did["forks of copies"] += 1
        elif self._forceful and chance < 0.6:
            await self._take_by_force()
        else:
            await self._move()

    async def _move(self):
        here, there = self._here, self._there
        if self._rng.random() < 0.5:
            how, move = "pushes", here.syncing.push(self.chat.id, there.name)
        else:
            how, move = "steals", there.syncing.steal(self.chat.id, here.name)
        with ignoring(pb.ERROR_REASON_SESSION_BUSY):  # A subagent is at work.
            await finished(move)
            self.did[how] += 1
            left_behind = self.chat
            self._change_sides()
            if self._rng.random() < 0.2:  # Following brings it back.
                await left_behind.client.delete_session(left_behind.id)
                self.did["deletes of copies"] += 1

    async def _take_by_force(self):
        if not await self._session_at(self._there):
            return
        left_behind = self.chat
        await finished(self._there.syncing.steal(self.chat.id, "gone", force=True))
        self.did["forced steals"] += 1
        self._change_sides()
        with ignoring(*ELSEWHERE):
            await self._prompt(left_behind, auto_approve=True)
        if self._rng.random() < 0.3:  # Either side may win now.
            with ignoring(*ELSEWHERE):
                await finished(self._there.syncing.steal(self.chat.id, "gone", force=True))
                self.did["forced steals back"] += 1
        await eventually(self._sides_agree, SETTLE_S)

    async def _sides_agree(self):
        """Whether one side runs the session and the other has its last forced move."""
        await asyncio.sleep(0.2)
        here, there = [await self._session_at(site) for site in (self._here, self._there)]
        if here.copy and not there.copy:
            self._change_sides()
            return False
        settled = (here.workspace, here.split_seq) == (there.workspace, there.split_seq)
        return there.copy and not here.copy and settled

    async def _session_at(self, site):
        with ignoring(pb.ERROR_REASON_SESSION_NOT_FOUND):
            return await self._chat_at(site).get()
        return None

    def _chat_at(self, site):
        return self.chat.through(site.clients[0])

    def _change_sides(self):
        self._here, self._there = self._there, self._here
        self.chat = self._chat_at(self._here)

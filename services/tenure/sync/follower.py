"""Follows one peer: catches up, stays live, and comes back after whatever happens."""

import asyncio
import itertools
import logging
import random
import time
from contextlib import aclosing

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.core.following import SILENCE_S
from tenure.core.formats import FORMAT
from tenure.hosting.config_files import ConfigFile
from tenure.sync.owners import DeletedOriginals
from tenure.sync.sides import OUT_OF_STEP, Here, Peer, Side, absorb

FIRST_PAUSE_S = 0.1
MAX_PAUSE_S = 10
RETRY_PROBLEMS_S = 60
SHOWN_PROBLEMS = 100
CHECK_SPLITS_S = 0.5
CHECK_ORIGINALS_S = 5
DELETED = pb.Failure(
    reason=pb.ERROR_REASON_SESSION_NOT_FOUND,
    message="its owner has deleted it; `tenure rm` deletes the copy here",
)

log = logging.getLogger(__name__)


class Follower:
    def __init__(self, here: Here, config: ConfigFile, name: str) -> None:
        self._here, self._config = here, config
        self._problems: dict[str, pb.Failure] = {}  # Of this stream,
        self._mended: set[str] = set()  # and those that a new stream was begun for.
        self._deleted = DeletedOriginals(here)
        self._told: set[tuple[str, int, int]] = (
            set()
        )  # The forced moves that the peer has heard of.
        self._splits_due = self._originals_due = 0.0
        self.link = pb.Link(peer=name, state=pb.LINK_STATE_CONNECTING)

    async def follow_forever(self) -> None:
        pause_s = FIRST_PAUSE_S
        while True:
            try:
                peer = Peer(self._config.current(), self._here.project, self.link.peer)
                async with aclosing(peer):
                    await self._follow(peer)
                continue
            except TenureError as error:
                failure = error.failure
            except TimeoutError:
                message = f"peer {self.link.peer} has been silent for {SILENCE_S} s"
                failure = pb.Failure(reason=pb.ERROR_REASON_SERVICE_UNAVAILABLE, message=message)
            except Exception:
                log.exception("following peer %s failed", self.link.peer)
                failure = pb.Failure(
                    reason=pb.ERROR_REASON_INTERNAL, message="see the service's log"
                )
            if self.link.state != pb.LINK_STATE_CONNECTING:
                pause_s = FIRST_PAUSE_S
            if failure != self.link.error:
                log.warning("%s", failure.message)
            self.link.state = pb.LINK_STATE_CONNECTING
            self.link.error.CopyFrom(failure)
            await asyncio.sleep(pause_s * random.uniform(0.5, 1))
            pause_s = min(2 * pause_s, MAX_PAUSE_S)

    async def _follow(self, peer: Side) -> None:
        """Returns when the stream is to be begun anew."""
        here, request = self._here, pb.HistoryRequest(own_only=True, follow=True, format=FORMAT)
        there = await peer.locate("any")  # Before the costly part: the peer may be away for days.
        self.link.workspaces[:] = sorted({there.workspace, *there.runner_workspaces})
        await self._tell_of_splits(peer)
        async for tips in here.exchange.tips(here.project):
            request.known.update({tip.session_id: tip.last_seq for tip in tips})
        self._problems, began = {}, time.monotonic()
        async with aclosing(peer.history(request)) as frames:
            while frame := await asyncio.wait_for(anext(frames, None), SILENCE_S):
                in_step = await self._take(frame, peer)
                in_step &= await self._check_on(peer)
                self._report(frame)
                due = time.monotonic() > began + RETRY_PROBLEMS_S and not frame.events_behind
                if self._problems and due:
                    self._mended.clear()
                    return
                if not in_step:
                    return

    async def _take(self, frame: pb.HistoryResponse, peer: Side) -> bool:
        for index in reversed(range(len(frame.batches))):
            events = frame.batches[index].events
            if not events or events[0].session_id in self._problems:
                del frame.batches[index]
        for problem in frame.problems:
            if problem.error.reason != pb.ERROR_REASON_SESSION_NOT_FOUND:  # It was just deleted.
                self._problems[problem.session_id] = problem.error
        in_step, contested = True, False
        for batch, outcome in zip(frame.batches, await absorb(self._here, frame), strict=True):
            session_id = batch.events[0].session_id
            if not isinstance(outcome, TenureError):
                self._mended.discard(session_id)
                self._deleted.ids.discard(session_id)
                in_step &= not outcome.fork_id
            elif outcome.reason in OUT_OF_STEP and session_id not in self._mended:
                self._mended.add(session_id)
                in_step = False
            else:
                self._problems[session_id], contested = outcome.failure, True
        if contested and await self._tell_of_splits(peer):
            in_step = False
        return in_step

    async def _check_on(self, peer: Side) -> bool:
        """Look for what no frame tells of. False if the peer's log has gone back as a result."""
        now = time.monotonic()
        if now > self._originals_due:
            self._originals_due = now + CHECK_ORIGINALS_S
            await self._deleted.check_some(peer, self.link.workspaces)
        if now > self._splits_due:
            self._splits_due = now + CHECK_SPLITS_S
            return not await self._tell_of_splits(peer, only_new=True)
        return True

    async def _tell_of_splits(self, peer: Side, *, only_new: bool = False) -> bool:
        here = self._here
        tips = await here.exchange.splits(here.project)
        ours = {
            (tip.session_id, tip.birth, tip.split_seq): tip.session
            for tip in tips
            if tip.split_seq <= tip.own_seq
        }
        due = ours.keys() - self._told if only_new else ours.keys()
        outcomes = [await here.tell_of_splits(ours[split], peer) for split in due]
        self._told = set(ours)
        return any(outcomes)

    def _report(self, frame: pb.HistoryResponse) -> None:
        link = self.link
        link.state = pb.LINK_STATE_CATCHING_UP if frame.events_behind else pb.LINK_STATE_LIVE
        link.events_behind = frame.events_behind
        link.heard_time.GetCurrentTime()
        link.ClearField("error")
        now = link.heard_time.ToMicroseconds()
        oldest = min((b.events[-1].time.ToMicroseconds() for b in frame.batches), default=now)
        if frame.batches or not frame.contents:
            link.lag.FromMicroseconds(max(now - oldest, 0))
        link.ClearField("problems")
        problems = dict.fromkeys(self._deleted.ids, DELETED) | self._problems
        for session_id, error in itertools.islice(problems.items(), SHOWN_PROBLEMS):
            link.problems.add(session_id=session_id, error=error)

"""Keeps sessions and their subagents in step. `core.family` decides; this commits.

A commit that a parent or a child should hear of marks its session's row. The runner that made it
acts at once, and every runner scans for marks that have been left.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from tenure import v1 as pb
from tenure.concurrency import Background
from tenure.core import family
from tenure.core.errors import TenureError
from tenure.core.summary import STOPPED, birth_of
from tenure.core.text import shorten
from tenure.faults import fault_point
from tenure.runner.control import Control, client_commit
from tenure.runner.premises import Premises
from tenure.store.commit import Commit
from tenure.store.journal import patiently
from tenure.store.log import Decide, Log
from tenure.store.sessions import Head

SCAN_S = 2
LEFT_FOR_S = 0.5
ANSWER_PIECES = 8  # A last answer is put together from at most this many requests.
URGENT = frozenset(
    {
        "status_changed",
        "approval_requested",
        "approval_answered",
        "tool_delegated",
        "child_changed",
        "session_updated",
    }
)


class Families:
    def __init__(
        self, log: Log, control: Control, premises: Premises, background: Background
    ) -> None:
        self._log, self._control, self._premises = log, control, premises
        self._background = background
        self._scanned: dict[str, asyncio.Task[None]] = {}

    def hear(self, session: pb.Session, events: Sequence[pb.Event]) -> None:
        if (
            family.has_kin(session)
            and not session.copy
            and any(e.WhichOneof("body") in URGENT for e in events)
        ):
            self._background.spawn(self._tend(session))

    async def scan_forever(self) -> None:
        # Not in a migration: a runner of 0.1.0 would clear the marks, and cut nothing down. The
        # scans begin even if this fails or is slow.
        mark = partial(self._log.sessions.mark_oversized, self._premises.workspace)
        await asyncio.wait([self._background.spawn(patiently(mark))], timeout=SCAN_S)
        while True:
            self._scanned = {key: task for key, task in self._scanned.items() if not task.done()}
            with suppress(TenureError):
                marked = await self._log.sessions.with_family_news(
                    self._premises.workspace, LEFT_FOR_S
                )
                for each in marked:
                    # One that waits for a locked row holds up no other, and is not begun twice.
                    if each.id not in self._scanned:
                        self._scanned[each.id] = self._background.spawn(self._tend(each))
            await asyncio.sleep(SCAN_S)

    async def _tend(self, session: pb.Session) -> None:
        fault_point("before_family_news")
        with suppress(TenureError):  # The mark stays, for the next scan.
            for child in session.children:
                await self._report(session, child.session_id)
            if parent_id := session.parent.session_id:
                parent = await self._log.sessions.find(parent_id)
                if parent is None:  # Release 0.1.0 could delete a parent and miss a new subagent.
                    await self._amend(session, self._control.interruption)
                elif family.is_child(session, parent.session) and not parent.session.copy:
                    await self._report(parent.session, session.id)
            await self._log.sessions.clear_family_news(session)

    async def _amend(self, session: pb.Session, decide: Decide) -> None:
        await self._control.amend(session.id, session.project, decide, birth_of(session))

    async def _report(self, parent: pb.Session, child_id: str) -> None:
        await self._amend(parent, partial(self._news, child_id))

    async def _news(self, child_id: str, head: Head) -> Commit | None:
        parent = head.session
        known = next((each for each in parent.children if each.session_id == child_id), None)
        if known is None:
            return None
        found = await self._log.sessions.find(child_id)
        child = found.session if found else await self._control.create_child(parent, known)
        if child is None:  # Another runner has made it, or the parent has changed and is marked.
            return None
        if not family.is_child(child, parent):
            return client_commit(parent, family.losing(parent, known, pb.Usage()))
        if child.copy:
            return client_commit(parent, family.losing(parent, known, child.usage))

        if child.status in STOPPED and not child.children:
            answers = await self._log.events.latest(child, "answer_ended", ANSWER_PIECES)
            text = family.final_text([each.answer_ended for each in answers])
            result, whole = shorten(text, self._premises.output_bytes(parent))
            result.error = family.trouble_of(child)
            events = family.ending(parent, known, child.usage, result)
            return client_commit(parent, events, contents=[whole] if whole else ())
        if not family.call_of(parent, known):
            await self._amend(child, self._control.interruption)
            return None
        if family.budget_cut(parent, child):
            await self._control.change(child_id, parent.project, partial(family.budget_cut, parent))
        events = family.progress(parent, child)
        return client_commit(parent, events) if events else None

"""`Replay`: adds another deployment's events to the copy here, or says why not."""

from collections.abc import Sequence

import psycopg

from tenure import v1 as pb
from tenure.core import moves
from tenure.core.errors import TenureError, id_taken
from tenure.core.forks import Prefix
from tenure.faults import fault_point
from tenure.hosting.telemetry import CONVERSATION, tracer
from tenure.store.append import Refusal
from tenure.store.commit import Commit, ReplayCommit
from tenure.store.exchange import Exchange
from tenure.store.forking import fork, read_prefix
from tenure.store.log import Log
from tenure.store.stopping import leave_family
from tenure.store.validating import LogValidators

# What protobuf or Postgres makes of a value that it cannot hold.
MALFORMED = (
    ValueError,
    psycopg.DataError,
    psycopg.IntegrityError,
    psycopg.errors.ProgramLimitExceeded,
)


class Replayer:
    def __init__(
        self, log: Log, exchange: Exchange, validators: LogValidators, workspace: str
    ) -> None:
        self._log, self._exchange, self._workspace = log, exchange, workspace
        self._validators = validators

    async def replay(self, project: str, request: pb.ReplayRequest) -> pb.ReplayResponse:
        moves.check_batch(events := list(request.events))
        # An error's message may quote content, so it is kept out of the span.
        with tracer.start_as_current_span(
            "replay",
            attributes=_about(events),
            record_exception=False,
            set_status_on_exception=False,
        ):
            try:
                return await self._replay(project, events, request)
            except MALFORMED:
                raise moves.undecodable(events[0], "or a later one has a bad value") from None

    async def _replay(
        self, project: str, events: list[pb.Event], request: pb.ReplayRequest
    ) -> pb.ReplayResponse:
        response = pb.ReplayResponse(session_id=events[0].session_id)
        while True:
            session = await self._find(response.session_id, project)
            news = await self._news(session, events, request.previous_id)
            if not news:
                response.last_seq = session.last_seq
                return response
            moves.check_owner(session, news, request)
            known = events[: -len(news)]
            previous_id = known[-1].id if known else request.previous_id
            validator = await self._validators.check(session, news[0].seq - 1, previous_id, news)
            if not session.copy:  # It is taken by force.
                await leave_family(self._log, session)
            if news[0].seq > session.last_seq:
                commit = ReplayCommit(session, news)
                commit.after.copied_from = request.owner or session.copied_from
                after = await self._append(commit)
            else:
                after = await self._split(session, news, response)
            if after:
                fault_point("after_replay")
                self._validators.keep(session.id, validator)
                response.last_seq = after.last_seq
                return response

    async def _find(self, session_id: str, project: str) -> pb.Session:
        head = await self._log.sessions.find(session_id)
        if head and head.session.project != project:
            raise id_taken(session_id)
        return head.session if head else pb.Session(id=session_id, project=project, last_seq=-1)

    async def _news(
        self, session: pb.Session, events: list[pb.Event], previous_id: str
    ) -> list[pb.Event]:
        """Those that are not here. They follow on from the log, or begin with a forced move."""
        first, same = events[0].seq, 0
        if first > session.last_seq + 1:
            raise moves.gap(session.id, session.last_seq + 1, first)
        if previous_id and previous_id != await self._exchange.event_id(session, first - 1):
            raise moves.diverged(session.id, first - 1)
        last_shared = min(session.last_seq, events[-1].seq)
        async for ours in self._log.events.between(session, first - 1, last_shared):
            theirs = events[same]
            if ours != theirs:
                # Of two forced moves at one place, the same one must win everywhere.
                if not moves.is_forced(theirs) or (moves.is_forced(ours) and ours.id <= theirs.id):
                    raise moves.diverged(session.id, ours.seq)
                break
            same += 1
        return events[same:]

    async def _split(
        self, session: pb.Session, news: list[pb.Event], response: pb.ReplayResponse
    ) -> pb.Session | None:
        """Stop the session, keep all of it as a fork, and go back to where the other went on."""
        forced = news[0]
        if not session.copy:
            request = [moves.move_requested(forced.session_moved.workspace)]
            stop = Commit(session, request, phase=pb.PHASE_SAFE)
            stop.after.copy = True
            await self._append(stop)
            return None
        last_id = await self._exchange.event_id(session, session.last_seq)
        fork_id = f"{session.id[:100]}.split-{last_id[-8:]}"
        await fork(self._log, session, "", fork_id, self._workspace, moves.settings_of(session))
        response.fork_id = fork_id
        fault_point("after_split_fork")
        shared = Prefix(session.id, session.project)
        await read_prefix(self._log, session, forced.seq - 1, shared)
        shared.session.create_time.CopyFrom(session.create_time)  # No later one is to be rewound.
        return await self._append(ReplayCommit(shared.session, news, log_end=session.last_seq))

    async def _append(self, commit: Commit) -> pb.Session | None:
        """None if the log has changed."""
        try:
            outcome = await self._log.appender.append(commit)
        except psycopg.errors.UniqueViolation:
            message = "an event or an input has an id that is taken"
            raise TenureError(pb.ERROR_REASON_ID_REUSED, message) from None
        except psycopg.errors.NoDataFound as error:
            message = f"content {error.diag.message_primary} is neither stored, staged nor whole"
            raise TenureError(pb.ERROR_REASON_CONTENT_NOT_FOUND, message) from None
        return None if isinstance(outcome, Refusal) else outcome


def _about(events: Sequence[pb.Event]) -> dict[str, str | int]:
    return {
        CONVERSATION: events[0].session_id,
        "tenure.replay.count": len(events),
        "tenure.replay.first_seq": events[0].seq,
        "tenure.replay.last_seq": events[-1].seq,
    }

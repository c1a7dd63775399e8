"""Where a fork leaves its source's log, and the events that make the copy a session of its own."""

from collections.abc import Sequence

from tenure import v1 as pb
from tenure.core import commands, moves, notes, plan
from tenure.core.calls import call_failed
from tenure.core.files import stored_by
from tenure.core.history import History
from tenure.core.summary import STOPPED, status_event, summarize
from tenure.core.usage import count_events
from tenure.core.validation import LogValidator


class Prefix:
    """The start of a log, through the turn of one message. Its memory does not grow with that."""

    def __init__(
        self, session_id: str, project: str, message_id: str = "", *, validate: bool = False
    ) -> None:
        self.session = pb.Session(id=session_id, project=project, last_seq=-1)
        self.contents: set[str] = set()
        self.found = not message_id
        self._message_id = message_id
        self._history = History()
        self._validator = LogValidator() if validate else None

    def take(self, events: Sequence[pb.Event]) -> bool:
        """Return whether it wants more."""
        history, taken, whole = self._history, 0, False
        while taken < len(events) and not whole:
            if self._validator:
                self._validator.take([events[taken]])
            history.apply(events[taken])
            self.contents.update(stored_by(events[taken]))
            taken += 1
            newest = (*history.messages[:1], *history.messages[-1:])  # A checkpoint comes first.
            self.found |= any(message.id == self._message_id for message in newest)
            whole = bool(self._message_id) and self.found and not history.in_turn
        self.session = summarize(self.session, events[:taken])
        self.session.last_seq += taken
        count_events(self.session.usage, events[:taken])
        return not whole

    def parting(
        self, source: pb.Session, workspace: str, arrival: pb.SessionArrived
    ) -> list[pb.Event]:
        """The events that end what is open, and leave the fork idle.

        If the prefix ends with events from another deployment or directory, the fork also arrives,
        with the settings of `arrival`.
        """
        history, own = self._history, self.session
        forked = pb.SessionForked(
            source_id=source.id, message_id=self._message_id, workspace=workspace
        )
        foreign = source.copy or own.arrival_seq != source.arrival_seq
        closing = plan.abandon_compaction(history) + plan.abandon_answer(history)
        # The source goes on without the fork, and may yet run a call that it has not started.
        closing += [call_failed(call, notes.RAN_ELSEWHERE) for call in history.open_calls.values()]
        ends_at_work = own.last_seq == source.last_seq and own.status not in STOPPED
        if ends_at_work and moves.is_from_elsewhere(source, workspace):
            closing.append(moves.note(notes.FORKED_FROM_COPY))  # A copy may lag behind its owner.
        return [
            pb.Event(session_forked=forked),
            *closing,
            *map(commands.cancel, history.inbox.values()),
            *(moves.settling_in(arrival) if foreign else ()),
            status_event(pb.STATUS_IDLE),
        ]

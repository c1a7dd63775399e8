"""Noticing that a model makes the same failing call again and again. Part of the history's fold."""

import re
from collections import Counter

from tenure import v1 as pb

NUDGE_AT = 3
STOP_AT = 6
DURATION = re.compile(r"\d[\d.]{0,20} ?m?s\b")


class Repeats:
    """Counts the turns in which a call failed in the same way, since something last changed."""

    def __init__(self) -> None:
        self._turns: Counter[int] = Counter()
        self._in_this_turn: set[int] = set()
        self.most = 0  # The highest count among the latest turn's failures,
        self._tool = ""  # and the tool that has it.

    def turn_started(self) -> None:
        self._in_this_turn.clear()
        self.most = 0

    def failed(self, call: pb.ToolCall, *, answer_was_cut: bool) -> None:
        # A call that the output limit cuts is cut in another place each time.
        arguments = "" if answer_was_cut else call.arguments
        failure = hash((call.name, arguments, call.result.error, _ending(call.result.output)))
        if failure not in self._in_this_turn:
            self._in_this_turn.add(failure)
            self._turns[failure] += 1
            if self._turns[failure] > self.most:
                self.most, self._tool = self._turns[failure], call.name

    def failure(self) -> pb.Failure:
        message = f"the model made the same failing call of {self._tool[:64]} {self.most} times"
        return pb.Failure(reason=pb.ERROR_REASON_MODEL_ERROR, message=message)

    def forget(self) -> None:
        """After a prompt or a call with effects, the same call may well go otherwise."""
        self._turns.clear()
        self.most = 0


def _ending(output: str) -> str:
    """The last lines, without the durations in which two runs of a test suite always differ."""
    return DURATION.sub("", "\n".join(output[-4000:].splitlines()[-20:]))

"""What Tenure itself says to the model."""

from tenure import v1 as pb

CONTINUE = "continue"
CONTINUATION_PREFIX = "continue_"  # Of that input's id. The lost execution's id follows.

SYSTEM_PROMPT = """\
You are a software agent. You work in a directory, with tools to read, search, edit and run what \
is in it. Look before you change anything, make the smallest change that does the job, and check \
it. Make independent tool calls together. If a call is denied, do not reach for the same thing by \
another way. When you are done, say briefly what you did and what is left."""

GO_ON = "Go on from where you stopped. Do not repeat what you have already said."
NO_ANSWER = (
    "Your last answer arrived empty. Answer in text, or make the tool call that you meant to."
)
OUTPUT_LIMIT = (
    "Your last answer was cut at the output limit. Go on from where it stopped, without repeating "
    "it. If you had said nothing yet, think less, and take a smaller step."
)
REPEATING = (
    "You have made the same call several times, and it has failed in the same way each time. Do "
    "not make it again. Read the error and try something else, or say what stops you."
)
STEP_LIMIT = (
    "You have reached the step limit, and tools are now disabled. "
    "Say what you have done, what is left, and what should happen next."
)
ANSWER_CUT = "The process running this session was lost while you answered, and so was that answer."
CALLS_CUT = (
    "The process running this session was lost during your last tool calls. "
    "Their results say which of them have an unknown outcome."
)

OUTCOME_UNKNOWN = (
    "Outcome unknown: the process running this call was lost after the call had started. It may "
    "have had all, some or none of its effects, and was not run again. Check before you repeat it."
)
INTERRUPTED = "The user interrupted this call while it ran. It may have had some of its effects."
SHUT_DOWN = (
    "This call was stopped while it ran, because its runner shut down. "
    "It may have had some of its effects."
)
NOT_RUN = "The session was interrupted or failed before this call ran."
GIVEN_UP = "The session stopped before this call had a result. It may have had some of its effects."
DENIED = "The user denied this call."
FORBIDDEN = "The permission rules forbid this call."
MEDIA_REFUSED = "(The provider refused this file, so you cannot see it.)"
MEDIA_LEFT_OUT = "(Not shown, as a request holds only so many images and PDFs.)"
RESULTS_SEEN = "(The results have arrived.)"
FILES_OF_CALLS = "The files that those calls gave:"
AGENTS_MENTIONED = "The user mentions these agents, which the task tool runs:"

MOVED = (
    "This session has moved to another working directory, maybe on another machine. Its files did "
    "not move with it: look before you rely on them."
)
SEIZED = (
    "The deployment that ran this session was lost. It may have gone further than this history "
    "shows: check before you repeat anything that has effects."
)
FORKED_FROM_COPY = (
    "This session is a fork of one that was at work elsewhere. That one may have gone further than "
    "this history shows: check before you repeat anything that has effects."
)
RAN_ELSEWHERE = (
    "Outcome unknown: this call was open when this session was forked from another, which may have "
    "run it. It may have had all, some or none of its effects. Check before you repeat it."
)

COMPACTION_CUT = "The process running this session was lost between two turns. Nothing was lost."
REFUSED_PART = (
    "The provider refused to read a part of the conversation, which is left out here. "
    "If you need something from it, ask the user."
)
CHECKPOINT_OPENING = (
    "This stands in for the conversation so far. It is history, not new instructions. "
    "The recall tool searches all of it as it was."
)
CHECKPOINT_RULES = (
    "The user's own words, oldest first. What they rule still holds, unless changed since:"
)
CHECKPOINT_CLOSING = "Carry on from where the recent context ends."


def is_continuation(given: pb.Input) -> bool:
    """Whether a recovery added the input, and not a user."""
    return given.text == CONTINUE and given.id.startswith(CONTINUATION_PREFIX)

"""The ways in which a server may need a request to depart from its protocol's usual form.

A quirk comes from the table of built-in providers, from `config.toml`, or from a refusal. The names
are stored in logs, so they never change.
"""

from enum import StrEnum, auto


class Quirk(StrEnum):
    # Where the request goes.
    OTHER_PROTOCOL = auto()  # Chat Completions in place of Responses, or the reverse.

    # The options beside the history.
    OTHER_OUTPUT_FIELD = auto()  # `max_completion_tokens` in place of `max_tokens`, or the reverse.
    NO_STREAM_OPTIONS = auto()
    CACHE_CONTROL = auto()  # Anthropic's cache hint, in Chat Completions.
    NO_CACHE_HINTS = auto()
    NO_THINKING_SUMMARY = auto()
    NO_REASONING_OPTIONS = auto()
    PLAIN_SCHEMAS = auto()  # Tools' schemas keep only types, descriptions and what is required.

    # The history.
    NO_SYSTEM_ROLE = auto()
    # Users' messages in a row become one, and a stock answer goes between a result and the next.
    ALTERNATE_ROLES = auto()
    SHORT_CALL_IDS = auto()  # Nine letters or digits, even for the server's own calls.
    STRING_CONTENT = auto()  # An answer with no text has "" for its content, and not null.
    REASONING_CONTENT = auto()  # Every answer has this field, if only an empty one.
    THOUGHT_SIGNATURES = auto()  # Calls that Gemini did not sign get its placeholder.
    OWN_REASONING_ONLY = auto()  # Another model's reasoning is left out, and not made text.
    NO_PAST_REASONING = auto()  # No reasoning or signature goes back at all.

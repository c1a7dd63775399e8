"""The tags and labels that frame text for a model, and keeping text from forging them."""

import re

TAGS = (
    "conversation",
    "prior-summary",
    "conversation-checkpoint",
    "summary",
    "recent-context",
    "user-said",
    "changed-files",
    "system-update",
    "attachment",
)
LABELS = (
    "User",
    "Assistant",
    "Assistant reasoning",
    "Assistant tool call",
    "Tool result",
    "Tool error",
    "System update",
    "Synthetic context",
    "Shell",
)


_TAG = re.compile(rf"<(?=\s*+/?\s*+(?:{'|'.join(TAGS)})(?![\w-]))", re.IGNORECASE)
_LABEL = re.compile(rf"^(?=\[(?:{'|'.join(LABELS)})\]:)", re.MULTILINE)


def escape(text: str) -> str:
    """Only our own tags are touched, so that code stays as it was written. Safe to repeat."""
    return _TAG.sub("&lt;", text)


def tagged(tag: str, inner: str) -> str:
    """`inner` is taken as it is: escape what did not come from here."""
    return f"<{tag}>\n{inner}\n</{tag}>"


def labelled(label: str, text: str) -> str:
    return f"[{label}]: " + _LABEL.sub(r"\\", escape(text))

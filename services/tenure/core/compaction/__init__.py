"""When a history is compacted, what is kept of it, and what the summarizing model is asked."""

from collections.abc import Callable

Count = Callable[[str], int]  # Tokens in a text.

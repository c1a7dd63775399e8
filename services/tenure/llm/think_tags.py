"""Reasoning that a server leaves at the start of the text, between tags."""

OPENINGS = ("<think>", "<thinking>", "<thought>")


class ThinkTags:
    """Tells reasoning from text while both stream. A tag may be split between pieces."""

    def __init__(self) -> None:
        self.passed = False  # All that is still to come is text.
        self._closing = ""
        self._closed = False
        self.held = ""

    def split(self, piece: str, *, last: bool) -> tuple[str, str]:
        """The reasoning and the text in a piece. What may yet become a tag is held back."""
        rest, self.held, reasoning = self.held + piece, "", ""
        if not self._closing:
            start = rest.lstrip()
            opening = next(filter(start.startswith, OPENINGS), None)
            if opening is None:
                undecided = len(rest) < 100 and any(tag.startswith(start) for tag in OPENINGS)
                self.passed = bool(rest) and (last or not undecided)
                self.held = "" if self.passed else rest
                return "", rest if self.passed else ""
            self._closing, rest = f"</{opening[1:]}", start.removeprefix(opening)
        if not self._closed:
            reasoning, closing, rest = rest.partition(self._closing)
            self._closed = bool(closing)
            before, bracket, after = reasoning.rpartition("<")
            if bracket and not (closing or last) and self._closing.startswith(bracket + after):
                reasoning, self.held = before, bracket + after
        text = rest.lstrip()
        self.passed = bool(text)
        return reasoning, text

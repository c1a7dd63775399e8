"""What a session has learnt about its models from their refusals. Part of the history's fold."""

from collections.abc import Iterable

from tenure import v1 as pb


class Remedies:
    """A remedy is tried until an answer ends. If that answer is good, the remedy is proven."""

    def __init__(self, proven: Iterable[pb.Remedy] = (), tried: Iterable[pb.Remedy] = ()) -> None:
        self.proven, self.tried = list(proven), list(tried)

    def with_tried(self, remedy: pb.Remedy) -> "Remedies":
        return Remedies(self.proven, [*self.tried, remedy])

    def tried_on(self, model: str) -> list[pb.Remedy]:
        return [remedy for remedy in self.tried if remedy.model == model]

    def in_force(self, model: str) -> list[pb.Remedy]:
        """Of the guesses only the latest counts: what did not help would do harm for nothing."""
        tried = self.tried_on(model)
        guesses = [remedy for remedy in tried if remedy.guess]
        proven = [remedy for remedy in self.proven if remedy.model == model]
        return proven + [remedy for remedy in tried if not remedy.guess] + guesses[-1:]

    def prove(self, model: str) -> None:
        lasting = [r for r in self.in_force(model) if r.quirks or r.tools or r.max_output_tokens]
        self.proven = [remedy for remedy in self.proven if remedy.model != model] + lasting
        self.tried = []

    def outlasting_a_checkpoint(self) -> list[pb.Remedy]:
        """A guess may have worked by chance, or because of something that is now summarized."""
        return [remedy for remedy in self.proven if not remedy.guess]

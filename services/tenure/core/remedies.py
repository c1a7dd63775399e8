"""What a session has learnt about its models from their refusals. Part of the history's fold."""

from collections.abc import Iterable, Sequence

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
        """The proven remedies, and the tried ones that may be helping."""
        tried = self.tried_on(model)
        helping = [each for at, each in enumerate(tried, 1) if not _taken_back(each, tried[at:])]
        return [remedy for remedy in self.proven if remedy.model == model] + helping

    def prove(self, model: str) -> None:
        lasting = [r for r in self.in_force(model) if r.quirks or r.tools or r.max_output_tokens]
        self.proven = [remedy for remedy in self.proven if remedy.model != model] + lasting
        self.tried = []

    def outlasting_a_checkpoint(self) -> list[pb.Remedy]:
        """A guess may have worked by chance, or because of something that is now summarized."""
        return [remedy for remedy in self.proven if not remedy.guess]


def _taken_back(remedy: pb.Remedy, later: Sequence[pb.Remedy]) -> bool:
    """A change that did not help would do harm for nothing. So it ends if the same refusal comes
    again, and a guess also ends with the next guess."""
    if later and remedy.refusal_checksum == later[0].refusal_checksum != 0:
        return True
    return remedy.guess and any(each.guess for each in later)

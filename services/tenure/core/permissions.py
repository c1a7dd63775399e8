"""What a tool may do without asking. Paths come with their links resolved."""

from dataclasses import dataclass
from enum import Enum, auto


class Verdict(Enum):
    ALLOW = auto()
    ASK = auto()
    DENY = auto()


def is_within(path: str, directory: str) -> bool:
    return f"{path}/".startswith(directory.rstrip("/") + "/")


def is_secret(path: str) -> bool:
    name = path.rpartition("/")[2].lower()  # Some file systems ignore case.
    return name == ".env" or name.startswith(".env.")


@dataclass(frozen=True)
class Permissions:
    directory: str
    home: str  # Tenure's own: it holds the database and the tokens.
    references: tuple[str, ...] = ()  # Other directories that the config offers for reading.

    def judge_path(self, path: str, *, named: str, read_only: bool) -> Verdict:
        """`named` is the path as the model gave it: `.env` may be a link to a harmless name."""
        if is_within(path, self.home):
            return Verdict.DENY
        secret = is_secret(path) or is_secret(named)
        offered = any(is_within(path, folder) for folder in (self.directory, *self.references))
        if read_only and offered and not secret:
            return Verdict.ALLOW
        return Verdict.ASK

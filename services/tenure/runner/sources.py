"""The sources of the system context, as they are on disk now."""

import os
import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date
from functools import lru_cache

import yaml

from tenure.core import limits
from tenure.core.epochs import Sources, Unreadable
from tenure.core.permissions import is_secret, is_within
from tenure.core.text import one_line, well_formed
from tenure.hosting.config import ContextConfig
from tenure.runner.tools.base import Skill, ToolError, open_regular

SKILLS_FOLDER = ".agents/skills"
FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|$)", re.DOTALL)
FRONT_MATTER_CHARACTERS = 8192


class SourceError(Exception):
    """A file exists, and cannot or may not be read."""


class Surroundings:
    def __init__(
        self,
        directory: str,
        roots: Sequence[str],
        home: str,
        config: ContextConfig,
        troubles: Sequence[str],
    ) -> None:
        self._troubles = [f"- {trouble}" for trouble in troubles if trouble]
        self._home = home
        self._folders = _from_project_root(directory, roots)
        self._environment = f"Working directory: {directory}\nPlatform: {platform.system()}"
        self._references = {name: _resolved(path) for name, path in config.references.items()}
        # Each with the folder that its links must stay in. Later ones override earlier ones.
        self._skill_folders = [(folder, "/") for folder in map(_resolved, config.skills)]
        self._skill_folders += [(f"{f}/{SKILLS_FOLDER}", self._folders[0]) for f in self._folders]

    @property
    def readable(self) -> tuple[str, ...]:
        """The folders beyond the directory that the model is pointed to."""
        return (*self._references.values(), *(folder for folder, _ in self._skill_folders))

    def observe(self) -> Sources:
        sources: dict[str, str | Unreadable] = {
            "environment": self._environment,
            "date": f"Today is {date.today()}.",
        }
        for name, describe in (("instructions", self._instructions), ("skills", self._skill_list)):
            try:
                sources[name] = describe()
            except SourceError as error:
                sources[name] = Unreadable(well_formed(str(error)))
        lines = [f"- {name}: {path}" for name, path in self._references.items()]
        sources["reference directories"] = _listing("Other directories that you may read:", lines)
        sources["missing tools"] = _listing("Tools that you lack for now:", self._troubles)
        return sources

    def skills(self) -> dict[str, Skill]:
        return {
            skill.name: skill for each in self._skill_folders for skill in self._skills_in(*each)
        }

    def _instructions(self) -> str:
        paths = [f"{folder}/AGENTS.md" for folder in self._folders]
        texts = [(path, self._read(path, self._folders[0])) for path in paths]
        return "\n\n".join(f"Instructions from {path}:\n{text}" for path, text in texts if text)

    def _skill_list(self) -> str:
        lines = [f"- {name}: {skill.description}" for name, skill in sorted(self.skills().items())]
        return _listing(
            "Skills that the skill tool loads. Load one before a task that it fits:", lines
        )

    def _skills_in(self, folder: str, boundary: str) -> Iterator[Skill]:
        try:
            names = sorted(os.listdir(folder))
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            raise SourceError(f"{folder} cannot be listed: {error.strerror}") from None
        for name in names:
            if text := self._read(f"{folder}/{name}/SKILL.md", boundary):
                yield _skill(well_formed(f"{folder}/{name}"), text)

    def _read(self, path: str, boundary: str) -> str:
        """Empty if there is no such file. One that has not changed costs only a `stat`."""
        try:
            status = os.stat(path)
            version = (status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size)
            return _read_version(path, boundary, self._home, version)
        except (FileNotFoundError, NotADirectoryError):
            return ""
        except OSError as error:
            raise SourceError(f"{path} cannot be read: {error.strerror}") from None
        except ToolError as error:
            raise SourceError(f"{path} cannot be read: it is not a regular file") from error


@lru_cache(1024)
def _read_version(path: str, boundary: str, home: str, _version: object) -> str:
    resolved = os.path.realpath(path)
    if not is_within(resolved, boundary) or is_within(resolved, home) or is_secret(resolved):
        raise SourceError(f"{path} leads to {resolved}, which may not be read without asking")
    with open_regular(resolved) as file:
        data = file.read(limits.INSTRUCTION_BYTES + 1)
    if len(data) > limits.INSTRUCTION_BYTES:
        raise SourceError(f"{path} is over the limit of 256 KiB")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").strip()
    except UnicodeDecodeError:
        raise SourceError(f"{path} is not UTF-8; save it in that encoding") from None


@lru_cache(1024)
def _skill(folder: str, text: str) -> Skill:
    """A skill whose front matter is missing or malformed goes by its folder's name."""
    name, description = os.path.basename(folder), ""
    if match := FRONT_MATTER.match(text[:FRONT_MATTER_CHARACTERS]):
        text = text[match.end() :].strip()
        with suppress(yaml.YAMLError, AttributeError, RecursionError):
            fields = yaml.load(match[1], yaml.BaseLoader)
            given = {
                key: well_formed(value) for key, value in fields.items() if isinstance(value, str)
            }
            name, description = given.get("name") or name, given.get("description", "")
    return Skill(one_line(name, 64), one_line(description, 1024), folder, text)


def _listing(heading: str, lines: list[str]) -> str:
    return "\n".join([heading, *lines]) if lines else ""


def _resolved(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def _from_project_root(directory: str, roots: Sequence[str]) -> list[str]:
    """The folders from the nearest one that has `.git` down to the directory, or that alone."""
    folders = [directory]
    while not os.path.exists(f"{folders[0]}/.git"):
        parent = os.path.dirname(folders[0])
        if parent == folders[0] or not any(is_within(parent, root) for root in roots):
            return [directory]
        folders.insert(0, parent)
    return folders

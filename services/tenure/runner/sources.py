"""The sources of the system context, as they are on disk now."""

import itertools
import os
import platform
import re
import shlex
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.epochs import Unreadable
from tenure.core.history import INSTRUCTION_FOLDERS
from tenure.core.omissions import bounded, omission
from tenure.core.permissions import Permissions, is_within
from tenure.core.skills import Skill
from tenure.core.text import well_formed
from tenure.hosting.config import ContextConfig
from tenure.runner.context_files import read_skills, read_text
from tenure.runner.file_cache import FileCache

# A folder's instructions are in the first of these that it has.
INSTRUCTION_FILES = ("AGENTS.md", "CLAUDE.md", ".claude/CLAUDE.md")
# Of skills with one name, the one in the later folder counts.
SKILL_FOLDERS = (".claude/skills", ".agents/skills")
# What is below these is a dependency, a skill or the like, and gives the project no instructions.
SKIPPED_FOLDERS = frozenset({".git", ".agents", ".claude", "node_modules", "site-packages"})
COMMAND_WORD = re.compile(r"""(?:[^\s"'\\`;&|<>()=:\0]|\\.|'[^'\0]*+'|"(?:[^"\\\0]|\\.)*+")++""")
QUOTING = re.compile(r"""["'\\]""")
# How much of a command is searched for paths.
COMMAND_CHARACTERS = 4096
COMMAND_WORDS = 32


class Instructions(NamedTuple):
    path: str = ""
    text: str | Unreadable = ""


@dataclass(frozen=True)
class Observation:
    sources: dict[str, str | Unreadable]
    omissions: list[pb.Omission]


class Surroundings:
    def __init__(
        self,
        permissions: Permissions,
        roots: Sequence[str],
        config: ContextConfig,
        files: FileCache,
    ) -> None:
        self._permissions, self._files = permissions, files
        self._directory = directory = permissions.directory
        self._folders = _from_project_root(directory, roots)
        self._root = self._folders[0]
        self._environment = f"Working directory: {directory}\nPlatform: {platform.system()}"
        self._references = {name: _resolved(path) for name, path in config.references.items()}
        # Each with the folder that its links must stay in. Later ones override earlier ones.
        self._skill_folders = [(folder, "/") for folder in map(_resolved, config.skills)]
        self._skill_folders += [
            (f"{folder}/{name}", self._root) for folder in self._folders for name in SKILL_FOLDERS
        ]

    @property
    def readable(self) -> tuple[str, ...]:
        """The folders beyond the directory that the model is pointed to."""
        return (*self._references.values(), *(folder for folder, _ in self._skill_folders))

    async def observe(
        self, missing_tools: Sequence[pb.Omission], nested: Sequence[str], window: int
    ) -> Observation:
        """`nested` are `History.instruction_folders`. `window` is in tokens, or 0 if unknown."""
        sources: dict[str, str | Unreadable] = {
            "environment": self._environment,
            "date": f"Today is {date.today()}.",
        }
        omissions = list(missing_tools)
        sources["instructions"] = await self._instructions(omissions)
        if nested:
            sources |= await self._nested_instructions(nested, window, omissions)
        sources["skills"] = _listing(
            "Skills that the skill tool loads. Load one before a task that it fits:",
            _listed_skills(await self._skills(omissions), omissions),
        )
        sources["reference directories"] = _listing(
            "Other directories that you may read:", self._references.items()
        )
        sources["missing tools"] = _listing(
            "Tools that you lack for now:",
            [(each.subject, each.reason) for each in bounded(missing_tools)],
        )
        return Observation(sources, bounded(omissions))

    async def skills(self) -> dict[str, Skill]:
        return await self._skills([])

    def instruction_folders(self, paths: Iterable[str]) -> list[str]:
        """The folders on the way to these paths that have instructions of their own.

        Not those whose instructions are always shown, or that permission rules keep from the model.
        """
        folders = dict.fromkeys(folder for path in paths for folder in self._folders_down_to(path))
        found = []
        for folder in folders:
            files = (f"{folder}/{name}" for name in INSTRUCTION_FILES)
            present = [file for file in files if os.access(file, os.F_OK, follow_symlinks=False)]
            names = [*present, *map(os.path.realpath, present)]
            if present and not any(map(self._permissions.hides, names)):
                found.append(folder)
        return found[-INSTRUCTION_FOLDERS:]

    def _folders_down_to(self, path: str) -> Iterator[str]:
        path = os.path.normpath(os.path.join(self._directory, path))
        if not is_within(path, self._root) or path != well_formed(path):
            return
        folder = self._root.rstrip("/")
        for name in filter(None, path.removeprefix(folder).split("/")):
            folder = f"{folder}/{name}"
            if folder in self._folders:
                continue
            if name in SKIPPED_FOLDERS or not _is_real_folder(folder):
                return
            yield folder

    async def _instructions(self, omissions: list[pb.Omission]) -> str | Unreadable:
        """From the project's root down. Only an unreadable `AGENTS.md` holds the session up."""
        texts = []
        for folder in self._folders:
            path, text = await self._instructions_in(folder)
            if isinstance(text, Unreadable):
                omissions.append(omission(path, f"it {text.why}"))
                if path.endswith("/AGENTS.md") and os.path.exists(path):
                    return Unreadable(f"{path} {text.why}")
            elif text:
                texts.append(f"Instructions from {path}:\n{text}")
        return "\n\n".join(texts)

    async def _nested_instructions(
        self, folders: Sequence[str], window: int, omissions: list[pb.Omission]
    ) -> dict[str, str]:
        """Each is a source of its own, so that the model is told of each once.

        No compaction shortens the system context, so together they get about a quarter of the
        window. The folders that were worked in last come first.
        """
        limit = room = min(window or limits.INSTRUCTION_BYTES, limits.INSTRUCTION_BYTES)
        sources = {}
        for folder in reversed(folders):
            # A log may come from another directory, or from another deployment.
            if folder in self._folders or not is_within(folder, self._root) or "\0" in folder:
                continue
            path, text = await self._instructions_in(folder)
            if isinstance(text, Unreadable):
                omissions.append(omission(path, f"it {text.why}"))
                continue
            if len(text) > limit:
                omissions.append(omission(path, "it is too long for this model's window"))
                text = "They are too long to show here. Read the parts that you need."
            if len(text) <= room:
                room -= len(text)
                heading = f"Instructions from {path}, for the files in that folder:\n"
                sources[f"instructions for {folder}"] = text and heading + text
        return dict(sorted(sources.items()))

    async def _instructions_in(self, folder: str) -> Instructions:
        for name in INSTRUCTION_FILES:
            path = f"{folder}/{name}"
            if text := await self._files.get(read_text, path, self._root, self._permissions):
                return Instructions(path, text)
        return Instructions()

    async def _skills(self, omissions: list[pb.Omission]) -> dict[str, Skill]:
        skills: dict[str, Skill] = {}
        for folder, boundary in self._skill_folders:
            found = await self._files.get(read_skills, folder, boundary, self._permissions)
            if found:
                skills |= {skill.name: skill for skill in found.skills}
                omissions += found.omissions
        return {name: skill for name, skill in skills.items() if skill.for_model}


def paths_in_command(command: str) -> list[str]:
    """Its first words, any of which may be a path: `cd pkg`, `pytest pkg/tests`, `--dir=pkg`."""
    words = dict.fromkeys(_words_in(command[:COMMAND_CHARACTERS]))
    return list(itertools.islice(words, COMMAND_WORDS))


def _words_in(command: str) -> Iterator[str]:
    """What is quoted may be one path, as in `cd "my pkg"`, or a command, as after `bash -c`."""
    for written in COMMAND_WORD.findall(command):
        word = "".join(shlex.split(written)) if QUOTING.search(written) else written
        yield word
        if word != written:
            yield from _words_in(word)


def _is_real_folder(path: str) -> bool:
    """A link to a folder is not one."""
    try:
        return stat.S_ISDIR(os.lstat(path).st_mode)
    except OSError:
        return False


def _listed_skills(
    skills: dict[str, Skill], omissions: list[pb.Omission]
) -> Iterator[tuple[str, str]]:
    """Names with descriptions, until they take as much room as an instruction file may."""
    room = limits.INSTRUCTION_BYTES
    for name, skill in sorted(skills.items()):
        room -= len(f"- {name}: {skill.description}\n".encode())
        if room < 0:
            reason = "the list of skills is over the limit of 256 KiB"
            omissions.append(omission(f"the skills from {name} on", reason))
            return
        yield name, skill.description


def _listing(heading: str, entries: Iterable[tuple[str, str]]) -> str:
    lines = [f"- {name}: {text}" for name, text in entries]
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

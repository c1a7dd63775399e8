"""Reading instruction files and skills. All of this blocks, and is called through `FileCache`."""

import os
from dataclasses import dataclass, field

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.encoding import NotText, decode, with_newline
from tenure.core.epochs import Unreadable
from tenure.core.omissions import omission
from tenure.core.permissions import is_secret, is_within
from tenure.core.skills import Skill, parse_skill
from tenure.core.text import well_formed
from tenure.runner.file_cache import Watched
from tenure.runner.tools.base import ToolError, open_regular


@dataclass(frozen=True)
class SkillFolder:
    skills: list[Skill] = field(default_factory=list)
    omissions: list[pb.Omission] = field(default_factory=list)


def read_text(path: str, _watched: Watched, boundary: str, home: str) -> str | Unreadable:
    """Nobody is asked before this is read, so a link must not lead out of the boundary."""
    resolved = os.path.realpath(path)
    if not is_within(resolved, boundary) or is_within(resolved, home) or is_secret(resolved):
        return Unreadable(well_formed(f"leads to {resolved}, which may not be read without asking"))
    try:
        with open_regular(resolved) as file:
            data = file.read(limits.INSTRUCTION_BYTES + 1)
        if len(data) > limits.INSTRUCTION_BYTES:
            return Unreadable("is over the limit of 256 KiB")
        return with_newline(decode(data).text, "\n").replace("\r", "\n").strip()
    except OSError as error:
        return Unreadable(f"cannot be read: {error.strerror}")
    except ToolError:
        return Unreadable("is not a regular file")
    except NotText as error:
        return Unreadable(str(error))


def read_skills(folder: str, watched: Watched, boundary: str, home: str) -> SkillFolder:
    found = SkillFolder()
    try:
        names = sorted(os.listdir(folder))
    except NotADirectoryError:
        return found
    except OSError as error:
        reason = f"the folder cannot be listed: {error.strerror}"
        return SkillFolder([], [omission(f"the skills in {folder}", reason)])
    for name in names:
        own_folder, path = f"{folder}/{name}", f"{folder}/{name}/SKILL.md"
        if watched.add(path):
            text = read_text(path, watched, boundary, home) or Unreadable("is empty")
        elif os.path.exists(own_folder):
            continue  # It is something other than a skill.
        else:
            text = Unreadable("is behind a broken link")
        if isinstance(text, Unreadable):
            found.omissions.append(omission(f"the skill {name}", f"{path} {text.why}"))
        else:
            found.skills.append(parse_skill(well_formed(own_folder), text))
    return found

"""Reading instruction files and skills. All of this blocks, and is called through `FileCache`."""

import os
from dataclasses import dataclass, field

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.encoding import NotText, decode, with_newline
from tenure.core.epochs import Unreadable
from tenure.core.omissions import omission
from tenure.core.permissions import Permissions, is_secret, is_within
from tenure.core.skills import Skill, parse_skill
from tenure.core.text import well_formed
from tenure.runner.file_cache import Watched
from tenure.runner.tools.base import ToolError, open_regular

# Files with these names are meant for the model, so a link to one is always followed.
CONTEXT_NAMES = ("AGENTS.md", "CLAUDE.md", "SKILL.md")
# The most that is read from one folder of skills.
MAX_SKILLS = 1000
SKILL_CHARACTERS = 16 * limits.MIB


@dataclass(frozen=True)
class SkillFolder:
    skills: list[Skill] = field(default_factory=list)
    omissions: list[pb.Omission] = field(default_factory=list)


def read_text(
    path: str, _watched: Watched, boundary: str, permissions: Permissions
) -> str | Unreadable:
    """Nobody is asked first, so a link must not lead out of the boundary or to a private file."""
    resolved = os.path.realpath(path)
    hidden = os.path.basename(resolved) not in CONTEXT_NAMES and permissions.hides(resolved)
    private = hidden or is_secret(resolved) or is_within(resolved, permissions.home)
    if private or not is_within(resolved, boundary):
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


def read_skills(
    folder: str, watched: Watched, boundary: str, permissions: Permissions
) -> SkillFolder:
    found, room = SkillFolder(), SKILL_CHARACTERS
    try:
        names = sorted(os.listdir(folder))
    except NotADirectoryError:
        return found
    except OSError as error:
        reason = f"the folder cannot be listed: {error.strerror}"
        return SkillFolder([], [omission(f"the skills in {folder}", reason)])
    for index, name in enumerate(names):
        if index == MAX_SKILLS or room <= 0:
            reason = f"a folder gives at most {MAX_SKILLS} skills, and 16 MiB of them"
            found.omissions.append(omission(f"the skills in {folder} from {name} on", reason))
            break
        own_folder, path = f"{folder}/{name}", f"{folder}/{name}/SKILL.md"
        if watched.add(path):
            text = read_text(path, watched, boundary, permissions) or Unreadable("is empty")
        elif os.path.exists(own_folder):
            continue  # It is something other than a skill.
        else:
            text = Unreadable("is behind a broken link")
        if isinstance(text, Unreadable):
            found.omissions.append(omission(f"the skill {name}", f"{path} {text.why}"))
        else:
            room -= len(text)
            found.skills.append(parse_skill(well_formed(own_folder), text))
    return found

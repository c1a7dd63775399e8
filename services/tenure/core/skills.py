"""Reading a `SKILL.md`: front matter with a name and a description, and then the instructions."""

import re
from contextlib import suppress
from dataclasses import dataclass

import yaml

from tenure.core.text import one_line, well_formed

FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*$", re.DOTALL | re.MULTILINE)
FRONT_MATTER_CHARACTERS = 16_384
FIELD = re.compile(r"^[ \t]*([\w-]+)[ \t]*:(.*)")
USED_FIELDS = ("name", "description", "disable-model-invocation")
TRUE = re.compile(r"""["']?(?:true|yes|on|1)\b""", re.IGNORECASE)
NAME_WIDTH = 64
DESCRIPTION_WIDTH = 1024


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    folder: str
    text: str
    for_model: bool = True  # False if its author lets only a person start it.


def parse_skill(folder: str, text: str) -> Skill:
    """Without a name, it goes by its folder's. Without a description, by its first line."""
    fields = {}
    if match := FRONT_MATTER.match(text, endpos=FRONT_MATTER_CHARACTERS):
        fields, text = _fields(match[1]), text[match.end() :].strip()
    name = fields.get("name", "").partition("\n")[0] or folder.rpartition("/")[2]
    description = fields.get("description") or text.lstrip("#- \n").partition("\n")[0]
    name, description = one_line(name, NAME_WIDTH), one_line(description, DESCRIPTION_WIDTH)
    for_model = not TRUE.match(fields.get("disable-model-invocation", ""))
    return Skill(name, description, folder, text, for_model)


def _fields(front_matter: str) -> dict[str, str]:
    """People write front matter as lines of `key: any text`, which is often not YAML.

    So each field is read alone, and one that YAML cannot read spoils no other.
    """
    lines: dict[str, list[str]] = {}
    current: list[str] = []
    margin = None
    for line in front_matter.expandtabs(2).splitlines():
        indent, field = len(line) - len(line.lstrip()), FIELD.match(line)
        if field and (margin is None or indent <= margin):
            margin = indent
            current = lines[field[1].lower()] = [field[2].strip()]
        elif not line.startswith("#"):
            current.append(f" {line}")
    return {key: _value("\n".join(lines[key])) for key in USED_FIELDS if key in lines}


def _value(written: str) -> str:
    """Only quotes and block scalars are left to YAML, which would cut plain text at a ` #`."""
    if written.lstrip().startswith(("'", '"', "|", ">")):
        with suppress(yaml.YAMLError, RecursionError, ValueError):
            if isinstance(value := yaml.load(written, yaml.BaseLoader), str):
                return well_formed(value).strip()
    return written.strip()

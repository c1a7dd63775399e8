"""Rewriting the JSON Schema of a tool's arguments into the one shape that every provider takes.

A provider refuses a whole request for one schema that it dislikes, and each dislikes other things:

- OpenAI and Anthropic: a root that is not a plain object. OpenAI: an array with no `items`.
- Anthropic: an argument with an odd name. Anthropic and Mistral: keywords from older drafts.
- Gemini: keywords that it does not know, `$ref`, lists of types, enums of anything but strings,
  and `required` names that are not defined.
- xAI: `pattern`, `format`, bounds on lengths, and enums with a slash in them.

So the result uses only `type`, `description`, `properties`, `required`, `items`, `enum` and, below
the root, `anyOf`. What other keywords said goes into the description, where the model still reads
it. The tool itself checks its arguments, as it always must.
"""

import itertools
import json
import re
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from tenure.core.limits import KIB
from tenure.core.text import well_formed

Schema = dict[str, Any]

MAX_CHARACTERS = 128 * KIB
# How many levels are described. A schema that is too large with one of these gets the next.
DEPTHS = (12, 6, 3)
ARGUMENT_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")

# The keywords that only make sense for one type, and so give it away where it is missing.
KEYWORDS_OF = {
    "object": {"properties", "required", "additionalProperties", "patternProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"},
    "string": {"pattern", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
TYPES = {"object", "array", "string", "number", "integer", "boolean", "null"}
# Python's names, which schemas written by hand often use.
PYTHON_TYPES = {
    "dict": "object",
    "list": "array",
    "str": "string",
    "float": "number",
    "int": "integer",
    "bool": "boolean",
    "nonetype": "null",
}
# Keywords that are not repeated in the description: the result expresses them, or they say nothing.
NOT_NOTED = {"type", "description", "properties", "required", "items", "prefixItems", "nullable"}
NOT_NOTED |= {"title", "definitions"}

_NOT_AN_ARRAY = [{"type": kind} for kind in ("string", "number", "boolean", "object", "null")]
ANY_VALUE: Schema = {
    "anyOf": [*_NOT_AN_ARRAY, {"type": "array", "items": {"anyOf": _NOT_AN_ARRAY}}]
}


class UnusableSchema(Exception):
    """No rewriting helps. The message says why."""


class _TooLarge(Exception):
    pass


@dataclass(frozen=True)
class PortableSchema:
    text: str
    # The tool's own name for each argument that had to be given another.
    renamed: dict[str, str]
    # The tool's own schema, with those other names. Only this says all that the tool takes.
    exact: Schema


def portable_schema(schema: object) -> PortableSchema:
    if not isinstance(schema := schema or {}, dict):
        raise UnusableSchema("its schema is not a JSON object")
    for depth in DEPTHS:
        with suppress(_TooLarge, RecursionError):
            root = _as_one_object(_Rewriter(schema).rewrite({"type": "object"} | schema, depth, ()))
            renamed = _renamings(root)
            text = json.dumps(_with_new_names(root, renamed), ensure_ascii=False)
            if len(text) <= MAX_CHARACTERS:
                return PortableSchema(well_formed(text), renamed, _with_new_names(schema, renamed))
    raise UnusableSchema("its schema is over the limit of 128 KiB")


def free_name(wanted: str, taken: Container[str]) -> str:
    """The nearest name of at most 64 letters, digits, _ and - that is not taken."""
    valid = re.sub(r"[^A-Za-z0-9_-]", "_", wanted) or "_"
    numbered = (f"{valid[:58]}_{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([valid[:64]], numbered) if name not in taken)


class _Rewriter:
    """A few references can stand for a huge schema, so all work counts against one allowance."""

    def __init__(self, document: Schema) -> None:
        self._document = document
        self._allowance = MAX_CHARACTERS

    def rewrite(self, given: object, depth: int, references: tuple[str, ...]) -> Schema:
        """`references` are those that were followed on the way here."""
        schema, references = self._inline(given, references)
        # These are about the whole value, and are not to be repeated in each of its alternatives.
        description = schema.pop("description", "")
        remarks: Schema = {key: schema.pop(key) for key in ("default", "examples") if key in schema}
        if alternatives := _split(schema):
            rewritten = (self.rewrite(each, depth, references) for each in alternatives)
            result = _any_of(rewritten)
        else:
            result = self._of_one_type(schema, depth, references)
        result = _described(result, _note(remarks))
        result = _described(result, description if isinstance(description, str) else "")
        self._spend(len(result.get("description", "")))
        return result

    def _inline(self, given: object, references: tuple[str, ...]) -> tuple[Schema, tuple[str, ...]]:
        """A copy with its own `$ref` and `allOf` merged in."""
        schema = dict(given) if isinstance(given, dict) else {}
        self._spend(16 + len(schema))
        parts = list(_list(schema.pop("allOf", None)))
        if isinstance(reference := schema.pop("$ref", None), str):
            target = self._resolve(reference)
            if references.count(reference) >= 2:  # It refers to itself, and has been shown twice.
                target = {"type": target.get("type"), "description": "Nests like the level above."}
            parts.append(target)
            references = (*references, reference)
        for part in parts:
            inlined, references = self._inline(part, references)
            schema = _merged(schema, inlined)
        return schema, references

    def _resolve(self, reference: str) -> Schema:
        """What leads nowhere, or out of the document, allows any value."""
        origin, *steps = unquote(reference).split("/")
        found: Any = self._document if origin == "#" else None
        try:
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            return {}
        return found if isinstance(found, dict) else {}

    def _of_one_type(self, schema: Schema, depth: int, references: tuple[str, ...]) -> Schema:
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        kind = _type_of(schema)
        result: Schema = {"type": kind} if kind else ANY_VALUE
        if kind == "null":
            return result
        if kind == "object" and depth:
            result |= self._properties(schema, depth - 1, references)
            # This ends up in the description, where a reference would lead nowhere.
            if others := _dict(schema.get("additionalProperties")):
                schema["additionalProperties"] = self.rewrite(others, depth - 1, references)
        elif kind == "array":
            items = schema.get("items")
            if positions := _list(schema.get("prefixItems")) or _list(items):
                items = {"anyOf": positions, "description": "By position, in this order."}
            result["items"] = self.rewrite(items, depth - 1, references) if depth else ANY_VALUE
        elif kind == "string":
            values = [value for value in _list(schema.get("enum")) if value is not None]
            if values and all(isinstance(v, str) and v and "/" not in v for v in values):
                self._spend(sum(map(len, values)))
                result["enum"] = list(dict.fromkeys(values))
                del schema["enum"]
        return _described(result, _note(schema))

    def _properties(self, schema: Schema, depth: int, references: tuple[str, ...]) -> Schema:
        given = _dict(schema.get("properties"))
        required = dict.fromkeys(n for n in _list(schema.get("required")) if isinstance(n, str))
        names = [name for name in given | required if given.get(name) is not False]
        self._spend(sum(map(len, names)) + len(given))
        found = {
            "properties": {
                name: self.rewrite(given.get(name), depth, references) for name in names
            },
            "required": [name for name in names if name in required],
        }
        return {keyword: value for keyword, value in found.items() if value}

    def _spend(self, characters: int) -> None:
        self._allowance -= characters
        if self._allowance < 0:
            raise _TooLarge


def _split(schema: Schema) -> Iterable[Schema]:
    """One schema for each alternative that this one allows. Empty if it has none."""
    for keyword in ("anyOf", "oneOf"):
        # `{"not": {}}` matches nothing. It is how Zod writes "undefined".
        given = _list(schema.pop(keyword, None))
        if branches := [each for each in given if each not in (False, {"not": {}})]:
            return (_merged(_dict(branch), schema) for branch in branches)
    kinds = _list(schema.get("type"))
    if "type" not in schema:
        in_enum = dict.fromkeys(type(value).__name__ for value in _list(schema.get("enum")))
        kinds = list(in_enum) if len(in_enum) > 1 else []
    if schema.pop("nullable", None) is True and "type" in schema:
        kinds = [*(kinds or [schema["type"]]), "null"]
    return (schema | {"type": kind} for kind in kinds) if kinds else ()


def _merged(first: Schema, second: Schema) -> Schema:
    """A schema that asks what both do. Where they give one keyword two values, the first wins."""
    merged = second | first
    ours, theirs = _dict(first.get("properties")), _dict(second.get("properties"))
    if ours and theirs:
        both = {name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs}
        merged["properties"] = theirs | ours | both
    if required := [*_list(second.get("required")), *_list(first.get("required"))]:
        merged["required"] = required
    return merged


def _type_of(schema: Schema) -> str | None:
    """As it is declared, or else as the other keywords imply."""
    names = [str(schema.get("type"))]
    names += [type(value).__name__ for value in _list(schema.get("enum"))[:1]]
    names += [kind for kind, keywords in KEYWORDS_OF.items() if not keywords.isdisjoint(schema)]
    kinds = (PYTHON_TYPES.get(name.lower(), name.lower()) for name in names)
    return next((kind for kind in kinds if kind in TYPES), None)


def _note(schema: Schema) -> str:
    """What the keywords that are dropped said."""
    dropped = {
        keyword: value
        for keyword, value in schema.items()
        if keyword not in NOT_NOTED
        and not keyword.startswith(("$", "x-"))
        and not (keyword == "additionalProperties" and value in (False, True, {}))
    }
    return json.dumps(dropped, ensure_ascii=False) if dropped else ""


def _described(schema: Schema, text: str) -> Schema:
    """With the text ahead of the description that it has."""
    description = f"{text} {schema.get('description', '')}".strip()
    return schema | {"description": description} if description else schema


def _any_of(schemas: Iterable[Schema]) -> Schema:
    given = _distinct(schemas)
    if len(given) == 1:
        return given[0]
    branches: list[Schema] = []
    for schema in given:
        first, *others = schema.get("anyOf", [schema])
        if others:
            first = _described(first, schema.get("description", ""))
        branches += [first, *others]
    return {"anyOf": _distinct(branches)}


def _distinct(schemas: Iterable[Schema]) -> list[Schema]:
    return list({json.dumps(schema): schema for schema in schemas}.values())


def _as_one_object(root: Schema) -> Schema:
    """Alternatives become one object with all their arguments, and a word on which go together."""
    forms = [form for form in root.get("anyOf", [root]) if form["type"] == "object"]
    if not forms:
        raise UnusableSchema("its arguments are not a JSON object")
    variants: dict[str, list[Schema]] = {}
    for form in forms:
        for name, variant in form.get("properties", {}).items():
            variants.setdefault(name, []).append(variant)
    result: Schema = {
        "type": "object",
        "properties": {name: _any_of(each) for name, each in variants.items()},
    }
    always = set.intersection(*(set(form.get("required", [])) for form in forms))
    if always:
        result["required"] = [name for name in variants if name in always]
    if len(forms) > 1:
        choices = " or ".join(map(_signature, forms))
        result = _described(result, f"Give one of these sets of arguments: {choices}.")
    return _described(result, root.get("description", ""))


def _signature(form: Schema) -> str:
    """Such as `(action="move", to, force?)`."""
    required, words = set(form.get("required", [])), []
    for name, argument in form.get("properties", {}).items():
        values = argument.get("enum", [])
        fixed = f"={json.dumps(values[0])}" if len(values) == 1 else ""
        words.append(f"{name}{'' if name in required else '?'}{fixed}")
    return f"({', '.join(words)}) {form.get('description', '')}".strip()


def _renamings(root: Schema) -> dict[str, str]:
    """Only the root's names are checked by providers. Return the old names by the new."""
    taken, new_names = set(root["properties"]), {}
    for name in root["properties"]:
        if not ARGUMENT_NAME.fullmatch(name):
            new_names[name] = free_name(name, taken)
            taken.add(new_names[name])
    return {new: old for old, new in new_names.items()}


def _with_new_names(root: Schema, renamed: dict[str, str]) -> Schema:
    new_names, root = {old: new for new, old in renamed.items()}, dict(root)
    if properties := _dict(root.get("properties")):
        root["properties"] = {new_names.get(name, name): each for name, each in properties.items()}
    if required := _list(root.get("required")):
        root["required"] = [new_names.get(str(name), name) for name in required]
    return root


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _dict(value: object) -> Schema:
    return value if isinstance(value, dict) else {}

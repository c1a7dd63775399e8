"""Checks a request's body against the types of the vendors' own SDKs."""

import types
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from typing_extensions import NotRequired, Required, TypeAliasType, get_type_hints, is_typeddict  # noqa: UP035

REQUESTS = {
    "chat": CompletionCreateParamsStreaming,
    "responses": ResponseCreateParamsStreaming,
    "anthropic": MessageCreateParamsStreaming,
}


def sdk_complaint(protocol, body):
    """None if the body is valid. Unlike pydantic, this looks into every `Iterable`."""
    return next(_complaints(body, REQUESTS[protocol], "body"), None)


@cache
def _fields(table):
    return get_type_hints(table, include_extras=True)


def _complaints(value, kind, path):
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(kind, TypeAliasType):
        yield from _complaints(value, kind.__value__, path)
    elif origin in (Required, NotRequired, Annotated):
        yield from _complaints(value, arguments[0], path)
    elif origin in (Union, types.UnionType):
        found = []
        for choice in arguments:
            if not (found := [*found, list(_complaints(value, choice, path))])[-1]:
                return
        yield max(min(found, key=len), key=len)
    elif origin is Literal:
        yield from [f"{path} is not one of {arguments}"] * (value not in arguments)
    elif is_typeddict(kind) and isinstance(value, dict):
        fields = _fields(kind)
        for name, field in fields.items():
            if name in value:
                yield from _complaints(value[name], field, f"{path}.{name}")
            elif get_origin(field) is Required:
                yield f"{path}.{name} is missing"
        yield from (f"{path}.{name} is unknown" for name in value.keys() - fields.keys())
    elif origin and issubclass(origin, Mapping):
        yield from [f"{path} is not an object"] * (not isinstance(value, dict))
    elif origin and issubclass(origin, Iterable) and isinstance(value, list):
        for index, item in enumerate(value):
            yield from _complaints(item, arguments[0], f"{path}[{index}]")
    elif kind is not Any and (origin or is_typeddict(kind) or not isinstance(value, kind)):
        yield f"{path} is not {kind}"

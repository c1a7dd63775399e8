"""Page tokens: a few values that clients pass back unread."""

import base64
from typing import TypeVar

from pydantic import TypeAdapter

from tenure.core.errors import bad_request

T = TypeVar("T")


def encode_token(schema: TypeAdapter[T], value: T | None) -> str:
    return "" if value is None else base64.urlsafe_b64encode(schema.dump_json(value)).decode()


def decode_token(schema: TypeAdapter[T], token: str, first: T) -> T:
    try:
        return schema.validate_json(base64.urlsafe_b64decode(token)) if token else first
    except ValueError:
        raise bad_request("page_token is not one that this call returned") from None

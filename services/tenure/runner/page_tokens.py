"""Page tokens: a few values that clients pass back unread.

A token for a part of one session ends with that session's birth, so that it cannot go on in a later
session with the same id.
"""

import base64
from typing import TypeVar

from pydantic import TypeAdapter

from tenure import v1 as pb
from tenure.core.errors import bad_request, session_not_found
from tenure.core.summary import birth_of

T = TypeVar("T")


def encode_token(schema: TypeAdapter[T], value: T | None, session: pb.Session | None = None) -> str:
    if value is None:
        return ""
    data = schema.dump_json(value)
    if len(data) % 3 == 0:
        data += b" "  # So that padding follows, at which a runner of release 0.1.0 stops reading.
    token = base64.urlsafe_b64encode(data).decode()
    return f"{token}.{birth_of(session)}" if session else token


def decode_token(
    schema: TypeAdapter[T], token: str, first: T, session: pb.Session | None = None
) -> T:
    if not token:
        return first
    data, _, birth = token.partition(".")
    try:
        value = schema.validate_json(base64.urlsafe_b64decode(data))
    except ValueError:
        raise bad_request("page_token is not one that this call returned") from None
    if session and birth and birth != str(birth_of(session)):
        raise session_not_found(session.id)
    return value

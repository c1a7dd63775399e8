"""Who is calling."""

import time

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.store.tokens import Caller, Role, Tokens

# How long a token that was removed from the database goes on working.
CACHE_S = 30


class Authenticator:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._known: dict[str, tuple[Caller, float]] = {}

    async def check(self, authorization: str, role: Role) -> Caller:
        scheme, _, token = authorization.partition(" ")
        caller = await self._find(token) if scheme.lower() == "bearer" else None
        if caller is None:
            raise TenureError(
                pb.ERROR_REASON_TOKEN_INVALID,
                "the bearer token is missing or unknown; `tenure token` makes one",
            )
        if caller.role is not role:
            raise TenureError(pb.ERROR_REASON_ROLE_NOT_ALLOWED, f"this call needs a {role} token")
        return caller

    async def _find(self, token: str) -> Caller | None:
        now = time.monotonic()
        if (known := self._known.get(token)) and now < known[1]:
            return known[0]
        self._known.pop(token, None)
        if caller := await self._tokens.find(token):
            self._known[token] = (caller, now + CACHE_S)
        return caller

"""Who is calling."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager, suppress

from tenure import v1 as pb
from tenure.concurrency import Background, Batcher
from tenure.core.errors import TenureError
from tenure.rpc import Metadata, bearer
from tenure.store.tokens import Caller, Role, Tokens, token_id

# How long a token that was revoked goes on working.
CACHE_S = 5

log = logging.getLogger(__name__)


class Authenticator:
    def __init__(self, tokens: Tokens, background: Background) -> None:
        self._find = Batcher(tokens.find_all)
        self._background = background
        self._known: dict[str, tuple[Caller, float]] = {}
        self._refreshing: set[str] = set()

    async def check(self, metadata: Mapping[str, str], roles: Collection[Role]) -> Caller:
        caller, good_until = self._known.get(token := _token_in(metadata), (None, 0))
        if time.monotonic() >= good_until:
            caller = await self._look_up(token)
        if caller is None:
            raise _unknown()
        if caller.role not in roles:
            message = f"this call needs a {' or a '.join(sorted(roles))} token"
            raise TenureError(pb.ERROR_REASON_ROLE_NOT_ALLOWED, message)
        return caller

    def check_again(self, metadata: Mapping[str, str]) -> None:
        """For a stream under way, which neither waits for Postgres nor ends when that is away."""
        if (known := self._known.get(token := _token_in(metadata))) is None:
            raise _unknown()
        if time.monotonic() >= known[1] and token not in self._refreshing:
            self._refreshing.add(token)
            self._background.spawn(self._refresh(token))

    async def _refresh(self, token: str) -> None:
        try:
            with suppress(TenureError):
                await self._look_up(token)
        finally:
            self._refreshing.remove(token)

    async def _look_up(self, token: str) -> Caller | None:
        asked_at = time.monotonic()
        if caller := await self._find(token):
            self._known[token] = caller, asked_at + CACHE_S
        else:
            self._known.pop(token, None)
        return caller


@asynccontextmanager
async def service_credentials(tokens: Tokens, stopping: asyncio.Event) -> AsyncIterator[Metadata]:
    """Whoever can reach the database is a service already, so each mints its own token."""
    token = await tokens.mint(Caller(Role.SERVICE))

    async def stop_if_revoked() -> None:
        while not stopping.is_set():
            await asyncio.sleep(CACHE_S)
            with suppress(TenureError):
                if not any(await tokens.find_all([token])):
                    log.error("stopping: this service's token was revoked; a restart makes another")
                    stopping.set()

    try:
        async with Background() as background:
            background.spawn(stop_if_revoked())
            yield bearer(token)
    finally:
        # Left behind, it is a hash that nobody can match.
        with suppress(TenureError, TimeoutError):
            await asyncio.wait_for(tokens.revoke(token_id(token)), 1)


def _token_in(metadata: Mapping[str, str]) -> str:
    scheme, _, token = metadata.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise _unknown()
    return token


def _unknown() -> TenureError:
    message = "the bearer token is missing, unknown or revoked; `tenure token` makes one"
    return TenureError(pb.ERROR_REASON_TOKEN_INVALID, message)

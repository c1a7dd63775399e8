"""Bearer tokens. Only their hashes are stored."""

import hashlib
import secrets
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from tenure.store.database import Database


class Role(StrEnum):
    CLIENT = "client"
    PEER = "peer"
    SERVICE = "service"


@dataclass(frozen=True, slots=True)
class Caller:
    role: Role
    project: str = ""  # Services act in every project.
    workspace: str = ""  # A peer's.


class Tokens:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def mint(self, caller: Caller) -> str:
        token = f"tenure_{secrets.token_urlsafe(32)}"
        await self._database.fetch(
            "insert into token (hash, role, project, workspace) values (%s, %s, %s, %s)"
            " on conflict do nothing",
            (_hash(token), caller.role.value, caller.project, caller.workspace),
        )
        return token

    async def find_all(self, tokens: list[str]) -> list[Caller | None]:
        hashes = list(map(_hash, tokens))
        rows = await self._database.fetch(
            "select hash, role, project, workspace from token where hash = any(%s)", [hashes]
        )
        found = {digest: Caller(Role(role), *scope) for digest, role, *scope in rows}
        return list(map(found.get, hashes))

    async def issued(self) -> list[tuple[str, Caller, datetime]]:
        rows = await self._database.fetch(
            "select encode(substring(hash for 6), 'hex'), time_created, role, project, workspace"
            " from token order by time_created"
        )
        return [(name, Caller(Role(role), *scope), time) for name, time, role, *scope in rows]

    async def revoke(self, name: str) -> bool:
        """By its id. Returns whether there was such a token."""
        query = "delete from token where encode(substring(hash for 6), 'hex') = %s returning true"
        return bool(await self._database.fetch(query, [name]))


def token_id(token: str) -> str:
    """Names a token without giving it away."""
    return _hash(token)[:6].hex()


def _hash(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()

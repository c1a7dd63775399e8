"""Bearer tokens. Only their hashes are stored."""

import hashlib
import secrets
from dataclasses import dataclass
from enum import StrEnum

from tenure.store.database import Database


class Role(StrEnum):
    CLIENT = "client"
    SERVICE = "service"


@dataclass(frozen=True, slots=True)
class Caller:
    role: Role
    project: str = ""  # A client's. Services act in every project.


class Tokens:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def mint(self, caller: Caller) -> str:
        token = f"tenure_{secrets.token_urlsafe(32)}"
        await self._database.fetch(
            "insert into token (hash, role, project) values (%s, %s, %s) on conflict do nothing",
            (_hash(token), caller.role.value, caller.project),
        )
        return token

    async def find(self, token: str) -> Caller | None:
        rows = await self._database.fetch(
            "select role, project from token where hash = %s", [_hash(token)]
        )
        return Caller(Role(rows[0][0]), rows[0][1]) if rows else None

    async def revoke(self, token: str) -> None:
        await self._database.fetch("delete from token where hash = %s", [_hash(token)])


def _hash(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()

"""Statements that keep their locks for as long as a test wants, like very slow ones."""

from contextlib import asynccontextmanager

import psycopg

from tests.support.waiting import eventually


@asynccontextmanager
async def held(url, statement, parameters=None):
    """It commits when the block ends."""
    async with await psycopg.AsyncConnection.connect(url) as connection:
        await connection.execute(statement, parameters)
        yield


async def until_blocked(url):
    """Until some statement waits for a lock."""
    query = (
        "select from pg_stat_activity where datname = current_database()"
        " and wait_event_type = 'Lock'"
    )
    with psycopg.connect(url, autocommit=True) as connection:
        await eventually(lambda: connection.execute(query).rowcount)

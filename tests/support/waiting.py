"""Waiting on conditions."""

import asyncio
import inspect

import psutil


async def eventually(condition, timeout_s=30):
    """Return the first true value of `condition()`, which may be async."""
    async with asyncio.timeout(timeout_s):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def pid_in(path):
    """The id that a command writes to `path` once it runs."""
    return int(await eventually(lambda: path.exists() and path.read_text()))


async def until_stopped(service):
    await eventually(lambda: psutil.Process(service.process.pid).status() == psutil.STATUS_STOPPED)

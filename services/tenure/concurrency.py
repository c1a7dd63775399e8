"""Small pieces that asyncio lacks."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from contextvars import Context
from typing import Any, Generic, Self, TypeVar
from weakref import WeakValueDictionary

Item = TypeVar("Item")
Result = TypeVar("Result")

GATHER_S = 0.025

log = logging.getLogger(__name__)


def never() -> bool:
    return False


class Batcher(Generic[Item, Result]):
    """Lets concurrent callers share one round trip.

    One batch is in flight, and whatever arrives meanwhile forms the next. `serve` returns a result
    or an exception for each item, in order.

    gRPC lets calls in one at a time, so a burst of them makes many small batches. While the process
    `is_busy`, a batch that was shared is followed by a pause, in which the next can grow.
    """

    def __init__(
        self,
        serve: Callable[[list[Item]], Awaitable[Sequence[Result | BaseException]]],
        max_items: int = 256,
        is_busy: Callable[[], bool] = never,
    ) -> None:
        self._serve = serve
        self._max_items = max_items
        self._is_busy = is_busy
        self._waiting: list[tuple[Item, asyncio.Future[Result]]] = []
        self._worker: asyncio.Task[None] | None = None

    def __call__(self, item: Item) -> asyncio.Future[Result]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Result] = loop.create_future()
        self._waiting.append((item, future))
        if self._worker is None:
            # A batch belongs to no one caller's trace.
            self._worker = loop.create_task(self._work(), context=Context())
        return future

    async def _work(self) -> None:
        while batch := self._waiting[: self._max_items]:
            del self._waiting[: self._max_items]
            try:
                results = await self._serve([item for item, _ in batch])
            except Exception as error:
                results = [error] * len(batch)
            for (_, future), result in zip(batch, results, strict=True):
                if future.cancelled():
                    continue
                if isinstance(result, BaseException):
                    future.set_exception(result)
                else:
                    future.set_result(result)
            if len(batch) > 1 and len(self._waiting) < self._max_items and self._is_busy():
                await asyncio.sleep(GATHER_S)
        self._worker = None


class FairSemaphore:
    """A session takes one place at most, so one that is stuck leaves the rest to the others."""

    def __init__(self, places: int) -> None:
        self._places = asyncio.Semaphore(places)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def place_for(self, session_id: str) -> AsyncIterator[None]:
        async with self._locks.setdefault(session_id, asyncio.Lock()), self._places:
            yield


class Bell:
    """Wakes one waiter. A ring while nobody waits is kept for the next wait."""

    def __init__(self) -> None:
        self._rung = False
        self._waiter: asyncio.Future[None] | None = None

    def ring(self, *_: object) -> None:
        self._rung = True
        self._wake()

    def forget(self) -> None:
        self._rung = False

    async def wait(self, timeout_s: float | None = None) -> bool:
        """Return whether it rang."""
        if not self._rung:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            timer = None if timeout_s is None else loop.call_later(timeout_s, self._wake)
            try:
                await self._waiter
            finally:
                if timer:
                    timer.cancel()
        rung, self._rung = self._rung, False
        return rung

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Background:
    """Tasks that end with the block. Unlike in a task group, one's failure is only logged."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work, context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            log.error("a background task failed", exc_info=task.exception())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)


async def first_of(*rivals: Coroutine[Any, Any, object], timeout_s: float | None = None) -> None:
    """Run until one ends or the time is up, and cancel the rest."""
    tasks = [asyncio.create_task(rival) for rival in rivals]
    try:
        done, _ = await asyncio.wait(tasks, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()

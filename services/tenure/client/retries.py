"""How long a client waits for a service to come back."""

import asyncio
import random
import time

from tenure.core.errors import TenureError
from tenure.rpc import is_transient


class Patience:
    def __init__(self, patience_s: float) -> None:
        self._patience_s = patience_s
        self._failing_since: float | None = None

    @property
    def tried(self) -> bool:
        return self._failing_since is not None

    def reset(self) -> None:
        self._failing_since = None

    async def pause_or_raise(self, error: TenureError) -> None:
        now = time.monotonic()
        waited_s = now - (self._failing_since or now)
        if not is_transient(error) or waited_s >= self._patience_s:
            raise error from None
        self._failing_since = self._failing_since or now
        await asyncio.sleep(min(0.02 + waited_s / 2, 1) * random.uniform(0.5, 1))

"""How long a client waits for a service to come back."""

import asyncio
import random
import time

from tenure.core.errors import TenureError
from tenure.core.formats import TOO_NEW
from tenure.rpc import is_transient

# A server of the release before takes 5 s to refuse a newer session, and the next may do so too.
UPGRADE_PATIENCE_S = 30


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
        patience_s = self._patience_s
        if patience_s and str(error).endswith(TOO_NEW):
            patience_s = max(patience_s, UPGRADE_PATIENCE_S)
        if not is_transient(error) or waited_s >= patience_s:
            raise error from None
        self._failing_since = self._failing_since or now
        await asyncio.sleep(min(0.02 + waited_s / 2, 1) * random.uniform(0.5, 1))

"""Named points at which a test can have a service signal itself. Inert unless asked for.

`TENURE_FAULT=before_commit:3:SIGKILL` kills the process the third time that it gets there.
With `before_commit@ID`, only that session's commits count.
"""

import itertools
import os
import signal

_POINT, _NTH, _SIGNAL = os.environ.get("TENURE_FAULT", "::").split(":")
_arrivals = itertools.count(1)


def fault_point(name: str, session_id: str = "") -> None:
    if _POINT in (name, f"{name}@{session_id}") and next(_arrivals) == int(_NTH):
        signal.raise_signal(signal.Signals[_SIGNAL])

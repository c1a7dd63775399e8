"""Standard input when it is not the keyboard, and finding the keyboard in spite of that."""

import fcntl
import functools
import os
import stat
import sys
import termios
from contextlib import suppress

STDIN, STDERR = 0, 2


def has_unread_input() -> bool:
    """Whether a pipe or a redirected file has bytes now. This neither waits nor takes any."""
    if sys.stdin is not None and _is_piped():
        with suppress(OSError):
            return any(fcntl.ioctl(STDIN, termios.FIONREAD, bytes(4)))
    return False


@functools.cache
def keyboard() -> int | None:
    """The descriptor on which a person can answer what is asked on standard error, if any can."""
    if sys.stdin is None or not os.isatty(STDERR):
        return None
    if os.isatty(STDIN):
        return STDIN
    with suppress(OSError):
        # A job in the background would be stopped if it read from the terminal.
        if _is_piped() and os.tcgetpgrp(STDERR) == os.getpgrp():
            return os.open("/dev/tty", os.O_RDONLY)
    return None


def _is_piped() -> bool:
    """Not a terminal, nor /dev/null, with which a script says that nobody is to be asked."""
    return not stat.S_ISCHR(os.fstat(STDIN).st_mode)

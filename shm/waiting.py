"""Timeouts, and polling for the rare waits that have no word in shared memory to sleep on."""

import math
import numbers
import time
from collections.abc import Iterator

from ringtable.shm.errors import explains

DEFAULT_TIMEOUT = 600.0
_LONGEST_PAUSE = 0.02


@explains("bad_timeout")
def _bad_timeout(timeout: object) -> ValueError:
    return ValueError(f"timeout must be 0 or more seconds, or None for no limit, not {timeout!r}.")


def seconds(timeout: float | None) -> float:
    """Check a user's timeout. None, for no limit, becomes infinity."""
    if timeout is None:
        return math.inf
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}.")
    if not timeout >= 0:
        raise _bad_timeout(timeout)
    return float(timeout)


def poll(timeout: float | None) -> Iterator[None]:
    """Yield at once, then after growing pauses, and a last time at the deadline."""
    deadline = time.monotonic() + seconds(timeout)
    pause = 0.0002
    yield
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(2 * pause, _LONGEST_PAUSE)
        yield

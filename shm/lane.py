"""The background thread behind one handle's asynchronous calls."""

import math
import weakref
from collections.abc import Callable
from multiprocessing import util
from typing import Any

from ringtable import _native
from ringtable.shm.requests import Request
from ringtable.shm.tracker import Outcome, Tracker

SLOTS = 256


class _Engine:
    def __init__(self) -> None:
        self.native = _native.Lane(SLOTS)
        self.tracker = Tracker(self.native.ledger, self.native.conclude)
        # Before the job's holds go, and before the interpreter frees the buffers that tasks write.
        self._at_exit = util.Finalize(None, _close_if_alive, args=(weakref.ref(self),), exitpriority=-50)

    def drain(self) -> None:
        pending = self.tracker.pending
        if pending and not self.tracker.inherited:
            tickets = list(pending)  # not what other threads go on to submit
            self.tracker.wait_until(lambda: pending.keys().isdisjoint(tickets), math.inf)

    def close(self) -> None:
        self._at_exit.cancel()
        if self.tracker.inherited:
            return
        try:
            # Writes are finished. A collective, which cannot be cancelled, may be waiting for a peer that never comes.
            if all(outcome.cancellable for outcome in self.tracker.pending.copy().values()):
                self.drain()
        finally:
            self.native.stop()
        self.tracker.wait_until(lambda: True, 0)

    def __del__(self) -> None:
        if hasattr(self, "_at_exit"):
            self.close()


def _close_if_alive(reference: Callable[[], _Engine | None]) -> None:
    if engine := reference():
        engine.close()


class Lane:
    """Runs native tasks one after another, off the caller's thread. It costs nothing until the first one."""

    def __init__(self) -> None:
        self._engines: dict[int, _Engine] = {}  # by fork count: a forked child has no copy of the thread

    def submit(
        self,
        task: _native.Task,
        *,
        result: Any = None,
        then: Callable[[], Any] | None = None,
        borrowed: object = None,
        cancellable: bool = True,
    ) -> Request[Any]:
        """Queue a task, waiting if all slots are in use. The request gives `result`, or else `then()`."""
        forks = _native.fork_count()
        engine = self._engines.get(forks) or self._engines.setdefault(forks, _Engine())
        outcome = Outcome(result, then, (borrowed, result), cancellable)
        engine.tracker.issue(lambda ticket: engine.native.post(ticket, task), outcome)
        return Request(engine.tracker, outcome, engine)

    def drain(self) -> None:
        """Wait for everything submitted so far, so that a synchronous call keeps its place in the order."""
        if self._engines and (engine := self._engines.get(_native.fork_count())):
            engine.drain()

    def close(self) -> None:
        while self._engines:
            self._engines.popitem()[1].close()

"""The owner's side of a ledger: which requests are in flight, and how each one ended."""

import itertools
import math
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from ringtable import _native

_ids = itertools.count(1)


class Outcome:
    """One request's state. It outlives its handle until the work ends, which keeps the borrowed buffers alive."""

    __slots__ = ("borrowed", "callbacks", "cancellable", "done", "error", "id", "result", "seen", "then", "ticket")

    def __init__(self, result: Any, then: Callable[[], Any] | None, borrowed: object, cancellable: bool) -> None:
        self.error: BaseException | None = None
        self.seen = False
        self.id = next(_ids)
        self.ticket = 0
        self.done = False
        self.result, self.then, self.borrowed, self.cancellable = result, then, borrowed, cancellable
        self.callbacks: list[Callable[[], object]] = []

    def end(self, error: BaseException | None) -> None:
        """After Ctrl-C it is called again, and goes on from where it was."""
        if not self.done:
            if error is None and self.then:
                try:
                    self.result = self.then()
                except Exception as failure:
                    error = failure
            self.error, self.done = error, True
        self.then = self.borrowed = None
        while self.callbacks:
            self.callbacks[-1]()
            del self.callbacks[-1:]

    def __del__(self) -> None:
        if self.error is not None and not self.seen:
            message = f"Request {self.id} failed, and nothing called its wait(): {self.error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


class Tracker:
    """Issues requests on a ledger and ends each exactly once. Any thread may call it.

    `conclude(ticket)` frees what the sender keeps for a finished or withdrawn ticket, and raises the request's error;
    after Ctrl-C it is called again. `abandoned()` makes the error for requests whose executor has died.
    """

    def __init__(
        self,
        ledger: _native.Ledger,
        conclude: Callable[[int], object],
        abandoned: Callable[[], BaseException] | None = None,
    ) -> None:
        self.pending: dict[int, Outcome] = {}
        self._ledger, self._conclude, self._abandoned = ledger, conclude, abandoned
        self._lock = threading.RLock()
        self._watched = False
        self._born = _native.fork_count()

    @property
    def inherited(self) -> bool:
        return self._born != _native.fork_count()

    def issue(self, send: Callable[[int], object], outcome: Outcome, parts: int = 1) -> None:
        """Wait for a slot, and have `send` pass its ticket to the executor, once for each part."""

        def take_slot() -> bool:
            if self._abandoned and self._ledger.executor_gone():
                raise self._abandoned()
            outcome.ticket = self._ledger.open(outcome.id, parts)
            if outcome.ticket:
                self.pending[outcome.ticket] = outcome
            return outcome.ticket != 0

        try:
            self.wait_until(take_slot, math.inf)
            send(outcome.ticket)
        except BaseException:
            self.withdraw(outcome)  # Ctrl-C must not leave a request that nobody will finish
            raise

    def withdraw(self, outcome: Outcome) -> bool:
        self._refuse_child()
        with self._lock:
            withdrawn = not outcome.done and self._ledger.withdraw(outcome.ticket)
            self._collect()
            return withdrawn

    def wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        """Collect completions until `condition`, which runs under the lock, holds. False at the deadline."""
        self._refuse_child()
        deadline = time.monotonic() + seconds
        while True:
            with self._lock:
                self._collect()
                if condition():
                    return True
                collected = self._ledger.collected()
            # In slices, since a cancel from another thread completes nothing.
            left = deadline - time.monotonic()
            if not self._ledger.wait_beyond(collected, min(left, 0.25)) and left <= 0:
                return False

    def _collect(self) -> None:
        # Read first: what an executor finished before it died still counts.
        abandoned = self._abandoned if self._abandoned and self._ledger.executor_gone() else None
        # A ticket is reported until it is closed, so Ctrl-C in this loop loses none.
        for ticket in self._ledger.collect():
            if outcome := self.pending.get(ticket):
                try:
                    self._conclude(ticket)
                    if self._ledger.withdrawn(ticket):
                        outcome.seen = True
                        raise CancelledError(f"Request {outcome.id} was cancelled.")
                except Exception as error:
                    outcome.end(error.with_traceback(None))
                else:
                    outcome.end(None)
                self.pending.pop(ticket, None)
            self._ledger.close(ticket)
        if abandoned:
            for ticket, outcome in self.pending.copy().items():
                outcome.end(abandoned())
                self.pending.pop(ticket, None)

    def notify(self, outcome: Outcome, callback: Callable[[], object]) -> None:
        """Have some thread call `callback` when the request ends. It must be quick, repeatable, and not raise."""
        self._refuse_child()
        with self._lock:
            if outcome.done:
                callback()
                return
            outcome.callbacks.append(callback)
            if not self._watched:
                threading.Thread(
                    target=self.wait_until, args=(self._stop_watching, math.inf), name="rt-notify", daemon=True
                ).start()
                self._watched = True

    def forget(self, outcome: Outcome, callback: Callable[[], object]) -> None:
        with self._lock:
            if callback in outcome.callbacks:
                outcome.callbacks.remove(callback)

    def _stop_watching(self) -> bool:
        self._watched = bool(self.pending)
        return not self._watched

    def _refuse_child(self) -> None:
        if self.inherited:
            raise RuntimeError("This request belongs to the parent of this forked process. Wait for it there.")

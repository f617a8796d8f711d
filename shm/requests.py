"""The handle that every asynchronous call returns."""

import contextlib
import threading
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, TypeVar

from ringtable.shm.errors import Timeout
from ringtable.shm.tracker import Outcome, Tracker
from ringtable.shm.waiting import seconds

T = TypeVar("T")


class Request(Generic[T]):
    """Work in flight. It borrows the buffers that it was given until it is done, also if this handle is dropped.

    `id` is unique in the process. `await request` is `wait` for asyncio.
    """

    __slots__ = ("__weakref__", "_issuer", "_outcome", "_released", "_tracker")

    def __init__(self, tracker: Tracker, outcome: Outcome, issuer: object) -> None:
        self._tracker, self._outcome, self._issuer = tracker, outcome, issuer
        self._released = False

    @property
    def id(self) -> int:
        """A number that no other request of this process has had or will have."""
        return self._outcome.id

    def done(self) -> bool:
        """Whether the request has finished, failed or been cancelled."""
        return self._ends_within(0)

    def _ends_within(self, limit: float) -> bool:
        outcome = self._outcome
        return outcome.done or self._tracker.wait_until(lambda: outcome.done, limit)

    def wait(self, timeout: float | None = None) -> T:
        """Return the result, or raise the request's error. After `Timeout` the request is still pending."""
        if self._released:
            raise ValueError(f"Request {self.id} was released. Call wait() before release().")
        if not self._ends_within(seconds(timeout)):
            raise Timeout(f"Request {self.id} is still pending after {timeout:g} s. It can be waited for again.")
        self._outcome.seen = True
        if self._outcome.error is not None:
            raise self._outcome.error
        result: T = self._outcome.result
        return result

    def cancel(self) -> bool:
        """Withdraw the request. True only if none of it ran; `wait` then raises concurrent.futures.CancelledError."""
        return self._outcome.cancellable and self._tracker.withdraw(self._outcome)

    def release(self) -> None:
        """Give up the result now, as dropping the handle does. Unfinished work goes on."""
        self._released = True
        if self.done():
            self._outcome.result = None

    def _when_done(self, callback: Callable[[], object]) -> None:
        self._tracker.notify(self._outcome, callback)

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio  # slow to import, and already loaded by whoever awaits

        if not self.done():
            loop, ended = asyncio.get_running_loop(), asyncio.Event()

            def wake() -> None:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(ended.set)

            self._when_done(wake)
            try:
                yield from ended.wait().__await__()
            finally:
                self._tracker.forget(self._outcome, wake)
        return self.wait()

    def __repr__(self) -> str:
        return f"<Request {self.id}: {'done' if self._outcome.done else 'pending'}>"


def _listed(requests: Iterable[Request[T]]) -> list[Request[T]]:
    if not isinstance(requests, Iterable):
        raise TypeError(f"requests must be a list, not {requests!r:.60}. For a single request, call its wait().")
    listed = list(requests)
    for request in listed:
        if not isinstance(request, Request):
            raise TypeError(f"requests must come from asynchronous calls, and {request!r:.60} does not.")
    return listed


def wait_all(requests: Iterable[Request[T]], timeout: float | None = None) -> list[T]:
    """Wait until all have ended, then return their results in order, or raise the first error among them."""
    requests = _listed(requests)
    deadline = time.monotonic() + seconds(timeout)
    for request in requests:
        if not request._ends_within(deadline - time.monotonic()):
            raise Timeout(f"Request {request.id} is still pending after {timeout:g} s. It can be waited for again.")
    return [request.wait() for request in requests]


def wait_any(requests: Iterable[Request[T]], timeout: float | None = None) -> Request[T]:
    """Return one request that has ended. Its `wait` gives the result."""
    requests, limit = _listed(requests), seconds(timeout)
    if not requests:
        raise ValueError("wait_any needs at least one request, but got none.")
    if len({request._tracker for request in requests}) == 1:
        requests[0]._tracker.wait_until(lambda: any(request._outcome.done for request in requests), limit)
    elif not any(request.done() for request in requests):
        ended = threading.Event()
        try:
            for request in requests:
                request._when_done(ended.set)
            ended.wait(min(limit, threading.TIMEOUT_MAX))
        finally:
            for request in requests:
                request._tracker.forget(request._outcome, ended.set)
    for request in requests:
        if request._outcome.done:
            return request
    raise Timeout(f"All {len(requests)} requests are still pending after {timeout:g} s. They can be waited for again.")

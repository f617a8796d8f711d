"""One process's connection to a parameter server: its segments, and its requests in flight."""

import itertools
import math
import time
import weakref
from collections.abc import Callable
from multiprocessing import util
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringtable import _native
from ringtable.shm.errors import NotFound, PeerDied, Timeout
from ringtable.shm.requests import Request
from ringtable.shm.segment import Segment
from ringtable.shm.tracker import Outcome, Tracker
from ringtable.shm.waiting import poll
from ringtable.tables.service import protocol

AT_BARRIER = object()  # the result of a barrier's request
_numbers = itertools.count()


class Rows:
    """The `base` of a float32 array over a block, which is freed with the last view."""

    __slots__ = ("__array_interface__", "block")

    def __init__(self, block: _native.Block, shape: tuple[int, ...]) -> None:
        self.block = block
        self.__array_interface__ = {"version": 3, "shape": shape, "typestr": "f4", "data": (block.address, False)}


def closed_error() -> ValueError:
    return ValueError("This ParameterClient is closed. Make a new one.")


def find_server(job: str, timeout: float | None) -> Segment:
    for _ in poll(timeout):
        try:
            sign = Segment.attach(job, protocol.SERVER, protocol.SERVER, readonly=True)
        except NotFound:
            continue
        if sign.roster.alive(sign.metadata["member"]):
            return sign
    raise NotFound(
        f"Job {job!r} has no running parameter server. Start one with rt.ParameterServer or `ringtable serve`; "
        "to wait for it, pass connect_timeout=."
    )


class Connection:
    """Any thread may use it. Requests keep it open, and it finishes them before it closes."""

    def __init__(self, sign: Segment, shard: int | None, timeout: float) -> None:
        job, server, shards = sign.job, sign.metadata["member"], sign.metadata["shards"]
        pid = sign.roster.pid(server)

        def died() -> PeerDied:
            return PeerDied(
                f"The parameter server of job {job!r} (process {pid}) has stopped. A put or update that was pending "
                "may have been applied in part. Start another server, and make a new client."
            )

        try:
            queues = [Segment.attach(job, protocol.SHARD, protocol.shard_name(server, at)) for at in range(shards)]
        except NotFound:
            raise died() from None
        roster, number = queues[0].roster, next(_numbers)
        self.died, self.timeout, self.closed = died, timeout, False
        self._id = protocol.client_id(roster.member(), number)
        first = (roster.member() + number) % shards  # clients start on different shards
        queues = queues[first:] + queues[:first] if shard is None else [queues[shard]]
        self._segments: list[Segment] = []
        try:
            desk, buffers = self._open(job, protocol.DESK, _native.DESK_BYTES), self._open(job, protocol.BUFFERS, 1)
        except BaseException:
            self._unlink()
            raise
        self.heap = _native.Heap(buffers)
        self._channel = _native.Channel(self._id, desk, [queue.mapping for queue in queues], roster, server)
        self._ledger = self._channel.ledger
        self._tracker = Tracker(self._ledger, self._channel.conclude, died)
        # Before a server in this process closes, and before the job's hold goes.
        self._at_exit = util.Finalize(None, _close_if_alive, args=(weakref.ref(self),), exitpriority=-50)

    def _open(self, job: str, kind: str, nbytes: int) -> _native.Mapping:
        self._segments.append(Segment.open(job, kind, protocol.client_name(self._id), nbytes, growable=True))
        return self._segments[-1].mapping

    def _unlink(self) -> None:
        while self._segments:
            self._segments.pop().unlink()

    def rows(self, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """An array that the server can reach, with whatever its memory held before."""
        return np.asarray(Rows(self.heap.allocate(4 * math.prod(shape)), shape))

    def stage_name(self, name: str) -> tuple[_native.Block, int]:
        encoded = protocol.encode_name(name)
        return self.heap.stage(np.frombuffer(encoded, np.uint8)), len(encoded)

    def check_server(self) -> None:
        if self._ledger.executor_gone():
            raise self.died()

    def send(
        self, order: tuple[Any, ...], borrowed: object, result: Any = None, then: Callable[[], Any] | None = None
    ) -> Request[Any]:
        """Queue an order: the arguments of `Channel.try_send` after the ticket. `borrowed` keeps its blocks."""
        channel = self._channel

        def send(ticket: int) -> None:
            # The ticket is pending by now, so close() waits for it unless this sees `closed`.
            if self.closed or not channel.try_send(ticket, *order):
                self._send_when_there_is_room(ticket, order)

        outcome = Outcome(result, then, borrowed, True)
        self._tracker.issue(send, outcome)
        return Request(self._tracker, outcome, self)

    def _send_when_there_is_room(self, ticket: int, order: tuple[Any, ...]) -> None:
        deadline = time.monotonic() + self.timeout
        while not self.closed:
            if self._channel.try_send(ticket, *order):
                return
            self.check_server()
            if time.monotonic() > deadline:
                raise Timeout(f"The parameter server's queue has been full for {self.timeout:g} s. Is it stopped?")
            self._channel.wait_for_room()
        raise closed_error()

    def close(self) -> None:
        self._at_exit.cancel()
        if self.closed or self._tracker.inherited:
            return
        self.closed = True
        pending = self._tracker.pending
        try:
            for outcome in pending.copy().values():
                if outcome.result is AT_BARRIER:  # its parties may never come
                    self._tracker.withdraw(outcome)
            self._tracker.wait_until(lambda: not pending, self.timeout)
        finally:
            for outcome in pending.copy().values():
                self._tracker.withdraw(outcome)
            self._unlink()

    def __del__(self) -> None:
        if hasattr(self, "_at_exit"):
            self.close()


def _close_if_alive(reference: Callable[[], Connection | None]) -> None:
    if connection := reference():
        connection.close()

"""Gets through the parameter server, against direct lookups on the same table."""

import collections
import multiprocessing
import os
import secrets
import signal
from collections.abc import Callable
from typing import Any

import numpy as np

import ringtable as rt
from perf.harness import Report, elapsed, side_by_side

DIM, KEYS, BATCHES, IN_FLIGHT = 128, 500, 4000, 8
SIZES = [1_000_000, 2_000]  # rows; the smaller table stays in the cache, which favours direct lookups
METHOD = f"""\
A hashed table with rows of {4 * DIM} bytes, read in batches of {KEYS} uniform keys from Python. The client and
a server with one shard are two processes, each on a core of its own. The direct figure is `table.lookup(keys, out=)`
in the client's process, into one array that stays in its cache. Asynchronous gets keep {IN_FLIGHT} requests in flight.
"""


def serve(job: str, core: int) -> None:
    os.sched_setaffinity(0, [core])
    with rt.ParameterServer(job=job):
        signal.pause()


def pipelined(client: rt.ParameterClient, batches: Any, buffers: list[Any]) -> None:
    flying: collections.deque[rt.Request[Any]] = collections.deque()
    for number, keys in enumerate(batches):
        if len(flying) == len(buffers):
            flying.popleft().wait()
        flying.append(client.get_async("items", keys, out=buffers[number % len(buffers)]))
    rt.wait_all(flying)


def measure(client: rt.ParameterClient, rows: int) -> dict[str, float]:
    """Microseconds for each batch."""
    rng = np.random.default_rng(0)
    table = client.init_table("items", rows, DIM)
    keys = rng.integers(0, 1 << 63, rows)
    for part in np.array_split(keys, 100):
        client.fake_put("items", part)
    batches = list(rng.choice(keys, (BATCHES, KEYS)))
    buffers = [client.receive_buffer((KEYS, DIM)) for _ in range(IN_FLIGHT)]
    out = np.empty((KEYS, DIM), np.float32)
    pipelined(client, batches, buffers)
    np.testing.assert_array_equal(buffers[(BATCHES - 1) % IN_FLIGHT], table.lookup(batches[-1]))

    def one_by_one(call: Callable[[Any], object]) -> Callable[[], object]:
        return lambda: collections.deque(map(call, batches), maxlen=0)

    ways = {
        "Direct lookup": one_by_one(lambda keys: table.lookup(keys, out=out)),
        "In flight, into receive buffers": lambda: pipelined(client, batches, buffers),
        "In flight, into new arrays": lambda: pipelined(client, batches, [None] * IN_FLIGHT),
        "Blocking, into a receive buffer": one_by_one(lambda keys: client.get("items", keys, out=buffers[0])),
        "Blocking, into a new array": one_by_one(lambda keys: client.get("items", keys)),
    }
    seconds = side_by_side({name: lambda way=way: elapsed(way) for name, way in ways.items()})  # type: ignore[misc]
    table.drop()
    return {name: 1e6 * total / BATCHES for name, total in seconds.items()}


def main() -> None:
    job, cores = f"perf-{secrets.token_hex(6)}", sorted(os.sched_getaffinity(0))
    server = multiprocessing.get_context("spawn").Process(target=serve, args=(job, cores[-1]))
    with rt.Job(job):
        server.start()
        try:
            os.sched_setaffinity(0, cores[:1])
            with rt.ParameterClient(job=job, connect_timeout=30) as client:
                measured = {rows: measure(client, rows) for rows in SIZES}
        finally:
            server.kill()
            server.join()
    report = Report("client", "Parameter client", METHOD)
    for rows, times in measured.items():
        direct = times["Direct lookup"]
        lines = [[name, micros, KEYS / micros, direct / micros] for name, micros in times.items()]
        report.table(f"Gets from {rows:,} rows", ["", "µs a batch", "Million keys/s", "Rate over direct"], lines)
        ratio = direct / times["In flight, into receive buffers"]
        report.at_least(f"Client gets in flight against direct lookups, {rows:,} rows", ratio, 0.5)
    report.save()


if __name__ == "__main__":
    main()

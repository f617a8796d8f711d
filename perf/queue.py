"""rt.Queue against Pipe, faster-fifo and iceoryx2, with 64-byte messages between two processes."""

import ctypes
import functools
import multiprocessing
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import faster_fifo
import iceoryx2

import ringtable as rt
from perf.harness import Report, side_by_side

METHOD = """\
Two processes, each pinned to a core, pass 64-byte strings; every receiver ends with a `bytes` object. Throughput is
one way, and a round trip is one message there and one back. Pipe uses `send_bytes` and `recv_bytes`, and faster-fifo
is given identity functions in place of pickle. iceoryx2 uses publish-subscribe with a fixed payload and back
pressure, and its receiver polls without sleeping. Medians of 5 rounds.
"""
MESSAGE = bytes(range(64))
BATCH = 100
CAPACITY = 4096
SECONDS = 0.15
ICEORYX_PREFIX = f"perf{os.getpid()}_"
context = multiprocessing.get_context("fork")  # faster-fifo's queues can only be inherited
Ends = tuple[Callable[[Any], object], Callable[[], Any]]  # send, receive
Link = Callable[[int], Ends]  # opens side 0 or side 1


def ringtable_link(batched: bool = False) -> Link:
    queues = [rt.Queue(secrets.token_hex(8), capacity=CAPACITY, item_size=len(MESSAGE)) for _ in range(2)]
    if batched:
        return lambda side: (queues[side].put_many, functools.partial(queues[1 - side].get_many, BATCH))
    return lambda side: (queues[side].put, queues[1 - side].get)


def pipe_link() -> Link:
    pipes = [context.Pipe(duplex=False) for _ in range(2)]
    return lambda side: (pipes[side][1].send_bytes, pipes[1 - side][0].recv_bytes)


def fifo_link(batched: bool = False) -> Link:
    queues = [faster_fifo.Queue(CAPACITY * (len(MESSAGE) + 8), loads=bytes, dumps=bytes) for _ in range(2)]
    if batched:
        return lambda side: (
            queues[side].put_many,
            functools.partial(queues[1 - side].get_many, max_messages_to_get=BATCH),
        )
    return lambda side: (queues[side].put, queues[1 - side].get)


class Payload(ctypes.Structure):
    _fields_ = (("data", ctypes.c_uint8 * len(MESSAGE)),)


def iceoryx_link() -> Link:
    name = secrets.token_hex(8)

    def open_side(side: int) -> Ends:
        iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
        config = iceoryx2.config.default()
        config.global_cfg.prefix = iceoryx2.FileName.new(ICEORYX_PREFIX)
        node = iceoryx2.NodeBuilder.new().config(config).create(iceoryx2.ServiceType.Ipc)
        services = [
            node.service_builder(iceoryx2.ServiceName.new(f"{name}-{way}"))
            .publish_subscribe(Payload)
            .enable_safe_overflow(False)
            .subscriber_max_buffer_size(CAPACITY)
            .max_subscribers(1)
            .max_publishers(1)
            .open_or_create()
            for way in range(2)
        ]
        retry = iceoryx2.BackpressureStrategy.RetryUntilDelivered
        publisher = services[side].publisher_builder().backpressure_strategy(retry).create()
        subscriber = services[1 - side].subscriber_builder().create()

        def send(message: bytes) -> None:
            publisher.send_copy(Payload.from_buffer_copy(message))

        def receive() -> bytes:
            while (sample := subscriber.receive()) is None:
                pass
            return ctypes.string_at(sample.payload_ptr, len(MESSAGE))

        return send, receive

    return open_side


def stream(side: int, send: Any, receive: Any, count: int) -> None:
    if side == 0:
        for _ in range(count):
            send(MESSAGE)
        receive()
    else:
        for _ in range(count):
            last = receive()
        assert last == MESSAGE
        send(last)


def stream_batches(side: int, send: Any, receive: Any, count: int) -> None:
    batch = [MESSAGE] * BATCH
    if side == 0:
        for _ in range(count // BATCH):
            send(batch)
        receive()
    else:
        left = count // BATCH * BATCH
        while left:
            left -= len(last := receive())
        assert last[-1] == MESSAGE
        send([MESSAGE])


def ping_pong(side: int, send: Any, receive: Any, count: int) -> None:
    if side == 0:
        for _ in range(count):
            send(MESSAGE)
            last = receive()
        assert last == MESSAGE
    else:
        for _ in range(count):
            send(receive())


def seconds_per_message(link: Link, pattern: Callable[..., None], count: int) -> float:
    meet, result = context.Barrier(2), context.Value("d")
    cores = sorted(os.sched_getaffinity(0))

    def take_part(side: int) -> None:
        os.sched_setaffinity(0, [cores[-side]])
        ends = link(side)
        meet.wait(60)
        pattern(side, *ends, CAPACITY)
        start = time.perf_counter()
        pattern(side, *ends, count)
        if side == 0:
            result.value = (time.perf_counter() - start) / count
        meet.wait(60)

    processes = [context.Process(target=take_part, args=(side,), daemon=True) for side in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        if process.exitcode != 0:
            raise RuntimeError(f"A side of the benchmark ended with {process.exitcode}.")
    return float(result.value)


def compare(links: dict[str, Callable[[], Link]], pattern: Callable[..., None]) -> dict[str, float]:
    def measurer(make: Callable[[], Link]) -> Callable[[], float]:
        count = int(SECONDS / seconds_per_message(make(), pattern, 10 * BATCH)) // BATCH * BATCH + BATCH
        return lambda: seconds_per_message(make(), pattern, count)

    return side_by_side({name: measurer(make) for name, make in links.items()})


def lead_over_best_peer(times: dict[str, float]) -> float:
    return min(seconds for name, seconds in times.items() if name != "ringtable") / times["ringtable"]


def main() -> None:
    report = Report("queue", "Queues", METHOD)
    links = {"ringtable": ringtable_link, "Pipe": pipe_link, "faster-fifo": fifo_link, "iceoryx2": iceoryx_link}
    single, trips = compare(links, stream), compare(links, ping_pong)
    batched = compare(
        {name: functools.partial(links[name], True) for name in ("ringtable", "faster-fifo")}, stream_batches
    )
    report.table(
        "64-byte messages",
        ["", *links],
        [
            ["Thousand messages/s", *(1e-3 / single[name] for name in links)],
            [f"The same, {BATCH} at a time", *(1e-3 / batched[name] if name in batched else None for name in links)],
            ["Round trip, µs", *(1e6 * trips[name] for name in links)],
        ],
    )
    report.at_least("Queue throughput against the best peer", lead_over_best_peer(single), 5)
    report.at_least("Queue round trip against the best peer", lead_over_best_peer(trips), 5)
    report.at_least(f"Queue batches of {BATCH} against faster-fifo", lead_over_best_peer(batched), 10)
    report.save()
    for file in Path("/dev/shm").glob(f"{ICEORYX_PREFIX}*"):
        file.unlink()


if __name__ == "__main__":
    main()

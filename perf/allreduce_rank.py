"""One rank of one contender in the allreduce benchmark. It times what it is asked to, and sleeps in between.

This runs as a script in each MPI's own environment, so it imports only what its library needs.
"""

import functools
import os
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Client
from typing import Any, NamedTuple

import numpy as np


class Library(NamedTuple):
    version: str
    rank: int
    size: int
    barrier: Callable[[], object]
    bind: Callable[[Any], Callable[[], object]]  # makes the call that sums an array in place
    shared_zeros: Callable[[int, str], Any] = np.zeros


def pin(rank: int) -> None:
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cpus[rank % len(cpus)]])


def mpi(_address: str) -> Library:
    pin(int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]))
    os.environ.setdefault("MPI4PY_RC_THREAD_LEVEL", "single")
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    version = ".".join(map(str, MPI.get_vendor()[1]))
    return Library(
        version, world.rank, world.size, world.Barrier, lambda x: functools.partial(world.Allreduce, MPI.IN_PLACE, x)
    )


def gloo(address: str) -> Library:
    import torch
    import torch.distributed as dist

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", store=dist.FileStore(f"{address}.store", size), rank=rank, world_size=size)
    return Library(
        torch.__version__, rank, size, dist.barrier, lambda x: functools.partial(dist.all_reduce, torch.from_numpy(x))
    )


def ringtable(_address: str) -> Library:
    import ringtable as rt

    group = rt.init()
    return Library(
        "", group.rank, group.size, group.barrier, lambda x: functools.partial(group.allreduce, x), group.zeros
    )


def serve(library: Library, address: str) -> None:
    @functools.cache
    def prepare(way: str, count: int) -> Callable[[], object]:
        x = (library.shared_zeros if way == "buffer" else np.zeros)(count, "float32")
        x[:] = library.rank + 1
        if way == "memcpy":
            return functools.partial(np.copyto, np.empty_like(x), x)
        if way == "in place":
            return functools.partial(np.negative, x, x)
        call = functools.partial(library.bind(x), algorithm="ring") if way == "ring" else library.bind(x)
        call()
        if (x != library.size * (library.size + 1) // 2).any():
            raise RuntimeError(f"The sum of {count} elements is wrong.")
        return call

    with Client(address) as benchmark:
        benchmark.send(library.version)
        while request := benchmark.recv():
            way, count, calls = request
            call = prepare(way, count)
            library.barrier()
            for _ in range(1 + calls // 8):
                call()
            library.barrier()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            benchmark.send((time.perf_counter() - start) / calls)


if __name__ == "__main__":
    serve({"mpi": mpi, "gloo": gloo, "ringtable": ringtable}[sys.argv[1]](sys.argv[2]), sys.argv[2])

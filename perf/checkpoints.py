"""Saving and loading against plain file writes and reads of as many bytes, and the memory that they take."""

import multiprocessing
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import ringtable as rt
from perf.harness import Report, elapsed, side_by_side

MIB = 1 << 20
DIM, BLOCK_BYTES = 64, 16 * MIB
CASES = [("fixed", 200), ("hashed", 200), ("fixed", 2048), ("hashed", 2048)]
METHOD = """
One float32 table of dim 64 with Adagrad, in a folder under `TMPDIR`. The plain write sends one 16 MiB buffer to one new
file again and again, then calls `fsync`. The plain read is `numpy.fromfile`, which like a load ends with the bytes in
new memory; a read that throws its bytes away is shown too. Before every read and load, the files are dropped from the
kernel's cache, and before every measurement enough free memory is touched, since a virtual machine's idle pages are
slow at first. The peers use one thread, and ringtable uses four.

A load verifies checksums and makes the table, as after a crash. A load in place reads everything twice, because it must
verify all files before it changes a row. Extra memory is the peak rise of the process's private resident memory.

On a disk this fast, a load is bound by what the plain read does not do: reserving the table before the first row (about
a fifth of the time), checksums, a second copy into the rows, and for a hashed table one thread's inserts.
"""


def make_table(keys: str, mib: int) -> rt.Table:
    rows = mib * MIB // (2 * 4 * DIM + 8 * (keys == "hashed"))
    table = rt.Table(rt.TableConfig(rows if keys == "fixed" else None, DIM, name="t", optimizer=rt.optim.Adagrad()))
    grads = np.random.default_rng(0).standard_normal((1 << 14, DIM), np.float32)
    for start in range(0, rows, len(grads)):
        ids = np.arange(start, min(start + len(grads), rows))
        table.update(ids if keys == "fixed" else ids * 1_000_003, grads[: len(ids)])
    return table


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def wake_memory(nbytes: int) -> None:
    """A virtual machine hands idle pages back to its host, and whoever touched them next would pay for that."""
    np.ones(nbytes + 256 * MIB, np.uint8)


def timed_from_disk(folder: Path, work: Callable[[], object]) -> float:
    for path in files_in(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    wake_memory(2 * sum(path.stat().st_size for path in files_in(folder)))  # the cache, and the result
    start = time.perf_counter()
    _result = work()  # freed after the clock stops
    return time.perf_counter() - start


def timed_afresh(folder: Path, work: Callable[[], object], nbytes: int) -> float:
    for path in files_in(folder):
        path.unlink()
    os.sync()
    wake_memory(nbytes)
    return elapsed(work)


def private_bytes() -> int:
    resident, shared = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def extra_private_bytes(work: Callable[[], object]) -> int:
    samples, done = [private_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(private_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    work()
    done.set()
    watcher.join()
    return max(samples) - samples[0]


def measure(keys: str, mib: int, root: Path) -> tuple[dict[str, float], float]:
    """The speed of each contender in GB/s, and the extra memory in MiB."""
    table, ours, plain = make_table(keys, mib), root / "ours", root / "plain"
    block = np.random.default_rng(0).integers(0, 256, BLOCK_BYTES, np.uint8)
    plain.mkdir()

    def save() -> None:
        rt.save(ours, [table], keep=None)

    def load() -> float:
        with rt.Job(f"{table.job}-copy") as job:
            return timed_from_disk(ours, lambda: rt.load(ours, job=job))

    def write() -> None:
        with (plain / "file").open("wb", buffering=0) as file:
            for start in range(0, nbytes, BLOCK_BYTES):
                file.write(block.data[: nbytes - start])
            os.fsync(file.fileno())

    def discard() -> None:
        with (plain / "file").open("rb", buffering=0) as file:
            while file.readinto(block.data):
                pass

    with rt.Job(f"{table.job}-copy") as job:
        extra = extra_private_bytes(lambda: (save(), rt.load(ours, job=job), rt.load(ours)))
    nbytes = sum(path.stat().st_size for path in files_in(ours))
    contenders = {
        "save": lambda: timed_afresh(ours, save, nbytes),
        "write": lambda: timed_afresh(plain, write, nbytes),
        "load": load,
        "read": lambda: timed_from_disk(plain, lambda: np.fromfile(plain / "file", np.uint8)),
        "in place": lambda: timed_from_disk(ours, lambda: rt.load(ours)),
        "discard": lambda: timed_from_disk(plain, discard),
    }
    seconds = side_by_side(contenders, rounds=7 if mib < 1000 else 3)
    table.drop()
    return {name: nbytes / 1e9 / taken for name, taken in seconds.items()}, extra / MIB


def measure_in_new_process(keys: str, mib: int) -> tuple[dict[str, float], float]:
    """Memory that an earlier case has freed would hide what this one takes."""
    with tempfile.TemporaryDirectory() as root, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, keys, mib, Path(root)).result()


def main() -> None:
    report, rows = Report("checkpoints", "Checkpoints", METHOD), []
    for keys, mib in [(sys.argv[1], int(sys.argv[2]))] if sys.argv[1:] else CASES:
        speeds, extra = measure_in_new_process(keys, mib)
        label = f"{keys} table of {mib} MiB" if mib < 1024 else f"{keys} table of {mib // 1024} GiB"
        report.at_least(f"Save a {label}, against a plain write with fsync", speeds["save"] / speeds["write"], 0.7)
        report.at_least(f"Load a {label}, against a plain read", speeds["load"] / speeds["read"], 0.7)
        rows.append([label, *speeds.values(), extra])
    report.at_most("Extra memory of any save or load", max(row[-1] for row in rows), 256, " MiB")
    columns = ["", "Save", "Plain write", "Load", "Plain read", "Load in place", "Read and discard", "Extra MiB"]
    report.table("Speed in GB/s", columns, rows)
    report.save()


if __name__ == "__main__":
    main()

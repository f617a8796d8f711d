"""A training step with its next lookup in flight, against the same step without."""

import functools
import itertools
import os
from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits

import ringtable as rt
from perf.harness import Report, elapsed, side_by_side

METHOD = """\
One process with one BLAS thread and one table thread, and a spare core. A step looks up 2,048 × 26 uniform ids in a
table of 8M rows and dim 16, runs one dense layer of width 32 forward and backward in NumPy, and updates the table with
row-wise Adagrad. A lookup in flight is issued before the dense layer, so it misses this step's update. The gain is at
most the lookup's share of the step, less the cost of reading its result from another core's cache. 100 distinct
batches; medians of 15 rounds of 20 steps.
"""
ROWS, DIM, FIELDS, BATCH, WIDTH = 8_000_000, 16, 26, 2048, 32
rng = np.random.default_rng(0)
LAYER = rng.standard_normal((FIELDS * DIM, WIDTH), "float32") / 100


def gradients(rows: np.ndarray) -> np.ndarray:
    return (np.tanh(rows.reshape(BATCH, -1) @ LAYER) @ LAYER.T).reshape(rows.shape)


def blocking(table: rt.Table, batches: np.ndarray) -> None:
    for ids in batches:
        table.update(ids, gradients(table.lookup(ids)))


def overlapped(table: rt.Table, batches: np.ndarray, *, updates_too: bool = False) -> None:
    update = table.update_async if updates_too else table.update
    ahead = table.lookup_async(batches[0])
    for step, ids in enumerate(batches, 1):
        rows = ahead.wait()
        if step < len(batches):
            ahead = table.lookup_async(batches[step])
        last = update(ids, gradients(rows))
    if last:
        last.wait()


LOOPS = {
    "Blocking": blocking,
    "Next lookup in flight": overlapped,
    "Update in flight too": functools.partial(overlapped, updates_too=True),
}


def milliseconds_a_step(hashed: bool) -> dict[str, float]:
    table = rt.Table(rt.TableConfig(None if hashed else ROWS, DIM, name="items", optimizer=rt.optim.RowwiseAdagrad()))
    for ids in np.arange(ROWS).reshape(100, -1):
        table.put(ids, table.lookup(ids))
    rounds = itertools.cycle(rng.integers(0, ROWS, (5, 20, BATCH, FIELDS)))

    def measure(loop: Callable[[rt.Table, np.ndarray], None]) -> float:
        batches = next(rounds)
        return 1e3 * elapsed(lambda: loop(table, batches)) / len(batches)

    times = side_by_side({name: functools.partial(measure, loop) for name, loop in LOOPS.items()}, 15)
    table.drop()
    return times


def main() -> None:
    os.environ["RINGTABLE_THREADS"] = "1"
    report = Report("overlap", "Overlap", METHOD)
    with threadpool_limits(1):
        results = {"Fixed": milliseconds_a_step(False), "Hashed": milliseconds_a_step(True)}
    report.table("Milliseconds a step", ["Table", *LOOPS], [[kind, *times.values()] for kind, times in results.items()])
    for kind, times in results.items():
        gain = times["Blocking"] / times["Next lookup in flight"]
        report.at_least(f"{kind} table: a step with its next lookup in flight, against without", gain, 1)
    report.save()


if __name__ == "__main__":
    main()

"""A training step with its next lookup in flight, against the same step without."""

import os

import numpy as np
from threadpoolctl import threadpool_limits

import ringtable as rt
from perf.harness import Report, elapsed, side_by_side

METHOD = """\
One process with one BLAS thread and one table thread, and a spare core. A step looks up 2,048 × 26 uniform ids in a
table of 4M rows and dim 16, runs one dense layer of width 64 forward and backward in NumPy, and updates the table with
row-wise Adagrad. With overlap, the next step's `lookup_async` is issued before the dense layer, so it misses this
step's update. 100 distinct batches; medians of 7 rounds.
"""
ROWS, DIM, FIELDS, BATCH, WIDTH, STEPS = 4_000_000, 16, 26, 2048, 64, 100


def main() -> None:
    report = Report("overlap", "Overlap", METHOD)
    rng = np.random.default_rng(0)
    table = rt.Table(rt.TableConfig(ROWS, DIM, name="items", optimizer=rt.optim.RowwiseAdagrad()))
    batches = rng.integers(0, ROWS, (STEPS + 1, BATCH, FIELDS))
    layer = rng.standard_normal((FIELDS * DIM, WIDTH), "float32") / 100

    def gradients(rows: np.ndarray) -> np.ndarray:
        return (np.tanh(rows.reshape(BATCH, -1) @ layer) @ layer.T).reshape(rows.shape)

    def blocking() -> None:
        for step in range(STEPS):
            table.update(batches[step], gradients(table.lookup(batches[step])))

    def overlapped() -> None:
        ahead = table.lookup_async(batches[0])
        for step in range(STEPS):
            rows = ahead.wait()
            ahead = table.lookup_async(batches[step + 1])
            table.update(batches[step], gradients(rows))
        ahead.wait()

    with threadpool_limits(1):
        times = side_by_side({"Blocking": lambda: elapsed(blocking), "Overlapped": lambda: elapsed(overlapped)}, 7)
    report.table("Milliseconds a step", list(times), [[1e3 * seconds / STEPS for seconds in times.values()]])
    report.at_least(
        "A step with its next lookup in flight, against without", times["Blocking"] / times["Overlapped"], 1
    )
    report.save()


if __name__ == "__main__":
    os.environ["RINGTABLE_THREADS"] = "1"
    main()

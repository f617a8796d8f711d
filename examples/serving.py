"""Recommend from a table while another process is still training it, and while it grows.

The server is an ordinary process that knows only the names of the job and the table. Its read-only handle sees every
update at once, never sees half a row, and cannot slow the trainer down.
"""

import multiprocessing
import os
import time

import numpy as np

import ringtable as rt

GENRES, ITEMS, DIM, STEPS, BATCH = 10, 20_000, 16, 400, 1024


def train(job):
    """Pull together items that are watched together, which are those of one genre. New items keep arriving."""
    optimizer = rt.optim.Adagrad(lr=0.5)
    items = rt.Table(rt.TableConfig(None, DIM, name="items", optimizer=optimizer), job=job)
    rng = np.random.default_rng(0)
    for step in range(STEPS):
        catalogue = ITEMS * (step + 1) // STEPS // GENRES
        pairs = rng.integers(0, catalogue, (BATCH, 2)) * GENRES + rng.integers(0, GENRES, (BATCH, 1))
        pairs[BATCH // 4 :, 1] = rng.integers(0, catalogue * GENRES, BATCH - BATCH // 4)
        together = pairs[:, 0] % GENRES == pairs[:, 1] % GENRES
        vectors = items.lookup(pairs)
        error = 1 / (1 + np.exp(-(vectors[:, 0] * vectors[:, 1]).sum(axis=1))) - together
        items.update(pairs, error[:, None, None] * vectors[:, ::-1])
        time.sleep(0.002)  # stands for the rest of a model


def serve(job):
    items = rt.Table.attach("items", job=job, readonly=True, timeout=30)
    while True:
        version = items.version
        ids, _ = items.top_k(items.lookup([3]), 10)
        alike = np.count_nonzero(ids % GENRES == 3)
        print(f"step {version:3}: {len(items):6,} items; {alike:2} of the 10 best matches for item 3 share its genre")
        if version == STEPS:
            return
        time.sleep(0.15)


if __name__ == "__main__":
    # Holding the job keeps the table after the trainer ends. `ringtable run --job NAME` holds it in the same way.
    with rt.Job(f"serving-example-{os.getpid()}") as job:
        server = multiprocessing.get_context("spawn").Process(target=serve, args=(job.name,), daemon=True)
        server.start()
        train(job)
        server.join()
    raise SystemExit(server.exitcode)

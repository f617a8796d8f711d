"""Every push here moves all the values of a row by the same amount, so a row that is torn or lacks a push shows."""

import itertools
import time

import numpy as np
import pytest

import ringtable as rt
from ringtable.tables.downpour import Server, Worker
from tests import support

pytestmark = pytest.mark.usefixtures("job")


def counting_worker(dim, dense_size, **settings):
    server = Server()
    # So large an initial_g2sum makes every step 1.
    settings |= {"lr": 1, "initial_g2sum": 1e30, "initial_range": 0, "weight_bounds": (-1e9, 1e9)}
    sparse = server.add_sparse_table(0, embedx_dim=dim, embedx_threshold=0, **settings)
    dense = server.add_dense_table(1, rule="naive", lr=1, params={"w": np.zeros(dense_size)})
    worker = Worker(server, window=4)
    worker.add_sparse_table(0, slots=["key"])
    worker.add_dense_table(1)
    return worker, sparse, dense


def push_ones(worker, batches):
    with worker:
        grads = {name: np.full_like(value, -1) for name, value in worker.pull({"key": batches[0]}).items()}
        for keys in batches:
            worker.push({"key": keys}, grads, np.ones(len(keys)))


def push_for_ever(worker, keys):
    while True:
        push_ones(worker, [keys] * 1000)


def assert_whole(rows):
    """A key's first push only makes its x."""
    for key, row in rows.items():
        shows = row[3]
        assert row[:7].tolist() == [0, 0, 2 * shows, shows, shows, shows, shows], key
        assert len(row) > 7 and (row[7:] == shows - 1).all(), key


def test_no_push_is_lost_while_the_table_grows_and_is_shrunk(children):
    worker, sparse, dense = counting_worker(3, 70_000, show_click_decay_rate=1)
    rng = np.random.default_rng(0)
    batches = 1 + np.where(rng.random((3, 300, 200)) < 0.5, 0, rng.integers(0, 6000, (3, 300, 200)))
    workers = [children.start(push_ones, worker, own) for own in batches]
    support.eventually(lambda: sparse.shrink() == 0 and not any(process.is_alive() for process in workers))
    children.join(*workers)
    keys, counts = np.unique(batches, return_counts=True)
    np.testing.assert_array_equal(sparse.keys(), keys)
    np.testing.assert_array_equal(sparse.pull(keys)[:, 0], counts)
    assert_whole(sparse.rows())
    assert (dense.pull()["w"] == 900).all() and sparse.version == dense.version == 900


@pytest.mark.parametrize(("dim", "keys", "dense_size"), [(4000, 50, 1), (1, 1, 300_000)], ids=["sparse", "dense"])
def test_a_killed_worker_tears_nothing_and_blocks_nobody(children, dim, keys, dense_size):
    worker, sparse, dense = counting_worker(dim, dense_size)
    keys, rng = np.arange(1, keys + 1), np.random.default_rng(0)
    for _ in range(20):
        target = dense.version + 3
        victim = children.start(push_for_ever, worker, keys)
        support.eventually(lambda target=target: dense.version >= target)
        for _ in range(rng.integers(1, 20)):
            assert np.ptp(dense.pull()["w"]) == 0 and not np.ptp(sparse.pull(keys)[:, 3:], axis=1).any()
        time.sleep(rng.random() / 1000)
        victim.kill()
        victim.join(support.DEADLINE)
        assert_whole(sparse.rows())
        shows, weights = sparse.pull(keys)[:, 0], dense.pull()["w"]
        push_ones(worker, [keys])
        assert_whole(sparse.rows())
        assert (sparse.pull(keys)[:, 0] == shows + 1).all() and (dense.pull()["w"] == weights[0] + 1).all()


def test_a_save_never_splits_a_workers_push(children, job, tmp_path):
    worker, sparse, dense = counting_worker(2, 70_000)
    keys = np.arange(1, 2000)
    children.start(push_for_ever, worker, keys)
    with rt.Job(job + "-copy") as other:
        seen = 0
        for delta in itertools.islice(itertools.cycle([False, True]), 6):
            support.eventually(lambda seen=seen: dense.version > seen)
            rt.save(tmp_path, [sparse, dense], delta=delta)
            tables, _ = rt.load(tmp_path, job=other)
            seen = tables[dense.name].version
            assert {*tables[sparse.name].pull(keys)[:, 0], *np.unique(tables[dense.name].pull()["w"])} == {seen}


def test_deltas_beside_running_workers_miss_no_change(children, tmp_path):
    worker, sparse, _ = counting_worker(1, 1)
    batches = np.arange(1, 40_001).reshape(2, -1, 20)
    workers = [children.start(push_ones, worker, own) for own in batches]
    saved = []

    def save():
        ended = not any(process.is_alive() for process in workers)
        saved.append(sparse.save(tmp_path / str(len(saved)), mode="delta"))
        return ended

    support.eventually(save)
    children.join(*workers)
    np.testing.assert_array_equal(np.sort(np.concatenate(saved)), batches.reshape(-1))

import os

import numpy as np
import pytest

import ringtable as rt
from tests import support
from tests.downpour import reference
from tests.downpour.reference import golden

pytestmark = pytest.mark.usefixtures("job")


def dense_table(params, **settings):
    return rt.downpour.Server().add_dense_table(1, params=params, **settings)


def named(vector):
    return {"w": np.reshape(vector[3:], (4, 5)), "b": vector[:3]}


def replay(rank, job, table, steps, tolerance):
    group = rt.init(rank=rank, size=len(steps[0]["grads"]), job=job, timeout=30)
    for step in steps:
        table.push(named(step["grads"][rank]), group=group)
        pulled = table.pull()
        np.testing.assert_allclose([*pulled["b"], *pulled["w"].flat], step["expected"], **tolerance)


@golden("paddle_dense_table")
def test_the_table_matches_paddle(case, tolerance, job, children):
    table = dense_table(
        named(case["initial"]), rule={"adam_d2sum": "adam", "sgd": "naive"}[case["rule"]], **case["hyper"]
    )
    ranks = range(len(case["steps"][0]["grads"]))
    children.join(*[children.start(replay, rank, job, table, case["steps"], tolerance) for rank in ranks])
    assert table.version == len(case["steps"])


def test_a_large_table_with_parameters_of_any_shape_follows_the_rule():
    rng = np.random.default_rng(0)
    first, *pushes = rng.normal(size=(4, 140_003)).astype(np.float32)

    def cut(vector):
        return {"a": vector[:70_000].reshape(-1, 7), "b": vector[70_000], "c": vector[70_001:], "empty": vector[:0]}

    table = dense_table(cut(first), lr=0.1, mom_decay_rate=0.5)
    for grads in pushes:
        table.push(cut(grads))
    for name, expected in cut(reference.adam(table.config, first, pushes)).items():
        np.testing.assert_allclose(table.pull()[name], np.float32(expected), rtol=1e-5, atol=1e-6, strict=True)


def test_a_push_reads_no_memory_that_has_been_freed():
    code = """
        import numpy as np, ringtable as rt
        server = rt.downpour.Server()
        dense = server.add_dense_table(1, rule="naive", lr=1, params={"w": np.zeros(5000)})
        sparse = server.add_sparse_table(0, embedx_dim=1)
        worker = rt.downpour.Worker(server, window=2)
        worker.add_sparse_table(0, slots=["key"])
        worker.add_dense_table(1)
        dense.push({"w": np.ones(5000)})
        sparse.push([1] * 5000, np.ones((5000, 5)))
        with worker:
            worker.push({"key": [1] * 5000}, {"key": np.ones((5000, 2)), "w": np.ones(5000)}, [1] * 5000)
        print(np.unique(dense.pull()["w"]), sparse.keys(), sparse.pull(1)[0])
    """
    result = support.run_python(code, env={**os.environ, "MALLOC_PERTURB_": "65"})  # glibc overwrites what is freed
    assert (result.stdout, result.stderr) == ("[-2.] [1] 10000.0\n", "")


def test_embedding_parameters_are_left_out_and_the_rest_sorted():
    table = dense_table({"w": np.ones(2), "user_embedding.w_0": np.ones((9, 9)), "b": np.ones(1)}, rule="naive", lr=1)
    table.push({"w": [1, 2], "b": [3], "user_embedding.w_0": None})
    assert [(name, value.tolist()) for name, value in table.pull().items()] == [("b", [-2]), ("w", [0, -1])]
    assert table.config.fea_dim == 3
    with pytest.raises(ValueError, match="'embedding' in its name"):
        dense_table({"embedding": np.ones(2)})


def test_put_keeps_the_optimizers_state():
    table, grads = dense_table({"w": np.zeros(1)}, lr=1), np.array([[1.0], [-3.0]])
    table.push({"w": grads[0]})
    table.put({"w": [5]})
    table.push({"w": grads[1]})
    last_step = reference.adam(table.config, np.zeros(1), grads) - reference.adam(table.config, np.zeros(1), grads[:1])
    assert table.pull()["w"] == pytest.approx(5 + last_step)


@pytest.mark.parametrize(
    ("grads", "error", "words"),
    [
        ({"b": [1]}, ValueError, "gradient of 'w' is missing"),
        ({"b": [1], "w": [1, 1], "v": [1]}, ValueError, "no parameter 'v'"),
        ({"b": [1], "w": [1]}, ValueError, r"shape \(2,\), not \(1,\)"),
        ({"b": [1], "w": [1, np.inf]}, FloatingPointError, r"'w' has inf at \[1\]"),
        (np.ones(3), TypeError, "dict of arrays"),
    ],
)
def test_bad_gradients_are_named_and_nothing_is_written(grads, error, words):
    table = dense_table({"b": np.zeros(1), "w": np.zeros(2)})
    with pytest.raises(error, match=words):
        table.push(grads)
    assert not any(value.any() for value in table.pull().values())


def disagree(rank, job, tables, foreign):
    group = rt.init(rank=rank, size=2, job=job, timeout=30)
    with pytest.raises((rt.CollectiveMismatch, FloatingPointError)[rank], match="has nan"):
        tables[0].push({"w": [(1, np.nan)[rank]]}, group=group)
    with pytest.raises(rt.CollectiveMismatch):
        tables[rank].push({"w": [1]}, group=group)
    with pytest.raises(ValueError, match="belongs to job"):
        foreign.push({"w": [1]}, group=group)
    tables[0].push({"w": [2 + 2 * rank]}, group=group)
    own = rt.downpour.Server(job=job).add_dense_table(1, params={"w": [0]}, rule="naive", lr=1)
    own.push({"w": [2 + 2 * rank]}, group=group)
    assert own.pull()["w"] == -3


def test_a_round_that_one_rank_spoils_changes_nothing_and_each_copy_of_a_table_steps_once(job, children):
    server = rt.downpour.Server()
    tables = [server.add_dense_table(number, params={"w": [0]}, rule="naive", lr=1) for number in (1, 2)]
    with rt.Job(job + "-other") as other:
        foreign = rt.downpour.Server(job=other).add_dense_table(1, params={"w": [0]})
        children.join(*[children.start(disagree, rank, job, tables, foreign) for rank in range(2)])
    assert [table.pull()["w"] for table in tables] == [-3, 0]

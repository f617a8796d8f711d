import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ringtable as rt
from ringtable import _native
from tests.support import GOLDEN
from tests.tables.reference import OPTIMIZERS, Reference, make, pooling_matrix, state_of, threads

pytestmark = pytest.mark.usefixtures("job")
DIMS = [1, 3, 16, 17, 32, 64, 100, 128]
TORCH_SLOTS = {"sum": "accumulators", "exp_avg": "momenta", "exp_avg_sq": "velocities"}


def golden_cases():
    for source in ("tf", "torch"):
        vectors = json.loads((GOLDEN / f"{source}_optimizers.json").read_text())
        tolerance = {"rtol": vectors["rtol"], "atol": vectors["atol"]}
        yield from (pytest.param(case, tolerance, id=f"{source}-{case['name']}") for case in vectors["cases"])


def golden_optimizer(case):
    options = {**case["hyper"], "use_gradient_accumulation": case["duplicates"] == "sum"}
    if "eps" in options:
        options["epsilon"] = options.pop("eps")
    if case["optimizer"] == "sparse_adam":
        options["beta_1"], options["beta_2"] = options.pop("betas")
        return rt.optim.Adam(**options, bias_correction=True, sum_inside_sqrt=False)
    kinds = {name.lower(): getattr(rt.optim, name) for name in rt.optim.__all__}
    return kinds[case["optimizer"].replace("_", "")](**options)


@pytest.mark.parametrize("hashed", [False, True])
@pytest.mark.parametrize(("case", "tolerance"), list(golden_cases()))
def test_steps_match_tensorflow_and_torch(case, tolerance, hashed):
    first = np.array(case["initial"]["parameters"])
    ids = np.arange(len(first))
    table = make(None if hashed else len(first), first.shape[1], golden_optimizer(case))
    table.put(ids, first)
    for step in case["steps"]:
        table.update(step["ids"], step["grads"], lr=step["learning_rate"])
        actual = {"parameters": table.lookup(ids), **table.slots(ids)}
        for name, expected in step["expected"].items():
            np.testing.assert_allclose(actual[TORCH_SLOTS.get(name, name)], expected, **tolerance)


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS, rt.optim.Adam(lr=0.1, epsilon=0.01, lazy_adam=False)], ids=repr)
@settings(max_examples=12)
@given(
    dim=st.sampled_from(DIMS),
    hashed=st.booleans(),
    combiner=st.sampled_from(["sum", "mean", "sqrtn", None]),
    weighted=st.booleans(),
    seed=st.integers(0, 2**32 - 1),
)
def test_lookups_and_updates_match_numpy(optimizer, dim, hashed, combiner, weighted, seed):
    rng, rows = np.random.default_rng(seed), np.arange(12)
    table = make(None if hashed and getattr(optimizer, "lazy_adam", True) else len(rows), dim, optimizer)
    reference = Reference(optimizer, table.lookup(rows))
    for lr in (None, 0.05, None):
        offsets = np.cumsum([0, *rng.integers(0, 4, rng.integers(0, 8))])
        ids = rng.integers(0, len(rows), offsets[-1])
        if combiner:
            bags = {"weights": rng.integers(0, 4, len(ids)) / 2 if weighted else None, "combiner": combiner}
            matrix = pooling_matrix(len(ids), offsets, **bags)
            np.testing.assert_allclose(table.pooled(ids, offsets, **bags), matrix @ reference.w[ids], atol=1e-4)
            grads = rng.integers(-8, 9, (len(matrix), dim)) / 4
            table.update_pooled(ids, offsets, grads, lr=lr, **bags)
            reference.update(ids.tolist(), matrix.T @ grads, lr)
        else:
            grads = rng.integers(-8, 9, (len(ids), dim)) / 4
            table.update(ids, grads, lr=lr)
            reference.update(ids.tolist(), grads, lr)
        np.testing.assert_allclose(table.lookup(rows), reference.w, rtol=1e-4, atol=1e-4)
    assert table.version == 3
    slots = table.slots(rows)
    assert slots.keys() == reference.slots().keys()
    for name, expected in reference.slots().items():
        np.testing.assert_allclose(slots[name], expected, rtol=1e-4, atol=1e-4)
    table.drop()


@pytest.mark.parametrize("keys", [np.arange(5000) << 40, np.arange(5000) * 4096, np.arange(5000) - 2500])
def test_many_repeats_of_patterned_keys_are_summed_once(keys):
    table = make(None, 1, rt.optim.Adagrad(lr=1, initial_accumulator_value=1))
    chosen = np.random.default_rng(0).integers(0, len(keys), 30_000)
    table.update(keys[chosen], np.ones((len(chosen), 1)))
    np.testing.assert_array_equal(table.slots(keys)["accumulators"][:, 0], 1 + np.bincount(chosen) ** 2)


def trained_state(rows, dim, optimizer, count=200, **options):
    rng = np.random.default_rng(0)
    table = make(rows, dim, optimizer, name="same", **options)
    offsets = np.arange(0, count + 1, 5)
    for _ in range(2):
        ids, weights = rng.integers(0, count // 2, count), rng.random(count)
        pooled = table.pooled(ids, offsets, weights=weights, combiner="sqrtn")
        table.update_pooled(ids, offsets, pooled + rng.standard_normal(pooled.shape), weights=weights)
    table.drop()
    return state_of(table)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_every_instruction_set_gives_the_same_bits(dtype):
    initializers = [rt.initializers.TruncatedNormal(), rt.initializers.Normal(), rt.initializers.Uniform()]
    best, results = _native.active_isa(), []
    try:
        for isa in _native.Isa:
            _native.set_isa(isa)
            results.append(
                [
                    trained_state((100, None)[i % 2], dim, optimizer, dtype=dtype, initializer=initializers[i % 3])
                    for i, optimizer in enumerate(OPTIMIZERS)
                    for dim in (DIMS if dtype == "float32" else [3, 41])
                ]
            )
    finally:
        _native.set_isa(best)
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("rows", [30_000, None])
def test_threads_do_not_change_the_bits(rows):
    results = []
    for count in (1, 3):
        with threads(count):
            results.append(trained_state(rows, 32, rt.optim.Adagrad(), count=60_000))
    assert results[0] == results[1]


@pytest.mark.parametrize(("dtype", "first"), [("float16", 1.0), ("bfloat16", -1.0), ("float16", 2.0**-20)])
def test_steps_too_small_for_sixteen_bits_count_on_average(dtype, first):
    table = make(2000, 9, rt.optim.SGD(lr=1), dtype=dtype, initializer=rt.initializers.Constant(first))
    ids = np.arange(2000)
    stored = np.dtype(dtype).type(first)
    gap = float(np.nextafter(stored, stored + stored)) - first
    table.update(ids, np.full((2000, 9), -gap / 8))
    rows = table.lookup(ids)
    assert set(rows.flat) == {first, first + gap}
    assert (rows != first).mean() == pytest.approx(1 / 8, abs=0.01)
    table.update(ids, np.full((2000, 9), -gap / 8))
    assert (table.lookup(ids) == first + 2 * gap).mean() == pytest.approx(1 / 64, abs=0.005)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bit_rows_round_puts_to_nearest_and_never_overflow(dtype):
    table = make(None, 21, rt.optim.SGD(lr=1), dtype=dtype)
    values = np.random.default_rng(0).standard_normal((50, 21), np.float32) * np.logspace(-8, 4, 21, dtype=np.float32)
    table.put(range(50), values)
    np.testing.assert_array_equal(table.lookup(range(50)), values.astype(dtype).astype(np.float32), strict=True)
    with pytest.raises(ValueError, match="too large"):
        table.put([0], np.full((1, 21), 3.4e38))
    table.update([0], np.full((1, 21), -3.4e38))
    assert (table.lookup([0]) == float(ml_dtypes.finfo(dtype).max)).all()

import functools
import random
import time
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringtable import _native
from tests.collectives.pool import MOST_RANKS, TINY_STAGE, run

FLOATS = [np.dtype(name) for name in ("float16", ml_dtypes.bfloat16, "float32", "float64")]
DTYPES = [*FLOATS, np.dtype("int32"), np.dtype("int64")]
UFUNCS = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}
HOMES = ["private", "buffer", "offset in a buffer", "strided", "reversed", "unaligned"]


def in_rank_order(inputs, op):
    wide = inputs.astype(np.float32) if inputs.itemsize == 2 else inputs
    with np.errstate(all="ignore"):
        result = functools.reduce(UFUNCS[op], wide)
        return (result / len(inputs) if op == "mean" else result).astype(inputs.dtype)


def assert_same_bits(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert got.tobytes() == want.tobytes(), f"{got} is not {want}"


def place(group, values, home):
    """A copy of `values` in one kind of memory. Every rank makes the buffer, whether it uses it or not."""
    count, dtype = len(values), values.dtype
    buffer = group.empty(count + group.size, dtype)
    array = {
        "private": np.empty_like(values),
        "buffer": buffer[:count],
        "offset in a buffer": buffer[group.rank :][:count],
        "strided": np.empty((count, 3), dtype)[:, 1],
        "reversed": buffer[::-1][:count],
        "unaligned": np.empty(values.nbytes + 1, np.uint8)[1:].view(dtype),
    }[home]
    array[...] = values
    return array


def reduce_from(group, inputs, op, algorithm, homes, out_home):
    x = place(group, inputs[group.rank], homes[group.rank % len(homes)])
    out = out_home and place(group, np.zeros_like(x), out_home)
    time.sleep(random.random() / 2000)
    result = group.allreduce(x, op=op, out=out, algorithm=algorithm)
    assert result is (x if out is None else out)
    if out is not None:
        assert_same_bits(x, inputs[group.rank])
    return result.copy()


@settings(max_examples=200)
@given(
    ranks=st.integers(1, MOST_RANKS),
    length=st.integers(0, 20) | st.integers(100, 1500),
    dtype=st.sampled_from(DTYPES),
    op=st.sampled_from(list(UFUNCS)),
    algorithm=st.sampled_from(["auto", "ring", "direct"]),
    homes=st.lists(st.sampled_from(HOMES), min_size=1, max_size=2),
    out_home=st.none() | st.sampled_from(HOMES),
    seed=st.integers(0, 2**32 - 1),
)
def test_allreduce_gives_every_rank_the_exact_result(ranks, length, dtype, op, algorithm, homes, out_home, seed):
    op = "sum" if op == "mean" and dtype.kind == "i" else op
    # Small whole numbers combine exactly in any order, so no tolerance can hide a lost chunk.
    inputs = np.random.default_rng(seed).integers(1, 4 if op == "prod" else 200, (ranks, length)).astype(dtype)
    inputs[::2] = -inputs[::2]

    for result in run(ranks, reduce_from, inputs, op, algorithm, homes, out_home, stage_bytes=TINY_STAGE):
        assert_same_bits(result, in_rank_order(inputs, op))


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("home", ["private", "buffer"])
@pytest.mark.parametrize("length", [7, 300_001])
def test_auto_adds_in_rank_order_wherever_the_array_lies(ranks, home, length):
    inputs = np.random.default_rng(0).normal(size=(ranks, length)).astype(np.float32)
    for result in run(ranks, reduce_from, inputs, "mean", "auto", [home], None):
        assert_same_bits(result, in_rank_order(inputs, "mean"))


def test_the_ring_gives_the_same_bits_on_every_rank_and_every_time():
    inputs = np.random.default_rng(0).normal(size=(5, 200_003)).astype(np.float32)
    results = [result for _ in range(2) for result in run(5, reduce_from, inputs, "sum", "ring", ["private"], None)]
    np.testing.assert_allclose(results[0], inputs.sum(axis=0, dtype=np.float64), atol=1e-5)
    for result in results:
        assert_same_bits(result, results[0])


@pytest.mark.parametrize("algorithm", ["ring", "direct"])
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_16_bit_floats_are_summed_in_float32(dtype, algorithm):
    inputs = np.ones((8, 999), dtype)
    inputs[2], inputs[5] = 4096, -4096  # beside these, a 16-bit sum loses every 1
    for result in run(8, reduce_from, inputs, "sum", algorithm, ["private"], None):
        assert_same_bits(result, np.full(999, 6, dtype))


def reduce_on_each_instruction_set(group, inputs, op):
    results = []
    for isa in _native.Isa:
        _native.set_isa(isa)
        results.append(group.allreduce(inputs[group.rank].copy(), op=op))
    return results


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_bit_patterns_combine_as_in_numpy_on_each_instruction_set(dtype):
    inputs = np.random.default_rng(1).integers(0, 256, (3, 1021 * dtype.itemsize), np.uint8).view(dtype)
    if dtype in FLOATS:
        inputs[0, ::50], inputs[1, ::70], inputs[2, ::30] = np.nan, np.inf, -np.inf
    for op in [op for op in UFUNCS if op != "mean" or dtype in FLOATS]:
        want = in_rank_order(inputs, op)
        for got in run(3, reduce_on_each_instruction_set, inputs, op)[0]:
            with np.errstate(invalid="ignore"):
                np.testing.assert_array_equal(*(x.astype(np.float32) if x.itemsize == 2 else x for x in (got, want)))


def reduce_views(group):
    def base(rank):
        return np.arange(6 * 50 * 7, dtype=np.float64).reshape(6, 50, 7) * (rank + 1)

    for view in [np.s_[...], np.s_[1:5, ::-3, 2:], np.s_[:, 7, :], np.s_[2, 3, 4, ...], np.s_[:0], np.s_[:, None, ::2]]:
        for algorithm in ("ring", "direct"):
            whole, want = base(group.rank), base(group.rank)
            want[view] = base(0)[view] * 6
            # One rank's memory order must not matter to the others.
            whole = np.asfortranarray(whole) if group.rank == 1 else whole
            group.allreduce(whole[view], algorithm=algorithm)
            np.testing.assert_array_equal(whole, want)


def test_a_view_of_any_shape_changes_and_nothing_around_it():
    run(3, reduce_views, stage_bytes=TINY_STAGE)


def reduce_into_overlap(group):
    memory = np.arange(5001.0)
    return group.allreduce(memory[:-1], out=memory[1:])


def test_out_may_overlap_x():
    for result in run(2, reduce_into_overlap, stage_bytes=TINY_STAGE):
        assert_same_bits(result, np.arange(5000.0) * 2)


def reduce_foreign(group):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    memory = np.ones((4, 6), np.int64)
    x = Foreign(memory[:, ::2])
    assert group.allreduce(x, op="".join(["s", "um"])) is x
    return memory


def test_anything_with_dlpack_is_reduced_in_place():
    for memory in run(2, reduce_foreign):
        assert memory.tolist() == [[2, 1] * 3] * 4


def peak_memory_of_strided_allreduce(group):
    x = np.ones((2_000_000, 2), np.float32)[:, 0]
    tracemalloc.start()
    group.allreduce(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak, x.min(), x.max()


def test_a_large_strided_array_is_not_copied_whole():
    for peak, least, most in run(2, peak_memory_of_strided_allreduce):
        assert peak < 100_000
        assert least == most == 2


def many_calls_with_delays(group, calls):
    shared, own = random.Random(0), random.Random(group.rank)
    buffer = group.zeros(400, "int64")
    for call in range(calls):
        length, algorithm = shared.choice([1, 30, 400]), "ring" if shared.random() < 0.05 else "auto"
        x = buffer[:length] if own.random() < 0.9 else np.empty(length, np.int64)
        x[:] = call + group.rank
        if own.random() < 0.003:
            time.sleep(own.random() / 500)
        group.allreduce(x, algorithm=algorithm)
        assert x[0] == x[-1] == 8 * call + 28


def test_8_ranks_finish_10000_checked_calls_with_random_delays():
    run(8, many_calls_with_delays, 10_000)


def reduce_as_sent(group, x):
    return group.allreduce(x).tolist()


def reduce_swapped(group):
    group.allreduce(np.ones(3, np.dtype("f4").newbyteorder()))


def test_an_unpickled_array_is_reduced_unless_its_bytes_are_swapped():
    for dtype in DTYPES:
        assert run(2, reduce_as_sent, np.ones(3, dtype)) == [[2, 2, 2]] * 2
    with pytest.RaisesGroup(TypeError, TypeError):
        run(2, reduce_swapped)

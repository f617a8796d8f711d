import functools
import gc
import os

import numpy as np
import pytest

import ringtable as rt
from ringtable.collectives.arrays import DTYPES, OPS
from tests.gpu.workers import cupy, device

LAYOUTS = [(1, "one"), (2, "pinned"), (3, "one"), (3, "peers")]
layouts = pytest.mark.parametrize(("size", "layout"), LAYOUTS)
_COMBINE = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}


def _inputs(size, length, dtype="float32", seed=0):
    """Small whole numbers, so that every order of combining gives the same result."""
    return np.random.default_rng([seed, length]).integers(-5, 6, (size, length)).astype(dtype)


def _reduced(inputs, op):
    wide = inputs.astype("float32") if inputs.itemsize == 2 else inputs
    total = functools.reduce(_COMBINE[op], wide)
    return (total / total.dtype.type(len(inputs)) if op == "mean" else total).astype(inputs.dtype)


def _same(array, expected):
    found = array.get()
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(found.astype("float64"), expected.astype("float64"))


def _every_reduction(group):
    for dtype in DTYPES:
        inputs = _inputs(group.size, 301, dtype)
        if dtype.kind != "i":
            inputs[-1, 5], inputs[0, 6] = np.nan, np.nan
        for op in OPS:
            if (op, dtype.kind) != ("mean", "i"):
                for algorithm in ("ring", "direct"):
                    x = cupy.asarray(inputs[group.rank])
                    assert group.allreduce(x, op=op, algorithm=algorithm) is x
                    _same(x, _reduced(inputs, op))


def test_allreduce_is_exact_for_every_dtype_operation_and_algorithm(gpu):
    gpu.run(3, "one", _every_reduction)


def _every_length(group, lengths):
    for length in lengths:
        for dtype in ("float16", "int64"):
            inputs = _inputs(group.size, length, dtype)
            for algorithm in ("ring", "auto"):
                _same(group.allreduce(cupy.asarray(inputs[group.rank]), algorithm=algorithm), _reduced(inputs, "sum"))


@pytest.mark.parametrize(("size", "layout"), [*LAYOUTS, (3, "apart")])
def test_allreduce_loses_no_element_at_the_edges_of_stages(gpu, size, layout):
    gpu.run(size, layout, _every_length, [0, 1, 129, 512, 2049])


def _like_the_host(group):
    for dtype in DTYPES:
        rng = np.random.default_rng(group.rank)
        values = (rng.integers(-(2**31), 2**31, 500) if dtype.kind == "i" else rng.normal(size=500)).astype(dtype)
        for op in ("prod", "sum" if dtype.kind == "i" else "mean"):
            found = group.allreduce(cupy.asarray(values), op=op).get()
            assert found.tobytes() == group.allreduce(values.copy(), op=op, algorithm="direct").tobytes()
        ring = group.allgather(group.allreduce(cupy.asarray(values), algorithm="ring").get()[None])
        assert len({row.tobytes() for row in ring}) == 1


def test_direct_gives_the_bits_of_the_host_and_ring_the_same_bits_on_every_rank(gpu):
    gpu.run(3, "one", _like_the_host)


def _in_buffers(group):
    inputs = _inputs(group.size, 1500)
    total = _reduced(inputs, "sum")
    x, out = (group.zeros(1510, device=device()) for _ in range(2))
    assert not x.get().any()
    for start, algorithm in ((0, "direct"), (group.rank + 1, "direct"), (0, "ring")):
        part = x[start : start + 1500]
        part[...] = cupy.asarray(inputs[group.rank])
        _same(group.allreduce(part, out=out[4:1504], algorithm=algorithm), total)
        _same(part, inputs[group.rank])
        _same(group.allreduce(part, algorithm=algorithm), total)
    assert not out[:4].get().any()
    assert not out[1504:].get().any()
    mixed = [x, out, cupy.empty(1510, "float32")][group.rank][:1500]
    mixed[...] = cupy.asarray(inputs[group.rank])
    _same(group.allreduce(mixed), total)


@layouts
def test_group_buffers_and_their_views_are_reduced_also_beside_private_arrays(gpu, size, layout):
    gpu.run(size, layout, _in_buffers)


def _copies_made(group):
    from ringtable.collectives.cuda import algorithms

    x = group.zeros(5000, device=device())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(algorithms, "copy", lambda *_: pytest.fail("a group buffer was copied"))
        group.allreduce(x[group.rank :][:4000])


@pytest.mark.parametrize("layout", ["one", "peers"])
def test_group_buffers_are_reduced_without_a_copy(gpu, layout):
    gpu.run(3, layout, _copies_made)


def _awkward_arrays(group):
    inputs = _inputs(group.size, 60)
    own, total = inputs[group.rank], _reduced(inputs, "sum")
    x = cupy.asarray(own)
    group.allreduce(x[::2])
    _same(x, np.where(np.arange(60) % 2, own, total))
    x, out = cupy.asarray(own), cupy.zeros((60, 2), "float32")
    _same(group.allreduce(x, out=out[:, 1]), total)
    _same(x, own)
    _same(group.allreduce(x[:50], out=x[3:53]), total[:50])
    _same(group.allreduce(cupy.asarray(own[0])), total[0, ...])
    _same(group.broadcast(cupy.asarray(own)[::3], root=1), inputs[1, ::3])


def test_strided_overlapping_and_scalar_arrays_work(gpu):
    gpu.run(3, "one", _awkward_arrays)


def _other_collectives(group):
    rank, size = group.rank, group.size
    inputs = _inputs(size, 2100).reshape(size, 700, 3)
    own = cupy.asarray(inputs[rank])
    _same(group.broadcast(own.copy(), root=size - 1), inputs[-1])
    _same(group.allgather(own[: 350 * rank]), np.concatenate([inputs[each, : 350 * each] for each in range(size)]))
    for rows in (700, 1):
        expected = np.array_split(_reduced(inputs[:, :rows], "mean"), size)[rank]
        _same(group.reduce_scatter(own[:rows], op="mean"), expected)
    received = group.alltoall([own[peer : peer + 200 * (peer + rank) % 600, 1:] for peer in range(size)])
    for peer, part in zip(range(size), received, strict=True):
        _same(part, inputs[peer, rank : rank + 200 * (peer + rank) % 600, 1:])
    _same(group.allgather(cupy.asarray(np.array([rank == 1]))), np.arange(size) == 1)


@layouts
def test_the_other_collectives_match_numpy(gpu, size, layout):
    gpu.run(size, layout, _other_collectives)


class Foreign:
    """An array of another library, which has a current stream of its own."""

    def __init__(self, host):
        self.stream = cupy.cuda.Stream(non_blocking=True)
        with self.stream:
            self.array = cupy.asarray(host).copy()

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream=None, **_):
        with self.stream:
            return self.array.__dlpack__(stream=stream)


def _on_streams(group):
    inputs = _inputs(group.size, 1200)
    total = _reduced(inputs, "sum")
    with cupy.cuda.Stream(non_blocking=True):
        x = group.allreduce(cupy.asarray(inputs[group.rank]).copy())
    _same(x, total)
    _same(group.allreduce(Foreign(inputs[group.rank])).array, total)


def test_a_call_follows_the_stream_of_its_input_and_its_result_is_good_on_any(gpu):
    gpu.run(3, "one", _on_streams)


def _asynchronously(group):
    inputs = _inputs(group.size, 1200)
    total = _reduced(inputs, "sum")
    other = group.split(0)
    other.allreduce(cupy.zeros(1, "float32"))
    x, y, host = cupy.asarray(inputs[group.rank]), cupy.asarray(inputs[group.rank]), inputs[group.rank].copy()
    # In opposite orders, which would deadlock if issuing waited.
    calls = [(group, x), (other, y)][:: 1 if group.rank else -1]
    requests = [each.allreduce_async(array) for each, array in calls]
    requests += [group.allreduce_async(host), group.allreduce_async(x)]
    assert rt.wait_all(requests, timeout=60)[-1] is x
    _same(x, total * group.size)
    _same(y, total)
    np.testing.assert_array_equal(host, total)


def test_asynchronous_calls_run_in_the_order_of_issue(gpu):
    gpu.run(3, "one", _asynchronously)


def _cycle_buffers(group, cycles):
    def usage():
        gc.collect()
        group.barrier()
        kept = group.zeros(1, device=device())  # making one frees those that the others have closed since
        group.barrier()
        used = -cupy.cuda.runtime.memGetInfo()[0], len(os.listdir("/proc/self/fd"))
        group.barrier()
        del kept
        return used

    usage()
    before = usage()
    for _ in range(cycles):
        group.allreduce(group.zeros(4, device=device()))
    after = usage()
    assert after[0] <= before[0] + (8 << 20)  # each cycle takes 2 MiB a rank
    assert after[1] <= before[1] + 8


def test_dropped_buffers_return_their_memory_and_descriptors(gpu):
    gpu.run(2, "full", _cycle_buffers, 20 if gpu.standin_cache else 100)


def _scores(group):
    labels, scores = (cupy.asarray(np.array(values)) for values in ([0, 1], [0.3, 0.2 + 0.2 * group.rank]))
    return rt.metrics.auc(labels, scores, group=group)


def test_metrics_take_arrays_on_a_gpu(gpu):
    assert gpu.run(2, "pinned", _scores) == [0.5, 0.5]

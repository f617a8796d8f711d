import copy
import multiprocessing
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ringtable as rt


@given(index=arrays.basic_indices((4, 5, 6), allow_newaxis=True), transpose=st.booleans())
def test_any_view_pickles_as_a_handle(job, index, transpose):
    shared, expected = rt.shared_array("a", (4, 5, 6), "int64"), np.arange(120).reshape(4, 5, 6)
    shared[...] = expected
    index = index if isinstance(index, tuple) else (index,)
    index = index if Ellipsis in index else (*index, ...)
    view, expected_view = (array[index].T if transpose else array[index] for array in (shared, expected))
    again = pickle.loads(pickle.dumps(view))
    np.testing.assert_array_equal(again, expected_view, strict=True)
    again[...] = expected_view[...] = -1
    np.testing.assert_array_equal(shared, expected)


def test_copies_and_results_are_private(job):
    shared = rt.shared_array("a", 3)
    shared += 1
    for private in (shared.copy(), shared * 1, shared[[0, 1, 2]], copy.deepcopy(shared)):
        pickle.loads(pickle.dumps(private))[:] = 9
        assert private.tolist() == shared.tolist() == [1, 1, 1]
    assert type(shared.sum()) is np.float32


def fill(view):
    view[:] = 5


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_views_work_with_plain_multiprocessing(job, children, method):
    shared = rt.shared_array("a", 4, "bfloat16")
    process = multiprocessing.get_context(method).Process(target=fill, args=(shared[1::2],))
    process.start()
    children.join(process)
    assert rt.shared_array("a", 4, "bfloat16").tolist() == [0, 5, 0, 5]


def test_a_handle_does_not_reach_a_later_array_of_its_name(job):
    handle = pickle.dumps(rt.shared_array("a", 1000))
    rt.Job(job).close()
    with pytest.raises(rt.NotFound, match="no array named 'a'"):
        pickle.loads(handle)
    rt.shared_array("a", 1)
    with pytest.raises(rt.NotFound, match="replaced"):
        pickle.loads(handle)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_scalar_and_empty_shapes_work(job, shape):
    assert pickle.loads(pickle.dumps(rt.shared_array("a", shape))).shape == shape


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("a", 5), ValueError, r"float32\[4\], not float32\[5\]"),
        (("a", 4, "int32"), ValueError, "not int32"),
        (("b", -1), ValueError, "-1"),
        (("b", 1.5), TypeError, "1.5"),
        (("b", 1, object), TypeError, "object"),
        (("", 1), ValueError, "name"),
        ((3, 1), TypeError, "name"),
    ],
)
def test_bad_arguments_are_named(job, arguments, error, message):
    rt.shared_array("a", 4)
    with pytest.raises(error, match=message):
        rt.shared_array(*arguments)

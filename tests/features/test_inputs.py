import itertools
import math
import secrets

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ringtable as rt

ROWS = np.arange(1, 19, dtype=np.float32).reshape(9, 2)


def single(combiner="sum", rows=9, **feature):
    config = rt.TableConfig(rows, 2, name=secrets.token_hex(8), combiner=combiner, optimizer=rt.optim.SGD(lr=1))
    embeddings = rt.EmbeddingCollection(rt.FeatureConfig(config, **feature))
    (table,) = embeddings.tables.values()
    table.put(np.arange(9), ROWS)
    return embeddings, table


def check_linear_map(embeddings, table, ids, weights, matrix, rng):
    """`matrix[place][id]` is the share of each row in each place of the output."""
    output = embeddings(ids, weights)
    assert output.shape == (*matrix.shape[:-1], 2)
    np.testing.assert_allclose(output, matrix @ ROWS, rtol=1e-5, atol=1e-4)
    grad = rng.normal(size=output.shape).astype(np.float32)
    embeddings.apply_gradients(ids, grad, weights)
    np.testing.assert_allclose(
        table.lookup(np.arange(9)), ROWS - matrix.reshape(-1, 9).T @ grad.reshape(-1, 2), atol=1e-4
    )


def shares(pairs, combiner):
    row = np.zeros(9)
    divisor = {"sum": 1, "mean": sum(w for _, w in pairs), "sqrtn": math.sqrt(sum(w * w for _, w in pairs))}[combiner]
    for id_, weight in pairs:
        row[id_] += weight / divisor if divisor else 0
    return row


@settings(max_examples=100)
@given(
    shape=st.lists(st.integers(0, 4), min_size=1, max_size=3),
    combiner=st.sampled_from(["sum", "mean", "sqrtn"]),
    length=st.integers(0, 3),
    seed=st.integers(0, 99),
)
def test_sparse_input_in_any_order_is_the_linear_map_of_its_rules(job, shape, combiner, length, seed):
    rng = np.random.default_rng(seed)
    places = [place for place in itertools.product(*map(range, shape)) if rng.random() < 0.6]
    rng.shuffle(places)
    sequence = length and len(shape) == 2
    ids = rng.integers(0 if sequence else -2, 9, len(places))
    scales = np.ones(len(places)) if length else rng.integers(-2, 5, len(places)) / 2
    matrix = np.zeros((shape[0], length, 9) if sequence else (*shape[:-1], 9))
    for bag in np.ndindex(matrix.shape[:-1]):
        pairs = [(i, w) for place, i, w in zip(places, ids, scales, strict=True) if place[: len(bag)] == bag]
        matrix[bag] = shares([(i, w) for i, w in pairs if i >= 0 and (w > 0 or combiner == "sum")], combiner)

    weights = None if length else rt.Sparse(places, scales, shape)
    check_linear_map(*single(combiner, max_sequence_length=length), rt.Sparse(places, ids, shape), weights, matrix, rng)


@given(
    lists=st.lists(st.lists(st.integers(0, 8), max_size=5), max_size=5), length=st.integers(1, 4), arrow=st.booleans()
)
def test_a_ragged_sequence_is_cut_or_padded(job, lists, length, arrow):
    matrix = np.zeros((len(lists), length, 9))
    for example, ids in enumerate(lists):
        for place, id_ in enumerate(ids[:length]):
            matrix[example, place, id_] = 1
    ids = pa.array(lists, pa.list_(pa.int32())) if arrow else rt.Ragged.from_lists(lists)

    check_linear_map(*single("mean", max_sequence_length=length), ids, None, matrix, np.random.default_rng(0))


LISTS = [[1, 2], [], [3, 3, 8], []]
ARROW = {
    "list": lambda: pa.array(LISTS),
    "large": lambda: pa.array(LISTS, pa.large_list(pa.uint16())),
    "view": lambda: pa.array(LISTS, pa.list_view(pa.int64())),
    "sliced": lambda: pa.array([[7, 7], *LISTS, [5]])[1:-1],
    "chunked": lambda: pa.chunked_array([LISTS[:1], LISTS[1:]], pa.list_(pa.int64())),
    "null": lambda: pa.array([[1, 2], None, [3, 3, 8], None]),
    "null_over_values": lambda: pa.ListArray.from_arrays(
        [0, 2, 3, 6, 6], [1, 2, 7, 3, 3, 8], mask=pa.array([False, True, False, False])
    ),
}


@pytest.mark.parametrize("kind", ARROW)
def test_every_kind_of_arrow_list_reads_as_its_rows(job, kind):
    weights = pa.array([[0.5, 2], [], [1, 1, 3], []])
    matrix = np.array(
        [shares(list(zip(*pair, strict=True)), "mean") for pair in zip(LISTS, weights.to_pylist(), strict=True)]
    )

    check_linear_map(*single("mean"), ARROW[kind](), weights, matrix, np.random.default_rng(0))


def test_other_arrow_arrays_work_too(job):
    embeddings, _ = single()

    np.testing.assert_array_equal(embeddings(pa.array([[0, 1], [2, 2]], pa.list_(pa.int8(), 2))), [[4, 6], [10, 12]])
    np.testing.assert_array_equal(embeddings(pa.array([4, 0])), ROWS[[4, 0]])
    np.testing.assert_array_equal(embeddings(pa.array([[], []])), np.zeros((2, 2)))


@pytest.mark.parametrize("length", [0, 2])
def test_hashed_keys_keep_their_sign_and_all_their_bits(job, length):
    embeddings, table = single(rows=None, max_sequence_length=length)
    keys = [-1, 2**63 + 1, 2**63 + 2]
    table.put(keys, ROWS[:3])

    for ids in (rt.Ragged(keys, [0, 1, 2, 3]), rt.Sparse([[0, 0], [1, 0], [2, 0]], keys, (3, 1))):
        np.testing.assert_array_equal(embeddings(ids).reshape(3, -1)[:, :2], ROWS[:3])


def test_ids_that_a_sparse_sequence_cuts_off_are_not_checked(job):
    embeddings, _ = single(max_sequence_length=1)

    np.testing.assert_array_equal(embeddings(rt.Sparse([[0, 0], [0, 1]], [2, 99], (1, 2))), [[ROWS[2]]])


def test_an_output_shape_with_more_places_than_rows_ignores_weights(job):
    embeddings, _ = single(output_shape=[4])

    output = embeddings(rt.Ragged([0, 1, 2, 3], [0, 3, 4]), rt.Ragged([9.0] * 4, [0, 3, 4]))

    np.testing.assert_array_equal(output, [ROWS[0], ROWS[1], ROWS[3], [0, 0]])


PAIR = rt.Ragged([1, 2], [0, 1, 2])
CORNERS = [[0, 0], [1, 1]]
SEQUENCE = {"max_sequence_length": 1}


@pytest.mark.parametrize(
    ("feature", "ids", "weights", "error", "words"),
    [
        (SEQUENCE, rt.Ragged([1, 2, 9], [0, 1, 3]), None, IndexError, "id 9 at position 2"),
        (SEQUENCE, rt.Ragged([1, 2], [0, 3, 2]), None, ValueError, "position 2 has 2 after 3"),
        (SEQUENCE, rt.Ragged([1, 2], [0, 1, 1]), None, ValueError, "0 to 1"),
        (SEQUENCE, rt.Ragged([1, 2], [0.0, 1.0, 2.0]), None, TypeError, "float64"),
        (SEQUENCE, rt.Ragged([1.0, 2.0], [0, 1, 2]), None, TypeError, "position 0 is 1.0"),
        ({}, rt.Ragged([1, 2], [0, 3, 2]), None, ValueError, "offsets"),
        ({}, rt.Ragged([], []), None, ValueError, "offsets"),
        ({}, rt.Ragged([[1], [2]], [0, 1, 2]), None, ValueError, "shape"),
        ({}, PAIR, [1.0, 1.0], ValueError, "must be Ragged"),
        ({}, PAIR, rt.Ragged([1.0, 1.0], [0, 2, 2]), ValueError, "same offsets"),
        ({}, PAIR, rt.Ragged([1.0], [0, 1, 2]), ValueError, "2 ids but 1 weights"),
        ({}, rt.Sparse(CORNERS, [-1, 9], (2, 2)), None, IndexError, "id 9 at position 1"),
        ({}, rt.Sparse(CORNERS, [1, 2], (2, 1)), None, ValueError, r"\[1, 1\] at position 1"),
        ({}, rt.Sparse([[0, 0], [-1, 0]], [1, 2], (2, 1)), None, ValueError, r"\[-1, 0\] at position 1"),
        ({}, rt.Sparse(CORNERS, [1], (2, 2)), None, ValueError, "a row for each value"),
        ({}, rt.Sparse(CORNERS, [1, 2], (2, 2)), rt.Sparse(CORNERS[::-1], [1, 1], (2, 2)), ValueError, "same indices"),
        ({"validate_weights_and_indices": False}, rt.Sparse(CORNERS, [1, -1], (2, 2)), None, IndexError, "id -1"),
        ({}, pa.array([[1], [2, None]]), None, ValueError, "value 2 .* is null"),
        ({}, pa.array([[[1]], [[2]]]), None, ValueError, "one level"),
        ({}, pa.array([["a"], ["b"]]), None, TypeError, "hash_keys"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(job, feature, ids, weights, error, words):
    embeddings, table = single(**feature)

    with pytest.raises(error, match=words):
        embeddings(ids, weights)
    with pytest.raises(error, match=words):
        embeddings.apply_gradients(ids, np.ones((2, 2), np.float32), weights)

    np.testing.assert_array_equal(table.lookup(np.arange(9)), ROWS)


def test_a_nan_weight_is_refused_and_not_dropped(job):
    embeddings, table = single("mean")
    ids, weights = rt.Sparse(CORNERS, [1, 2], (2, 2)), rt.Sparse(CORNERS, [1, np.nan], (2, 2))

    with pytest.raises((ValueError, FloatingPointError), match="nan"):
        embeddings.apply_gradients(ids, np.ones((2, 2)), weights)

    assert table.version == 0

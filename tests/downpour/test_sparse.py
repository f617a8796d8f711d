import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ringtable as rt
from tests.downpour import reference
from tests.downpour.reference import assert_rows, golden, plain, show, sparse_table

pytestmark = pytest.mark.usefixtures("job")


@golden("paddle_sparse_table")
def test_the_table_matches_paddle(case, tolerance, tmp_path):
    table = sparse_table(**case["config"])
    for number, op in enumerate(case["ops"]):
        keys = [int(key) for key in op.get("keys", [])]
        if op["op"] == "pull":
            np.testing.assert_allclose(table.pull(keys), op["expected"], **tolerance)
            assert len(table) == op["size"]
            continue
        if op["op"] == "push":
            table.push(keys, op["values"])
        elif op["op"] == "shrink":
            assert len(table) - table.shrink() == len(op["state"])
        else:
            before, copy = table.rows(), sparse_table(**case["config"])
            assert table.save(tmp_path / str(number), mode=op["mode"]).tolist() == sorted(map(int, op["saved"]))
            copy.load(tmp_path / str(number))
            whole = op["mode"].startswith("checkpoint")  # where Paddle loses the x of a decayed row
            length = {key: None if whole or key in op["saved_with_embedx"] else 7 for key in op["saved"]}
            assert plain(copy.rows()) == plain({int(key): before[int(key)][: length[key]] for key in op["saved"]})
        assert_rows(table.rows(), {int(key): row for key, row in op["state"].items()}, **tolerance)


@given(
    seed=st.integers(0, 2**32 - 1),
    dim=st.integers(1, 19),
    threshold=st.integers(0, 9),
    bounds=st.sampled_from([(-10, 10), (-0.1, 0.05), (0.25, 0.5)]),
    show_scale=st.booleans(),
)
def test_pushes_and_shrinks_follow_the_rules(seed, dim, threshold, bounds, show_scale):
    rng = np.random.default_rng(seed)
    settings = {"embedx_dim": dim, "embedx_threshold": threshold, "weight_bounds": bounds, "show_scale": show_scale}
    table = sparse_table(lr=0.2, initial_range=0, show_click_decay_rate=0.5, **settings)
    expected = reference.Sparse(table.config)
    for _ in range(4):
        keys = rng.integers(0, 30, rng.integers(0, 60)).tolist()
        records = rng.normal(size=(len(keys), dim + 4)).astype(np.float32)
        records[:, 1] = rng.integers(1, 5, len(keys))
        records[:, 2] = rng.integers(0, 2, len(keys))
        for each in (table, expected):
            each.push(keys, records)
        assert_rows(table.rows(), expected.rows)
        table.shrink(), expected.shrink()
    assert_rows(table.rows(), expected.rows)
    table.drop()


def test_keys_are_any_64_bits_in_any_shape():
    table = sparse_table()
    show(table, [0, 2**64 - 1, -1, 2**63 + 1, 2**63])
    assert table.keys().tolist() == [0, 2**63, 2**63 + 1, 2**64 - 1]
    assert table.pull(np.array([[-1, 5], [0, 0]], np.int32).T)[..., 0].tolist() == [[2, 1], [0, 1]]
    assert table.pull([]).shape == (0, 11)
    table.push([], [])
    assert len(table) == 4


def test_x_starts_uniform_and_depends_only_on_the_seed_the_id_and_the_key():
    def first_x(keys, table_id=0, **settings):
        table = sparse_table(table_id, embedx_threshold=0, initial_range=0.5, **settings)
        show(table, keys)
        return table.pull(np.arange(2000))[:, 3:]

    keys = np.arange(2000)
    x = first_x(keys)
    assert np.histogram(x, 4, (-0.5, 0.5))[0] == pytest.approx([4000] * 4, rel=0.06)
    assert abs(x).max() < 0.5
    np.testing.assert_array_equal(first_x(keys[::-1]), x)
    np.testing.assert_array_equal(first_x(keys, weight_bounds=[0, 0.25]), x.clip(0, 0.25))
    assert (first_x(keys, seed=1) != x).mean() > 0.99 and (first_x(keys, 1) != x).mean() > 0.99


def test_the_largest_gradients_and_the_smallest_shows_leave_the_weights_in_bounds():
    table = sparse_table(embedx_threshold=0)
    show(table, [1, 1, 1, 1], shows=1e-45, grad=3e38)
    assert table.pull([1])[0, 2:].tolist() == [-10] * 9


@pytest.mark.parametrize(
    ("column", "value", "error", "words"),
    [
        (1, 0, ValueError, "Record 1 .* of key 8, has show 0"),
        (1, -1, ValueError, "has show -1"),
        (2, -1, ValueError, "click -1"),
        (3, np.nan, FloatingPointError, r"has nan at \[1, 3\]"),
        (11, 1e300, FloatingPointError, r"has inf at \[1, 11\]"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_bad_record_is_named_and_nothing_is_written(column, value, error, words):
    table, records = sparse_table(), np.ones((2, 12))
    records[1, column] = value
    with pytest.raises(error, match=words):
        table.push([7, 8], records)
    assert (len(table), table.version) == (0, 0)


def test_keys_and_records_of_the_wrong_kind_are_refused():
    table = sparse_table()
    with pytest.raises(ValueError, match=r"shape \(2, 12\), not \(2, 11\)"):
        table.push([1, 2], np.ones((2, 11)))
    with pytest.raises(TypeError, match="real numbers"):
        table.push([1], [["1"] * 12])
    with pytest.raises(TypeError, match="integers"):
        table.pull([1.5])


def test_a_push_that_would_pass_max_rows_changes_nothing():
    table = sparse_table(max_rows=2)
    show(table, [1, 2, 2])
    before = plain(table.rows())
    with pytest.raises(rt.TableFull):
        show(table, [1, 3])
    assert plain(table.rows()) == before

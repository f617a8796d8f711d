import collections
import pickle

import numpy as np
import pytest

import ringtable as rt

Pair = collections.namedtuple("Pair", "left right")
ONE = rt.initializers.Constant(1)


def nested(**options):
    users, items = rt.TableConfig(5, 2), rt.TableConfig(7, 3, combiner="sum")
    features = {
        "user": rt.FeatureConfig(users),
        "items": [rt.FeatureConfig(items), Pair(rt.FeatureConfig(items, name="liked"), rt.FeatureConfig(users))],
    }
    return rt.EmbeddingCollection(features, optimizer=rt.optim.SGD(lr=1), **options)


def test_outputs_are_nested_as_the_inputs_are(job):
    embeddings = nested()
    items, users = (table.lookup(np.arange(len(table))) for table in embeddings.tables.values())

    outputs = embeddings({"user": [[4], [0]], "items": ([6], Pair(rt.Ragged([1, 2], [0, 2]), np.array(3)))})

    assert list(outputs) == ["user", "items"] and type(outputs["items"]) is tuple
    np.testing.assert_array_equal(outputs["user"], users[[[4], [0]]], strict=True)
    np.testing.assert_array_equal(outputs["items"][0], items[[6]], strict=True)
    np.testing.assert_array_equal(outputs["items"][1].left, [items[1] + items[2]])
    np.testing.assert_array_equal(outputs["items"][1].right, users[3], strict=True)


def test_inputs_and_gradients_may_cover_some_of_the_features(job):
    embeddings = nested()
    items, users = embeddings.tables.values()
    inputs = {"user": [1], "items": [[2], None]}

    assert embeddings({"user": [1]}).keys() == {"user"}
    assert embeddings(inputs)["items"][1] is None
    assert embeddings({}) == {}
    embeddings.apply_gradients(inputs, {"user": [[1, 1]], "items": None})
    embeddings.apply_gradients({}, {})

    assert (users.version, items.version) == (1, 0)


@pytest.mark.parametrize(
    ("inputs", "grads", "words"),
    [
        ({"usr": [1]}, {}, "key 'usr'"),
        ([[1]], {}, "a dict with keys"),
        ({"items": [[1]]}, {}, r"inputs\['items'\] .* tuple of 2, not a list of 1"),
        ({"user": [1], "items": [[1], None]}, {"user": [[1, 1]]}, r"inputs\['items'\]\[0\] has an input but no"),
        ({"user": [1]}, {"user": [1, 1]}, r"shape \(1, 2\), not \(2,\)"),
        ({"items": [None, [rt.Ragged([], []), None]]}, {}, "Feature 'liked'"),
    ],
)
def test_a_wrong_nest_or_shape_is_named(job, inputs, grads, words):
    with pytest.raises(ValueError, match=words):
        nested().apply_gradients(inputs, grads)


def test_a_table_of_two_features_steps_once_with_the_summed_gradient(job):
    config = rt.TableConfig(4, 1, initializer=ONE)
    features = [rt.FeatureConfig(config), rt.FeatureConfig(config, max_sequence_length=2)]
    embeddings = rt.EmbeddingCollection(features, optimizer=rt.optim.Adagrad(lr=9, initial_accumulator_value=11))

    embeddings.apply_gradients([[1], rt.Ragged([1], [0, 1])], [[[2.0]], [[[3.0], [100.0]]]], lr=0.6)

    table = embeddings.tables["table_0"]
    assert table.version == 1
    np.testing.assert_allclose(table.lookup([0, 1]), [[1], [1 - 0.6 * 5 / np.sqrt(11 + 25)]], rtol=1e-6)


@pytest.mark.parametrize(("ids", "grad", "error"), [([5], 1, IndexError), ([1], np.inf, FloatingPointError)])
def test_a_fault_in_the_last_feature_leaves_every_table_alone(job, ids, grad, error):
    embeddings = nested()
    before = embeddings({"items": [[1], None]})["items"][0]

    with pytest.raises(error, match="table_1"):
        embeddings.apply_gradients(
            {"items": [[1], None], "user": ids}, {"items": [[[1, 1, 1]], None], "user": [[grad, 1]]}
        )

    np.testing.assert_array_equal(embeddings({"items": [[1], None]})["items"][0], before)


def test_building_is_idempotent_and_leaves_the_configs_alone(job):
    embeddings = nested()
    tables = dict(embeddings.tables)

    embeddings.build()

    assert all(embeddings.tables[name] is table for name, table in tables.items())
    assert embeddings.features["user"].table == rt.TableConfig(5, 2)


def test_an_automatic_name_is_not_reused_while_its_table_exists(job):
    first = nested()

    with pytest.raises(ValueError, match=r"'table_0'.*name="):
        nested()
    assert list(nested(name="tower").tables) == ["tower/table_0", "tower/table_1"]
    for table in first.tables.values():
        table.drop()
    assert list(nested().tables) == ["table_0", "table_1"]


def test_collections_share_a_named_table(job):
    feature = rt.FeatureConfig(rt.TableConfig(3, 1, name="shared", initializer=ONE, optimizer=rt.optim.SGD(lr=1)))
    first, second = rt.EmbeddingCollection(feature), rt.EmbeddingCollection({"x": feature}, name="other")

    pickle.loads(pickle.dumps(first)).apply_gradients([2], [[3.0]])

    assert second({"x": [2]})["x"] == [[-2]]


@pytest.mark.parametrize(
    "settings",
    [
        {"table": "items"},
        {"max_sequence_length": 1.5},
        {"output_shape": 3},
        {"output_shape": [2, 0]},
        {"validate_weights_and_indices": "no"},
        {"name": 3},
    ],
    ids=str,
)
def test_a_bad_feature_setting_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        rt.FeatureConfig(**{"table": rt.TableConfig(3, 1), **settings})


def test_a_nest_holds_only_features(job):
    with pytest.raises(TypeError, match=r"features\['a'\]\[0\] must be a FeatureConfig"):
        rt.EmbeddingCollection({"a": [rt.TableConfig(3, 1)]})


def train_together(group):
    config = rt.TableConfig(4, 1, initializer=ONE, combiner="sum")
    embeddings = rt.EmbeddingCollection({"a": rt.FeatureConfig(config)}, optimizer=rt.optim.SGD(lr=1))
    inputs = {"a": rt.Ragged([0, 1 + group.rank], [0, 2])}
    with pytest.raises(ValueError, match="output's shape") as refusal:
        embeddings.apply_gradients(inputs, {"a": np.ones((1 + group.rank, 1))}, group=group)
    embeddings.apply_gradients(inputs, {"a": [[2.0 + 2 * group.rank]]}, group=group, op="mean")
    return refusal.type, embeddings.tables["table_0"].version, embeddings({"a": np.arange(4)})["a"].ravel().tolist()


def test_ranks_share_automatic_tables_step_together_and_hear_of_a_refusal(job):
    rows = [-2, 0, -1, 1]

    assert rt.launch(train_together, 2, timeout=30) == [(rt.CollectiveMismatch, 1, rows), (ValueError, 1, rows)]

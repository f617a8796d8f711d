"""The vectors that TensorFlow's own embedding code produced."""

import json

import numpy as np
import pytest

import ringtable as rt
from tests.support import GOLDEN

LOOKUP, CONFIG = (json.loads((GOLDEN / f"tf_{name}.json").read_text()) for name in ("lookup", "config"))
ERRORS = {"ValueError": ValueError, "InvalidArgumentError": IndexError}


def cases(vectors):
    return pytest.mark.parametrize("case", vectors["cases"], ids=lambda case: case["name"])


def like(given, values):
    if given["kind"] == "ragged":
        return rt.Ragged(values, np.cumsum([0, *given["row_lengths"]]))
    if given["kind"] == "sparse":
        return rt.Sparse(given["indices"], values, given["dense_shape"])
    return values


@cases(LOOKUP)
def test_lookups_and_gradients_match_tensorflow(case, job):
    rows = np.array(case["table"], np.float32)
    config = rt.TableConfig(*rows.shape, combiner=case["combiner"], optimizer=rt.optim.SGD(lr=1))
    embeddings = rt.EmbeddingCollection(rt.FeatureConfig(config, **case["feature"]))
    table, every = embeddings.tables["table_0"], np.arange(len(rows))
    table.put(every, rows)
    ids = like(case["input"], case["input"]["values"])
    weights = case["weights"] and like(case["input"], case["weights"])
    if "error" in case:
        with pytest.raises(ERRORS[case["error"]]):
            embeddings(ids, weights)
        return

    output = embeddings(ids, weights)
    expected, grad = np.array(case["expected"]), np.array(case["output_grad"])
    if case["name"] == "sparse_unvalidated_drops_trailing_empty_rows":  # they are kept here
        expected, grad = (np.pad(array, [(0, 1), (0, 0)]) for array in (expected, grad))
    table.put(every, np.zeros_like(rows))
    embeddings.apply_gradients(ids, grad, weights)

    tolerance = {"rtol": LOOKUP["rtol"], "atol": LOOKUP["atol"]}
    assert output.shape == expected.shape
    np.testing.assert_allclose(output, expected, **tolerance)
    np.testing.assert_allclose(-table.lookup(every), case["table_grad"], **tolerance)


def optimizer(plain):
    return plain and getattr(rt.optim, plain["type"])(**{key: plain[key] for key in plain.keys() - {"type"}})


def collection(case):
    def table(vocabulary_size, **settings):
        return rt.TableConfig(vocabulary_size, **{**settings, "optimizer": optimizer(settings.get("optimizer"))})

    def features(nest):
        if isinstance(nest, int):
            return rt.FeatureConfig(tables[nest], **case["feature_args"])
        return {key: features(nest[key]) for key in nest} if isinstance(nest, dict) else list(map(features, nest))

    tables = [table(**settings) for settings in case["tables"]]
    return rt.EmbeddingCollection(features(case["features"]), optimizer=optimizer(case["optimizer"]))


@cases(CONFIG)
def test_names_optimizers_and_slots_match_tensorflow(case, job):
    if "error" in case:
        with pytest.raises(ERRORS[case["error"]]):
            collection(case)
        return

    tables = collection(case).tables

    assert list(tables) == [expected["name"] for expected in case["expected"]]
    for table, expected in zip(tables.values(), case["expected"], strict=True):
        config, given = table.config, case["tables"][expected["index"]]
        assert (config.rows, config.dim) == (given["vocabulary_size"], given["dim"])
        assert config.combiner == expected["combiner"]
        assert config.initializer._distribution(config.dim)[2] == pytest.approx(expected["init_stddev"])
        assert (config.optimizer and type(config.optimizer).__name__) == expected["optimizer"]
        assert (config.optimizer and config.optimizer.lr) == expected["learning_rate"]
        slots = table.slots(np.arange(config.rows))
        assert slots.keys() == expected["slots"].keys()
        for name, value in expected["slots"].items():
            np.testing.assert_array_equal(slots[name], np.full((config.rows, config.dim), value, np.float32))

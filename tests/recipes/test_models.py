import itertools

import numpy as np
import pytest

from ringtable.recipes.dataset import Batch
from ringtable.recipes.model import MODELS, RARITY, Architecture, Model
from ringtable.recipes.objective import Objective

FIELDS, KEYS = 3, 12


class Rows:
    """A table in float64, so that finite differences are precise."""

    def __init__(self, dim, random):
        self.rows = random.normal(0, 0.5, (KEYS, dim))
        self.rows[:, RARITY] = random.uniform(0.1, 1, KEYS)
        self.rows[-1] = 0  # a key that training never saw

    def lookup(self, keys):
        return self.rows[keys]


def make_case(kind, ragged):
    random = np.random.default_rng(1)
    model = Model(Architecture(kind, FIELDS, factors=4, gain=0.75))
    shape = (6, 5 if ragged else FIELDS)
    keys = random.integers(FIELDS, KEYS, shape).astype(np.uint64)
    keys[0, 1] = KEYS - 1
    values = random.normal(size=shape)
    values[2, -1] = 0
    batch = Batch(keys, values, random.integers(0, FIELDS, shape).astype(np.uint16) if ragged else None)
    return model, Rows(model.architecture.dim, random), model.initial_dense(0.3, random).astype(float), batch


@pytest.mark.parametrize("ragged", [False, True])
def test_terms_equal_the_textbook_sums(ragged):
    model, table, dense, batch = make_case("fm", ragged)
    fields = batch.fields if ragged else np.broadcast_to(np.arange(FIELDS), batch.keys.shape)
    rows = table.rows[np.where(batch.keys == KEYS - 1, fields, batch.keys.astype(int))]
    vectors = rows * batch.values[..., None] * 0.75
    pairs = [sum(a[2:] @ b[2:] for a, b in itertools.combinations(example, 2)) for example in vectors]

    terms = model.forward(table, dense, batch).terms

    np.testing.assert_allclose(terms, np.column_stack([dense[0] + vectors[..., 1].sum(axis=1), pairs]))


@pytest.mark.parametrize("clicks", [False, True])
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_gradients_equal_finite_differences(kind, ragged, clicks):
    model, table, dense, batch = make_case(kind, ragged)
    labels, penalties = np.array([0.0, 1, 1, 0, 1, 0]), [0.3, 0.7]
    objective = Objective(clicks, 0.4, 2.0, 0, 1)

    def total_loss():
        forward = model.forward(table, dense, batch)
        outputs, rows = forward.terms.sum(axis=1), table.rows[forward.batch.keys]
        each = np.logaddexp(0, outputs) - labels * outputs if clicks else (outputs - (labels - 0.4) / 2) ** 2 / 2
        squares = penalties[0] * rows[..., 1] ** 2 + penalties[1] * (rows[..., 2:] ** 2).sum(axis=2)
        return each.sum() + 0.75**2 * (squares * rows[..., RARITY] * (batch.values != 0)).sum() / 2

    def slope(array, index):
        losses = []
        for change in (1e-6, -2e-6, 1e-6):
            array[index] += change
            losses.append(total_loss())
        return (losses[0] - losses[1]) / 2e-6

    forward = model.forward(table, dense, batch)
    dense_gradients, row_gradients = np.zeros_like(dense), np.zeros_like(table.rows)
    errors = objective.errors(forward.terms.sum(axis=1), labels)
    np.add.at(row_gradients, forward.batch.keys, model.backward(dense, forward, errors, penalties, dense_gradients))

    assert not row_gradients[:, RARITY].any()
    expected = [[slope(table.rows, (key, at)) for at in range(1, table.rows.shape[1])] for key in range(KEYS)]
    np.testing.assert_allclose(row_gradients[:, 1:], expected, atol=1e-6)
    some = np.unique(np.linspace(0, len(dense) - 1, 100).astype(int))
    np.testing.assert_allclose(dense_gradients[some], [slope(dense, at) for at in some], atol=1e-6)


@pytest.mark.parametrize("clicks", [False, True])
def test_blend_finds_how_far_each_term_can_be_trusted(clicks):
    random = np.random.default_rng(0)
    terms = random.normal(size=(50_000, 3)).astype(np.float32)
    truth = -1 + terms @ [0.5, 2, 0]
    labels = random.logistic(size=len(truth)) < truth if clicks else truth + random.normal(size=len(truth))

    blend, _ = Objective(clicks, 0, 1, 0, 1).fit_blend(terms, labels.astype(np.float32))

    np.testing.assert_allclose(blend, [-1, 0.5, 2, 0], atol=0.05)

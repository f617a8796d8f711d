"""Logistic regression, the factorisation machine and DeepFM. Each adds one term to the one before.

    lr      bias + sum of w[i] * x[i]
    fm      + sum over pairs of <v[i], v[j]> * x[i] * x[j]
    deepfm  + a perceptron over the fields' vectors, side by side

One table row holds all that belongs to a feature, so a training step is one lookup and one update.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import ringtable as rt
from ringtable.recipes.dataset import Batch, Dataset, Floats, Indices, Keys
from ringtable.recipes.perceptron import Perceptron

MODELS = ("lr", "fm", "deepfm")
# The columns of a row. Rarity is 1 / sqrt(occurrences in training); it is never trained, and is 0 in an absent row.
RARITY, WEIGHT, FACTORS = 0, 1, slice(2, None)
_HIDDEN = (64, 32)
_FEATURES_PER_CALL = 1 << 15  # keeps the arrays of one pass in cache


def rare_keys(fields: Indices) -> Keys:
    """The keys of the rows that stand in for each field's rare and unseen values."""
    return fields.astype(np.uint64)


def examples_per_call(data: Dataset) -> int:
    """How many examples one process handles well at a time."""
    return int(np.clip(_FEATURES_PER_CALL // data.width, 8, 4096))


@dataclass(frozen=True)
class Architecture:
    """The shape of a model."""

    kind: str
    fields: int
    factors: int
    gain: float  # scales every feature, so that many fields learn as calmly as few

    @property
    def dim(self) -> int:
        """The width of a table row."""
        return 2 if self.kind == "lr" else 2 + self.factors

    @property
    def terms(self) -> int:
        """How many terms make up the output."""
        return MODELS.index(self.kind) + 1


class Forward(NamedTuple):
    """The terms of a batch, (examples, terms), and what the backward pass needs."""

    terms: Floats
    batch: Batch
    rarity: Floats
    rows: Floats
    totals: Floats
    activations: list[Floats]


class Model:
    """The arithmetic of one architecture. The dense parameters are a flat array: the bias, then the perceptron's."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        deep = architecture.kind == "deepfm"
        self._perceptron = Perceptron(architecture.fields * architecture.dim, _HIDDEN) if deep else None

    def initial_dense(self, bias: float, random: np.random.Generator) -> Floats:
        """Make the dense parameters."""
        dense = np.zeros(1 + (self._perceptron.size if self._perceptron else 0), np.float32)
        dense[0] = bias
        if self._perceptron:
            self._perceptron.initialize(dense[1:], random)
        return dense

    def terms(self, table: rt.Table, dense: Floats, data: Dataset, examples: Indices) -> Floats:
        """Compute the terms of any number of examples."""
        step = examples_per_call(data)
        terms = np.empty((len(examples), self.architecture.terms), np.float32)
        for start in range(0, len(examples), step):
            terms[start : start + step] = self.forward(table, dense, data.batch(examples[start : start + step])).terms
        return terms

    def forward(self, table: rt.Table, dense: Floats, batch: Batch) -> Forward:
        """Look up a batch and compute its terms."""
        batch = Batch(batch.keys, batch.values * self.architecture.gain, batch.fields)
        rows = table.lookup(batch.keys)
        unknown = np.nonzero(rows[..., RARITY] == 0)
        if len(unknown[0]):
            batch.keys[unknown] = rare_keys(unknown[1] if batch.fields is None else batch.fields[unknown])
            rows[unknown] = table.lookup(batch.keys[unknown])
        rarity = rows[..., RARITY] * (batch.values != 0)
        rows[..., RARITY] = 0

        totals = (batch.values[:, None, :] @ rows)[:, 0]
        terms = [dense[0] + totals[:, WEIGHT]]
        if self.architecture.terms > 1:  # the sum over pairs is half of (square of the sum - sum of the squares)
            squares = np.einsum("bfk,bfk->bf", rows, rows) - rows[..., WEIGHT] ** 2
            terms.append((np.vecdot(totals[:, FACTORS], totals[:, FACTORS]) - np.vecdot(squares, batch.values**2)) / 2)
        activations = []
        if self._perceptron:
            activations = self._perceptron.forward(dense[1:], self._pool_fields(batch, rows))
            terms.append(activations[-1][:, 0])
        return Forward(np.stack(terms, axis=1), batch, rarity, rows, totals, activations)

    def backward(
        self, dense: Floats, forward: Forward, errors: Floats, penalties: list[float], dense_gradients: Floats
    ) -> Floats:
        """Write the dense gradients and return the rows', summed over the batch.

        `errors` are the loss's derivatives by the outputs. Each occurrence of a feature adds an L2 penalty in
        proportion to its rarity; `penalties` are the strengths for the weight and for the factors.
        """
        _, batch, rarity, rows, totals, activations = forward
        dense_gradients[0] = errors.sum()
        # What the loss asks of each feature's vector, x[i] * row[i], but for its pairing with itself.
        pull = totals * errors[:, None]
        pull[:, WEIGHT] = errors
        if self._perceptron:
            by_field = self._perceptron.backward(dense[1:], activations, errors[:, None], dense_gradients[1:])
            gradients = self._spread_fields(batch, by_field)
            gradients += pull[:, None, :]
            gradients *= batch.values[..., None]
        else:
            gradients = np.einsum("bf,bk->bfk", batch.values, pull)
        weight_penalty, factor_penalty = (penalty * self.architecture.gain**2 for penalty in penalties)
        own = np.einsum("bf,bfk->bfk", factor_penalty * rarity - errors[:, None] * batch.values**2, rows)
        own[..., WEIGHT] = weight_penalty * rarity * rows[..., WEIGHT]
        gradients += own
        gradients[..., RARITY] = 0
        return gradients

    def _pool_fields(self, batch: Batch, rows: Floats) -> Floats:
        """Sum each field's vectors, and lay the fields side by side."""
        fields = self.architecture.fields
        if batch.fields is None:
            pooled = np.einsum("bf,bfk->bfk", batch.values, rows)
        else:
            members = np.zeros((len(rows), fields, rows.shape[1]), rows.dtype)
            np.put_along_axis(members, batch.fields[:, None, :], batch.values[:, None, :], axis=1)
            pooled = members @ rows
        side_by_side: Floats = pooled.reshape(len(rows), fields * self.architecture.dim)
        return side_by_side

    def _spread_fields(self, batch: Batch, by_field: Floats) -> Floats:
        """Give each feature the gradient of its field."""
        examples, fields, dim = len(by_field), self.architecture.fields, self.architecture.dim
        if batch.fields is None:
            return by_field.reshape(examples, fields, dim)
        return by_field.reshape(-1, dim).take(batch.fields + fields * np.arange(examples)[:, None], axis=0)

"""Gives a row to every feature that training sees often enough to learn, and notices values that have none."""

import sys

import numpy as np

import ringtable as rt
from ringtable.recipes.dataset import ColumnData, Dataset, Indices
from ringtable.recipes.model import FACTORS, RARITY, Architecture, examples_per_call, rare_keys
from ringtable.recipes.schema import Schema

_MIN_OCCURRENCES = 2  # rarer values share a row per field, which so learns what to expect of an unseen value
_SHARED_ROW_OCCURRENCES = 100
_FACTOR_DEVIATION = 0.1
_ROWS_PER_CALL = 1 << 16
_SAMPLE_EXAMPLES, _ENOUGH_TO_JUDGE = 1000, 20


def put_first_rows(
    table: rt.Table, architecture: Architecture, data: Dataset, examples: Indices, random: np.random.Generator, job: str
) -> None:
    """Count the features of these examples, and put a first row for each into the table."""
    # With a rate of 1, SGD subtracts the gradients, so this table is a counter. Beside each count it sums random
    # tags. Rows are drawn in the order of their tags, not of their keys: renaming an id changes no result.
    config = rt.TableConfig(
        rows=None, dim=2, name="tally", optimizer=rt.optim.SGD(lr=1.0), initializer=rt.initializers.Constant(0.0)
    )
    tally = rt.Table(config, job=job)
    step = examples_per_call(data)
    for start in range(0, len(examples), step):
        batch = data.batch(examples[start : start + step])
        keys = batch.keys[batch.values != 0]
        tally.update(keys, np.column_stack([np.full(len(keys), -1, np.float32), random.random(len(keys), np.float32)]))
    keys = tally.keys()
    counts, tags = tally.lookup(keys).T
    tally.drop()

    kept = np.flatnonzero(counts >= _MIN_OCCURRENCES)
    kept = kept[np.argsort(tags[kept], kind="stable")]
    for start in range(0, len(kept), _ROWS_PER_CALL):
        part = kept[start : start + _ROWS_PER_CALL]
        rows = np.zeros((len(part), architecture.dim), np.float32)
        rows[:, RARITY] = counts[part] ** -0.5
        rows[:, FACTORS] = _FACTOR_DEVIATION * random.standard_normal(rows[:, FACTORS].shape, np.float32)
        table.put(keys[part], rows)

    shared = np.zeros((architecture.fields, architecture.dim), np.float32)
    shared[:, RARITY] = _SHARED_ROW_OCCURRENCES**-0.5
    table.put(rare_keys(np.arange(architecture.fields)), shared)


def unseen_shares(table: rt.Table, data: Dataset, examples: Indices) -> list[float]:
    """For each column, the share of these examples whose value has no row. libFM and libffm have no columns."""
    if not isinstance(data, ColumnData):
        return []
    sample = data.keys[examples[:: len(examples) // _SAMPLE_EXAMPLES + 1]]
    return [float(np.mean(table.lookup(keys)[:, RARITY] == 0)) for keys in sample.T]


def warn_of_unseen(path: str, table: rt.Table, data: Dataset, schema: Schema) -> None:
    """Point out columns whose values were familiar in training and are not in this file."""
    if len(data.labels) < _ENOUGH_TO_JUDGE:
        return
    for column, share in zip(schema.columns, unseen_shares(table, data, np.arange(len(data.labels))), strict=True):
        if share >= 0.9 and column.unseen <= 0.5:
            print(
                f"Warning: {path}: {share:.0%} of the values in column {column.name!r} are new to the model. Check "
                "that they are written as in the training file: spreadsheets rewrite dates and long ids.",
                file=sys.stderr,
            )

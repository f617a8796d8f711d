"""Gives a row to every feature that training sees often enough to learn."""

import numpy as np

import ringtable as rt
from ringtable.recipes.dataset import Dataset, Indices
from ringtable.recipes.model import FACTORS, RARITY, Architecture, examples_per_call, rare_keys

_MIN_OCCURRENCES = 2  # rarer values share a row per field, which so learns what to expect of an unseen value
_SHARED_ROW_OCCURRENCES = 100
_FACTOR_DEVIATION = 0.1
_ROWS_PER_CALL = 1 << 16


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

"""Scores a file with a saved model."""

from collections.abc import Iterator

import numpy as np
from threadpoolctl import threadpool_limits

from ringtable.recipes import reading
from ringtable.recipes.dataset import private_array
from ringtable.recipes.model import Model
from ringtable.recipes.objective import Reals
from ringtable.recipes.preparation import own_job
from ringtable.recipes.schema import ReadOptions
from ringtable.recipes.state import State
from ringtable.recipes.vocabulary import warn_of_unseen

_ROWS_PER_PART = 1 << 16


def predict(directory: str, file: str, options: ReadOptions) -> Iterator[Reals]:
    """Yield a click probability or a rating for every row, in order. A bad row stops it before the first."""
    with own_job("predict") as job, threadpool_limits(1):
        state = State.load(directory, job)
        data, _ = reading.read(file, options, private_array, schema=state.schema, labelled=False)
        warn_of_unseen(file, state.best_table, data, state.schema)
        model, rows = Model(state.architecture), len(data.labels)
        for start in range(0, rows, _ROWS_PER_PART):
            examples = np.arange(start, min(start + _ROWS_PER_PART, rows))
            terms = model.terms(state.best_table, state.best_dense, data, examples)
            yield state.objective.predict(terms, state.progress.blend)

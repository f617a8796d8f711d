"""What happens once, before the workers start: reading the files, splitting the examples, making the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from secrets import token_hex
from typing import Any

import numpy as np
import xxhash

import ringtable as rt
from ringtable.recipes import reading
from ringtable.recipes.dataset import Allocate, Dataset, Floats, Indices
from ringtable.recipes.errors import InputError
from ringtable.recipes.model import Architecture, Model, examples_per_call
from ringtable.recipes.objective import Objective
from ringtable.recipes.schema import ReadOptions, Schema
from ringtable.recipes.state import BEST_TABLE, LIVE_TABLE, Command, Progress, Settings, State
from ringtable.recipes.synthetic import click_log
from ringtable.recipes.training import FIRST_ACCUMULATOR, ROW_RATE, Splits
from ringtable.recipes.vocabulary import put_first_rows, unseen_shares

_FEWEST_ROWS = 5


@contextmanager
def own_job(purpose: str) -> Iterator[str]:
    """Name a job that no other run shares, and free its memory afterwards."""
    name = f"{purpose}-{token_hex(4)}"
    try:
        yield name
    finally:
        rt.Job(name).close()


def read_splits(
    file: str | None, test_file: str | None, options: ReadOptions, seed: int, job: str
) -> tuple[Splits, Schema]:
    """Parse the files into shared memory. With no test file, a random fifth of the rows is held out."""
    if file:
        data, schema = reading.read(file, options, _shared("train", job))
    else:
        data, schema = reading.read_arrow(click_log(seed), options, _shared("train", job))
    if len(data.labels) < _FEWEST_ROWS:
        raise InputError(f"{file} has {len(data.labels)} rows, but training needs at least {_FEWEST_ROWS}.")
    examples: Indices = np.arange(len(data.labels), dtype=np.min_scalar_type(len(data.labels)))
    np.random.default_rng([seed, 0]).shuffle(examples)
    # In the order of their labels, evenly spaced examples are a stratified sample.
    examples = examples[np.argsort(data.labels[examples], kind="stable")]
    if test_file:
        test_data, _ = reading.read(test_file, replace(options, format="auto"), _shared("test", job), schema=schema)
        test: Indices = np.arange(len(test_data.labels))
    else:
        test_data = data
        examples, test = _take_evenly(examples, len(examples) // 5)
    train, validation = _take_evenly(examples, max(min(len(examples) // 10, int(20 * len(examples) ** 0.5)), 1))
    parts = {"train": train, "validation": validation, "test": test}
    shared = {name: _share(name, np.sort(part), job) for name, part in parts.items()}
    return Splits(data=data, test_data=test_data, **shared), schema


def first_state(command: Command, settings: Settings, splits: Splits, schema: Schema, job: str) -> State:
    """Make the tables and the dense parameters of an untrained model."""
    random = np.random.default_rng(settings.seed)
    architecture = Architecture(settings.model, schema.fields, settings.factors, _gain(splits.data, splits.train))
    objective = Objective.fit(splits.data.labels[splits.train], clicks=bool(schema.classes))
    dense = Model(architecture).initial_dense(objective.bias, random)

    def make_table(name: str, optimizer: Any) -> rt.Table:
        zeros = rt.initializers.Constant(0.0)
        config = rt.TableConfig(rows=None, dim=architecture.dim, name=name, optimizer=optimizer, initializer=zeros)
        return rt.Table(config, job=job)

    table = make_table(LIVE_TABLE, rt.optim.Adagrad(lr=ROW_RATE, initial_accumulator_value=FIRST_ACCUMULATOR))
    best_table = make_table(BEST_TABLE, rt.optim.SGD())
    put_first_rows(table, architecture, splits.data, splits.train, random, job)
    for column, share in zip(schema.columns, unseen_shares(table, splits.data, splits.validation), strict=True):
        column.unseen = share
    accumulators = np.full_like(dense, FIRST_ACCUMULATOR)
    return State(
        command, fingerprint(splits), schema, architecture, objective, Progress(),
        table, dense, accumulators, best_table, dense.copy(),
    )  # fmt: skip


def share_dense(state: State, job: str) -> None:
    """Move the dense parameters into shared memory, where workers in async mode all write to them."""
    state.dense = _share("dense", state.dense, job)
    state.dense_accumulators = _share("dense_accumulators", state.dense_accumulators, job)


def fingerprint(splits: Splits) -> str:
    """A digest of the parsed training examples and their split."""
    digest = xxhash.xxh3_128()
    for array in (*vars(splits.data).values(), splits.train):
        digest.update(np.ascontiguousarray(array).reshape(-1).data)
    return digest.hexdigest()


def _gain(data: Dataset, examples: Indices) -> float:
    """Scale features so that each meets partners with a total square of at most 3."""
    sample = examples[:: len(examples) // examples_per_call(data) + 1]
    partners = float((data.batch(sample).values ** 2).sum(axis=1).mean()) - 1
    return float((3 / max(partners, 3)) ** 0.5)


def _take_evenly(examples: Indices, count: int) -> tuple[Indices, Indices]:
    """Split off `count` evenly spaced examples. Returns the rest, and them."""
    taken = (2 * np.arange(count) + 1) * len(examples) // (2 * count)
    return np.delete(examples, taken), examples[taken]


def _shared(prefix: str, job: str) -> Allocate:
    return lambda name, shape, dtype: rt.shared_array(f"{prefix}_{name}", shape, dtype, job=job)


def _share(name: str, array: Floats | Indices, job: str) -> Any:
    shared = rt.shared_array(name, array.shape, array.dtype, job=job)
    shared[:] = array
    return shared

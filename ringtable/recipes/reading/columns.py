"""Reads a table of text cells into keys and magnitudes."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from ringtable.recipes.dataset import Allocate, ColumnData, Floats, Keys
from ringtable.recipes.reading import cells
from ringtable.recipes.reading.labels import encode_clicks, find_classes
from ringtable.recipes.reading.roles import choose_columns, find_column
from ringtable.recipes.schema import Column, ReadOptions, Schema, canonical

_QUANTILE_SAMPLE = 200_000
_CHUNK_ROWS = 1 << 16


class Table(Protocol):
    """A file of named columns."""

    path: str
    format: str
    names: list[str]
    header_place: str
    capacity: int  # no fewer than its rows

    def sample(self) -> list[cells.Cells]:
        """The first cells of every column."""

    def blocks(self, positions: list[int]) -> Iterator[list[cells.Cells]]:
        """Yield the cells of these columns, some rows at a time."""

    def where(self, row: int) -> str:
        """Name a row for the user."""


def read_columns(
    table: Table, options: ReadOptions, allocate: Allocate, schema: Schema | None, labelled: bool
) -> tuple[ColumnData, Schema]:
    """Read all rows. With no schema, infer one."""
    training = schema is None
    if schema is None:
        label, columns = choose_columns(table.names, table.sample(), table.format, options, table.header_place)
        schema = Schema(table.format, label, table.names, columns)
    data = _parse(table, schema, allocate, labelled)
    for slot, column in enumerate(schema.numeric):
        if training:
            column.quantiles = _find_quantiles(data.magnitudes[:, slot])
        _rank(column, data.magnitudes[:, slot], data.keys[:, schema.columns.index(column)])
    if training:
        schema.classes = find_classes(data.labels, table.path, table.where)
    if labelled and schema.classes:
        encode_clicks(data.labels, schema.classes, table.where)
    return data, schema


def _parse(table: Table, schema: Schema, allocate: Allocate, labelled: bool) -> ColumnData:
    """Fill in labels and the keys of categories. Numbers wait, as they are, in the place of their magnitudes."""
    names = [schema.label] * labelled + [column.name for column in schema.columns]
    positions = [find_column(table.names, name, table.header_place, ", which the training file has") for name in names]
    sample = table.sample()
    commas = {name: cells.uses_decimal_comma(sample[at]) for name, at in zip(names, positions, strict=True)}
    salts = {name: cells.salt(canonical(name)) for name in names}
    slots = {column.name: slot for slot, column in enumerate(schema.numeric)}
    labels = allocate("labels", (table.capacity,), "float32")
    keys = allocate("keys", (table.capacity, len(schema.columns)), "uint64")
    numbers = allocate("magnitudes", (table.capacity, len(slots)), "float32")

    count = 0
    for block in table.blocks(positions):
        rows = slice(count, count + len(block[0]))

        def where(index: int, start: int = count) -> str:
            return table.where(start + index)

        if labelled:
            labels[rows] = cells.to_labels(block[0], where, commas[schema.label])
        for position, (column, texts) in enumerate(zip(schema.columns, block[labelled:], strict=True)):
            name = column.name
            if column.role != "number":
                keys[rows, position] = cells.to_keys(texts) + salts[name]
            if column.role != "category":
                numbers[rows, slots[name]], bad = cells.to_numbers(texts, commas[name])
                if column.role == "number":
                    advice = "Write it like 1234.5 or leave it empty, or train with the column in --categories."
                    cells.refuse(bad, texts, where, f"in column {name!r} is not a plain number. {advice}")
        count = rows.stop
    magnitude_keys = np.array([cells.salt(f"{canonical(name)} magnitude") for name in slots], np.uint64)
    return ColumnData(labels[:count], keys[:count], numbers[:count], magnitude_keys)


def _find_quantiles(numbers: Floats) -> list[float]:
    """Cut a column into equally full buckets: more of them when there are more rows to fill them."""
    sample = numbers[:: len(numbers) // _QUANTILE_SAMPLE + 1]
    sample = sample[np.isfinite(sample)]
    buckets = int(np.clip(len(numbers) ** (1 / 3), 4, 100))
    quantiles = np.quantile(sample, np.linspace(0, 1, buckets + 1), method="nearest") if len(sample) else [0]
    return [float(quantile) for quantile in quantiles]


def _rank(column: Column, numbers: Floats, keys: Keys) -> None:
    """Replace numbers by their rank, from -1 to 1, which no unit or outlier can upset, and key them by bucket."""
    edges, first, ties = np.unique(column.quantiles, return_index=True, return_counts=True)
    ranks = (2 * first + ties) / len(column.quantiles) - 1
    for start in range(0, len(numbers), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        missing = np.isnan(numbers[rows])
        if column.role == "number":
            buckets = np.searchsorted(edges, numbers[rows], side="right").clip(1, None)
            keys[rows] = np.where(missing, 0, buckets).astype(np.uint64) + cells.salt(canonical(column.name))
        numbers[rows] = np.where(missing, 0, np.interp(numbers[rows], edges, ranks))

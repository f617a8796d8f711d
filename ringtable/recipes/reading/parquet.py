"""Parquet as a table of text cells, so that a value means the same here as in a CSV file."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ringtable.recipes.errors import InputError
from ringtable.recipes.reading.cells import SAMPLE_ROWS, Cells, trim

_BLOCK_ROWS = 1 << 16


class ParquetTable:
    """The columns of a Parquet file. A list or a struct is one value, as its text would be."""

    format = "parquet"

    def __init__(self, path: str, file: Any) -> None:
        self.path = self.header_place = path
        self._file = pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 16)
        self.names: list[str] = self._file.schema_arrow.names
        self.capacity: int = self._file.metadata.num_rows
        if not self.capacity:
            raise InputError(f"{path} has no rows.")

    def sample(self) -> list[Cells]:
        """The first cells of every column."""
        first = next(self._file.iter_batches(SAMPLE_ROWS, use_threads=False))
        return [_as_cells(column) for column in first.columns]

    def blocks(self, positions: list[int]) -> Iterator[list[Cells]]:
        """Yield the cells of these columns, some rows at a time."""
        names = [self.names[position] for position in positions]
        for block in self._file.iter_batches(_BLOCK_ROWS, columns=names, use_threads=False):
            yield [_as_cells(block[name]) for name in names]

    def where(self, row: int) -> str:
        """Name a row for the user."""
        return f"{self.path}, row {row + 1}"


def _as_cells(column: Any) -> Cells:
    if pa.types.is_floating(column.type):  # ids that became floats must not gain an exponent
        with suppress(pa.ArrowInvalid):
            column = column.cast(pa.int64())
    try:
        return trim(column.cast(pa.string()))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # raw bytes, UUIDs, lists and structs
        return trim(pa.array([None if value is None else str(value) for value in column.to_pylist()], pa.string()))

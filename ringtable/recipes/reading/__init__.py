"""Reads a training, test or prediction file into a Dataset. Arrow does the parsing, a block at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ringtable.recipes.dataset import Allocate, Dataset
from ringtable.recipes.errors import InputError
from ringtable.recipes.reading.columns import Table, read_columns
from ringtable.recipes.reading.delimited import DelimitedTable
from ringtable.recipes.reading.parquet import ParquetTable
from ringtable.recipes.reading.source import Source
from ringtable.recipes.reading.sparse import read_sparse, sparse_format
from ringtable.recipes.schema import ReadOptions, Schema


def read(
    path: str, options: ReadOptions, allocate: Allocate, *, schema: Schema | None = None, labelled: bool = True
) -> tuple[Dataset, Schema]:
    """Parse a file into arrays from `allocate`.

    Without `schema` this is a training file, and its schema is inferred. With it, the file is read as that training
    file was. `labelled=False` neither needs nor reads labels.
    """
    with _naming(path):
        source = Source(path, options.encoding)
        kind = options.format
        if kind == "auto":
            kind = "parquet" if source.is_parquet() else sparse_format(source) or "auto"
        if kind == "auto" and schema and not schema.columns:
            kind = schema.format
        sparse = kind in ("libfm", "libffm")
        if schema and (kind != schema.format if sparse else not schema.columns):
            found = kind if sparse else "a table of columns"
            raise InputError(f"{path} is {found}, but the training file was {schema.format}. Use the same format.")
        if sparse:
            return read_sparse(source, kind, options, allocate, schema, labelled)
        table: Table
        if kind == "parquet":
            table = ParquetTable(path, source.seekable())
        else:
            table = DelimitedTable(source, kind, options, schema)
        return read_columns(table, options, allocate, schema, labelled)


def read_arrow(table: Any, options: ReadOptions, allocate: Allocate) -> tuple[Dataset, Schema]:
    """Read training examples from an Arrow table, exactly as if it were a file."""
    file = pa.BufferOutputStream()
    pq.write_table(table, file, compression="none")
    return read_columns(ParquetTable("the table", pa.BufferReader(file.getvalue())), options, allocate, None, True)


@contextmanager
def _naming(path: str) -> Iterator[None]:
    """Put the file's name on the errors of libraries: a truncated gzip stream, a damaged Parquet footer."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from error

"""libFM files (`label index:value ...`) and libffm files (`label field:index:value ...`)."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ringtable.recipes.dataset import Allocate, Floats, Indices, Keys, SparseData
from ringtable.recipes.errors import InputError
from ringtable.recipes.reading import cells
from ringtable.recipes.reading.labels import encode_clicks, find_classes
from ringtable.recipes.reading.source import BLOCK_SIZE, Source
from ringtable.recipes.schema import ReadOptions, Schema

_ENTRY = {"libfm": "index:value", "libffm": "field:index:value"}
_MAX_FIELD = 65535
_MAX_POSITIONS = 100
_FIELD_STRIDE = np.uint64(0x9E3779B97F4A7C15)  # spreads the fields over the keys, for files that number each from 0


class _Block(NamedTuple):
    labels: Floats
    lengths: Indices
    keys: Keys
    values: Floats
    fields: Indices


def sparse_format(source: Source) -> str | None:
    """Tell from the first lines whether this is libfm, libffm or neither."""
    with source.text() as text:
        lines = [line.partition("#")[0].strip() for line in text.read(BLOCK_SIZE).split("\n")[:100]]
    lines = [line for line in lines if len(line.split()) > 1 or ":" in line]
    if lines and ":" not in lines[0] and "\t" in lines[0]:
        return None  # a header, above rows such as `1 <tab> 12:30`
    for kind, entry in _ENTRY.items():
        pattern = re.compile(rf"([\w.+-]+\s+)?(\w+:){{{entry.count(':')}}}{cells.NUMBER}(\s+\S+:\S+|\s*$)")
        if 2 * sum(bool(pattern.match(line)) for line in lines) > len(lines):
            return kind
    return None


def read_sparse(
    source: Source, kind: str, options: ReadOptions, allocate: Allocate, schema: Schema | None, labelled: bool
) -> tuple[SparseData, Schema]:
    """Read all rows. With no schema, infer one."""
    if options.label or options.categories or options.numbers or options.ignore:
        raise InputError(
            f"{source.path} is {kind}: it has no columns for --label, --categories, --numbers or --ignore."
        )
    data = _fill(source, kind, allocate, labelled)

    def where(row: int) -> str:
        numbers = (number for _, numbers in _lines(source) for number in numbers)
        return f"{source.path}, line {next(islice(numbers, row, None))}"

    if schema is None:
        schema = Schema(kind, sparse_fields=_find_fields(data, kind))
        schema.classes = find_classes(data.labels, source.path, where)
    if labelled and schema.classes:
        encode_clicks(data.labels, schema.classes, where)
    # Number the training file's fields from 0. Any other field joins the first.
    renumbered = np.zeros(_MAX_FIELD + 1, np.uint16)
    renumbered[schema.sparse_fields] = np.arange(schema.fields)
    for start in range(0, len(data.fields), BLOCK_SIZE):
        fields = data.fields[start : start + BLOCK_SIZE]
        fields[:] = renumbered[fields]
    return data, schema


def _find_fields(data: SparseData, kind: str) -> list[int]:
    """libfm has no fields. When all rows are equally long, a feature's position serves as one."""
    if kind == "libfm":
        aligned = data.offsets[-1] == data.width * len(data.labels) and data.width <= _MAX_POSITIONS
        return list(range(data.width if aligned else 1))
    seen = np.zeros(_MAX_FIELD + 1, bool)
    seen[data.fields] = True
    return [int(field) for field in np.flatnonzero(seen)]


def _fill(source: Source, kind: str, allocate: Allocate, labelled: bool) -> SparseData:
    lines, colons = source.count(":")
    capacity = colons // _ENTRY[kind].count(":")
    if not lines:
        raise InputError(f"{source.path} is empty.")
    if not capacity:
        raise InputError(f"{source.path} has no {_ENTRY[kind]} entries, so it is not {kind}. Check --format.")
    labels, offsets = allocate("labels", (lines,), "float32"), allocate("offsets", (lines + 1,), "int64")
    keys, values = allocate("keys", (capacity,), "uint64"), allocate("values", (capacity,), "float32")
    fields = allocate("fields", (capacity,), "uint16")
    row = entry = width = 0
    for texts, numbers in _lines(source):
        block = _parse(texts, kind, labelled, source.path, numbers)
        rows, entries = slice(row, row + len(texts)), slice(entry, entry + len(block.keys))
        labels[rows], offsets[1:][rows] = block.labels, entry + np.cumsum(block.lengths)
        keys[entries], values[entries], fields[entries] = block.keys, block.values, block.fields
        row, entry, width = rows.stop, entries.stop, int(block.lengths.max(initial=width))
    if not entry:
        raise InputError(f"{source.path} has no rows with features.")
    return SparseData(labels[:row], offsets[: row + 1], keys[:entry], values[:entry], fields[:entry], width)


def _lines(source: Source) -> Iterator[tuple[cells.Cells, Indices]]:
    """Yield the lines that hold more than a comment, with their numbers."""
    first = 1
    for block in source.blocks():
        lines = pc.split_pattern(pa.array([block.removesuffix("\n")]), "\n").flatten()
        if "#" in block:
            lines = pc.replace_substring_regex(lines, "#.*", "")
        lines = cells.trim(lines)
        filled = cells.as_mask(pc.not_equal(lines, ""))
        yield lines.filter(filled), first + np.flatnonzero(filled)
        first += len(lines)


def _parse(lines: cells.Cells, kind: str, labelled: bool, path: str, numbers: Indices) -> _Block:
    split = pc.ascii_split_whitespace(lines)
    words, starts = split.flatten(), split.offsets.to_numpy()[:-1]
    firsts = words.take(starts)
    has_label = ~cells.as_mask(pc.match_substring(firsts, ":"))
    labels = np.zeros(len(lines), np.float32)
    if labelled:
        labels = cells.to_labels(firsts, lambda index: f"{path}, line {numbers[index]}")
    is_entry = np.ones(len(words), bool)
    is_entry[starts[has_label]] = False
    entries = words.filter(is_entry)
    lengths = split.value_lengths().to_numpy() - has_label

    def refuse(bad: cells.Mask, problem: str) -> None:
        cells.refuse(bad, entries, lambda index: f"{path}, line {numbers.repeat(lengths)[index]}", problem)

    parts = pc.split_pattern(entries, ":")
    count = _ENTRY[kind].count(":") + 1
    refuse(parts.value_lengths().to_numpy() != count, f"is not {_ENTRY[kind]}. Correct the row, or check --format.")
    indices, values = pc.list_element(parts, count - 2), cells.to_numbers(pc.list_element(parts, count - 1))[0]
    refuse(~np.isfinite(values), "does not end in a finite number. Correct the row.")
    keys = cells.to_keys(indices) + cells.salt(kind)
    if kind == "libffm":
        named = cells.to_numbers(pc.list_element(parts, 0))[0]
        refuse(~((named >= 0) & (named <= _MAX_FIELD)), f"does not start with a field from 0 to {_MAX_FIELD}.")
        fields = named.astype(np.uint16)
        keys += fields * _FIELD_STRIDE
    else:
        positions = np.arange(len(entries)) - (np.cumsum(lengths) - lengths).repeat(lengths)
        fields = positions.clip(0, _MAX_FIELD).astype(np.uint16)
    # Values past 1 grow by their logarithm, so that an unscaled count cannot swamp the other features.
    large = np.abs(values) > 1
    values[large] = np.sign(values[large]) * (1 + np.log(np.abs(values[large])))
    return _Block(labels, lengths, keys, values, fields)

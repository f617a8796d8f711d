"""Parsed examples, held in arrays that every worker maps, and the batches cut from them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Keys: TypeAlias = NDArray[np.uint64]
Indices: TypeAlias = NDArray[np.integer[Any]]
Allocate: TypeAlias = Callable[[str, tuple[int, ...], str], NDArray[Any]]
"""Makes a zeroed array from a name, a shape and a dtype, as `rt.shared_array` does."""


def private_array(_name: str, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    """An `Allocate` for data that only this process reads."""
    return np.zeros(shape, dtype)


class Batch(NamedTuple):
    """The features of some examples. Each array is (examples, width); a value of 0 is padding."""

    keys: Keys
    values: Floats
    fields: Indices | None  # None: the j-th feature of every example belongs to field j


@dataclass
class ColumnData:
    """Examples from a table: one key per column, and for numeric columns a magnitude too."""

    labels: Floats
    keys: Keys
    magnitudes: Floats
    magnitude_keys: Keys

    @property
    def width(self) -> int:
        """The most features that one example has."""
        return int(self.keys.shape[1] + self.magnitudes.shape[1])

    def batch(self, examples: Indices) -> Batch:
        """Copy out the features of these examples."""
        columns = self.keys.shape[1]
        keys = np.empty((len(examples), self.width), np.uint64)
        values = np.ones(keys.shape, np.float32)
        keys[:, :columns] = self.keys.take(examples, axis=0)
        keys[:, columns:] = self.magnitude_keys
        values[:, columns:] = self.magnitudes.take(examples, axis=0)
        return Batch(keys, values, None)


@dataclass
class SparseData:
    """Examples of any length, end to end: example i has the entries from offsets[i] to offsets[i + 1]."""

    labels: Floats
    offsets: Indices
    keys: Keys
    values: Floats
    fields: Indices
    width: int

    def batch(self, examples: Indices) -> Batch:
        """Copy out the features of these examples, padded to the longest."""
        starts, stops = self.offsets[examples, None], self.offsets[examples + 1, None]
        entries = starts + np.arange((stops - starts).max(initial=1))
        present = entries < stops
        entries *= present
        return Batch(self.keys[entries], self.values[entries] * present, self.fields[entries])


Dataset: TypeAlias = ColumnData | SparseData

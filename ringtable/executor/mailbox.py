"""Carries values with arrays in them between two processes that take turns."""

import marshal
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringtable.collectives.exchange import Parcel, read_parcel
from ringtable.shm.segment import Segment


class Letter:
    """A value that is known to fit through a mailbox: arrays and plain data, in dicts, lists and tuples."""

    def __init__(self, value: Any) -> None:
        arrays: list[NDArray[Any]] = []

        def set_aside(leaf: Any) -> Any:
            if not isinstance(leaf, np.ndarray):
                return leaf
            arrays.append(leaf)
            return ...

        outline = marshal.dumps(_map_leaves(set_aside, value))
        self.parcel = Parcel([np.frombuffer(outline, np.uint8), *arrays])


class Mailbox:
    """Holds one letter, and grows to the largest so far. It pickles as a handle."""

    def __init__(self, job: str, name: str) -> None:
        self.segment = Segment.open(job, "mailbox", name, 4096, growable=True)

    def write(self, letter: Letter) -> int:
        """Return the length, which the reader needs."""
        self.segment.mapping.grow(letter.parcel.nbytes)
        letter.parcel.write(self.segment.bytes())
        return letter.parcel.nbytes

    def read(self, length: int) -> Any:
        """Return the value, with arrays that are the reader's to keep."""
        self.segment.mapping.cover(length)
        outline, *arrays = read_parcel(self.segment.bytes())
        remaining = iter(arrays)
        return _map_leaves(lambda leaf: next(remaining).copy() if leaf is ... else leaf, marshal.loads(outline.data))


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_leaves(function, entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        entries = [_map_leaves(function, entry) for entry in value]
        return entries if isinstance(value, list) else tuple(entries)
    return function(value)

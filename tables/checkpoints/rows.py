"""Between a store's rows of bytes and the named tensors in a file, which do not depend on the layout in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringtable.tables.checkpoints.manifest import Part
from ringtable.tables.checkpoints.tensors import Tensors
from ringtable.tables.store import Chunk

_KEY = np.dtype(np.uint64)
Shapes = dict[str, tuple[np.dtype[Any], tuple[int, ...]]]


def shapes_of(tensors: Tensors) -> Shapes:
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


def shapes_of_removal(part: Part) -> Shapes:
    return {"keys": (_KEY, (part.rows,))}


@dataclass(frozen=True)
class RowFormat:
    """`weights` and `slots` are structured dtypes over the two halves of a row. Each of their fields is a tensor."""

    weights: np.dtype[Any]
    slots: np.dtype[Any]
    fixed_rows: int | None
    scored: bool = False

    def shapes(self, part: Part) -> Shapes:
        """The tensors that a part must have."""
        fields = {name: half[name] for half in (self.weights, self.slots) for name in half.names or ()}
        if part.first_key is None:
            fields["keys"] = _KEY
        if self.scored:
            fields["scores"] = _KEY
        return {name: (field.base, (part.rows, *field.shape)) for name, field in fields.items()}

    def to_tensors(self, chunk: Chunk) -> Tensors:
        """Views of the chunk."""
        optional = {"keys": chunk.keys, "scores": chunk.scores}
        tensors = {name: column for name, column in optional.items() if column is not None}
        return {**tensors, **_fields(chunk.weights, self.weights), **_fields(chunk.slots, self.slots)}

    def to_chunk(self, tensors: Tensors, part: Part, allocate: Callable[[str, int], NDArray[np.uint8]]) -> Chunk:
        def join(label: str, half: np.dtype[Any]) -> NDArray[np.uint8]:
            names = half.names or ()
            covered = sum(half[name].itemsize for name in names) == half.itemsize
            if len(names) == 1 and covered:
                return tensors[names[0]].reshape(part.rows, -1).view(np.uint8)
            rows = allocate(label, part.rows * half.itemsize).reshape(part.rows, half.itemsize)
            if not covered:
                rows.fill(0)
            for name, field in _fields(rows, half).items():
                field[...] = tensors[name]
            return rows

        return Chunk(
            keys=tensors.get("keys"),
            weights=join("weights", self.weights),
            slots=join("slots", self.slots),
            scores=tensors.get("scores"),
        )


def _fields(rows: NDArray[np.uint8], half: np.dtype[Any]) -> dict[str, NDArray[Any]]:
    return {name: rows.view(half)[:, 0][name] for name in half.names or ()}

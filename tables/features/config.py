"""The description of a feature."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

from ringtable.tables.config import TableConfig
from ringtable.tables.settings import Settings, whole_number

_MAX_LENGTH = 1 << 40


@dataclass(frozen=True, repr=False)
class FeatureConfig(Settings):
    """One input of an `EmbeddingCollection`. Features that are given the same `TableConfig` object share its table.

    With `max_sequence_length`, the ids of an example are not combined, but cut or padded with zeros to that many rows.
    `output_shape` is the shape, without `dim`, of the result for ragged input. With `validate_weights_and_indices`
    off, sparse input of rank 2 has no ids or weights dropped. `name` stands for the feature in error messages.
    """

    table: TableConfig
    _: KW_ONLY
    max_sequence_length: int = 0
    output_shape: Sequence[int] | None = None
    validate_weights_and_indices: bool = True
    name: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.table, TableConfig):
            raise ValueError(f"{self._label('table')} must be a TableConfig, got {self.table!r}")
        length = whole_number(self._label("max_sequence_length"), self.max_sequence_length, 0, _MAX_LENGTH)
        self._set("max_sequence_length", length)
        try:
            self._flags("validate_weights_and_indices")
        except TypeError as error:
            raise ValueError(str(error)) from None  # as for every other bad setting of a feature
        if self.name is not None and not isinstance(self.name, str):
            raise ValueError(f"{self._label('name')} must be a string, got {self.name!r}")
        if self.output_shape is not None:
            self._check_output_shape()

    def _check_output_shape(self) -> None:
        label = self._label("output_shape")
        if not isinstance(self.output_shape, Iterable):
            raise ValueError(f"{label} must be a sequence of lengths, got {self.output_shape!r}")
        shape = tuple(whole_number(f"{label}: each length", length, 1, _MAX_LENGTH) for length in self.output_shape)
        if math.prod(shape) > _MAX_LENGTH:
            raise ValueError(f"{label} must have at most {_MAX_LENGTH:,} places, got {list(shape)}")
        self._set("output_shape", shape or None)

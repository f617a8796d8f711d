"""First values of rows.

A row's first value depends only on the table's seed and name and on the row's key. It is the same in every process,
on every instruction set, and for fixed and hashed tables.
"""

import math
from dataclasses import KW_ONLY, dataclass

from ringtable.tables.settings import Settings

__all__ = ["Constant", "Initializer", "Normal", "TruncatedNormal", "Uniform"]


@dataclass(frozen=True, repr=False)
class Initializer(Settings):
    """The base class of the initializers."""

    def _distribution(self, dim: int) -> tuple[int, float, float]:
        """The shape (as `Distribution` in first_values.hpp numbers it), centre and scale of the values."""
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class Constant(Initializer):
    """Every element starts at `value`."""

    value: float = 0.0

    def __post_init__(self) -> None:
        self._real("value")

    def _distribution(self, dim: int) -> tuple[int, float, float]:
        return 0, self.value, 0.0


@dataclass(frozen=True, repr=False)
class Uniform(Initializer):
    """Uniform between `low` and `high`."""

    low: float = -0.05
    high: float = 0.05

    def __post_init__(self) -> None:
        self._real("low")
        self._real("high", least=self.low)

    def _distribution(self, dim: int) -> tuple[int, float, float]:
        return 1, (self.low + self.high) / 2, (self.high - self.low) / 2


@dataclass(frozen=True, repr=False)
class Normal(Initializer):
    """Normal, with standard deviation `std`."""

    std: float = 1.0
    _: KW_ONLY
    mean: float = 0.0

    def __post_init__(self) -> None:
        self._real("std", least=0, below=1e37)
        self._real("mean")

    def _distribution(self, dim: int) -> tuple[int, float, float]:
        return 2, self.mean, self.std


@dataclass(frozen=True, repr=False)
class TruncatedNormal(Initializer):
    """Normal, cut off two `std` from the mean. `std` is 1/sqrt(dim) unless given."""

    std: float | None = None
    _: KW_ONLY
    mean: float = 0.0

    def __post_init__(self) -> None:
        self._real("std", optional=True, least=0, below=1e37)
        self._real("mean")

    def _distribution(self, dim: int) -> tuple[int, float, float]:
        return 3, self.mean, 1 / math.sqrt(dim) if self.std is None else self.std

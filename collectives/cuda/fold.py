"""Launching the reduction kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ringtable.collectives.arrays import OPS, dtype_name
from ringtable.shm.cuda import kernels

MOST_RANKS = 64  # kMostRanks in fold.cu
_FILE = "collectives/cuda/fold.cu"
_PACK = 16


@dataclass(frozen=True)
class Fold:
    """One way of combining the arrays of `ranks` ranks. 16-bit floats are combined in float32."""

    dtype: np.dtype[Any]
    op: str
    ranks: int

    @property
    def partial_bytes(self) -> int:
        return max(self.dtype.itemsize, 4)

    def __call__(
        self, nbytes: int, sources: Sequence[int], targets: Sequence[int], partial: int = 0, next_partial: int = 0
    ) -> None:
        """Queue the work of `struct Fold` on `nbytes` of each source. Partial results lie at multiples of 32 bytes."""
        count = nbytes // self.dtype.itemsize
        packs = 0 if any(address % _PACK for address in (*sources, *targets)) else nbytes // _PACK
        work = kernels.by_value(
            f"2q4i2Q{len(sources)}Q{8 * (MOST_RANKS - len(sources))}x{len(targets)}Q{8 * (MOST_RANKS - len(targets))}x",
            *(count, packs, OPS.index(self.op), self.ranks, len(sources), len(targets), partial, next_partial),
            *sources,
            *targets,
        )
        kernels.launch(_FILE, f"fold_{dtype_name(self.dtype)}", packs or count, work)


def compile_kernels() -> None:
    kernels.kernel(_FILE, "fold_float32")

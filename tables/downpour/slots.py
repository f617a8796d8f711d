"""A worker's view of one sparse table: from a batch to pulled rows, and from their gradients to pushed records."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringtable.tables.downpour.inputs import host_array
from ringtable.tables.downpour.sparse import CLICK, GRADS, SHOW, SLOT, SparseTable
from ringtable.tables.downpour.table import Push
from ringtable.tables.features.inputs import Ragged, checked_offsets, from_arrow


@dataclass(frozen=True)
class Slots:
    """Slot i has its keys under `keys[i]` in a batch, and its rows and their gradients under `values[i]`."""

    table: SparseTable
    keys: list[str]
    values: list[str]
    padding_key: int | None
    scale_by_batch_size: bool

    def pull(self, batch: Mapping[str, Any]) -> dict[str, NDArray[np.float32]]:
        slots = [self._read(batch, name)[0] for name in self.keys]
        keys = np.concatenate(slots, axis=None)
        rows = self.table.pull(keys)
        if self.padding_key is not None:
            rows[keys == self.padding_key] = 0
        pulled, start = {}, 0
        for name, slot in zip(self.values, slots, strict=True):
            pulled[name] = rows[start : start + slot.size].reshape(*slot.shape, rows.shape[1])
            start += slot.size
        return pulled

    def prepare(self, batch: Mapping[str, Any], grads: Mapping[str, Any], labels: NDArray[Any]) -> Push:
        slots = [self._read(batch, name) for name in self.keys]
        keys = np.concatenate([slot for slot, _ in slots], axis=None)
        records = np.empty((len(keys), GRADS + 1 + self.table.config.embedx_dim), np.float32)
        records[:, SHOW] = 1
        start, views = 0, {}
        for number, (slot, counts) in enumerate(slots):
            examples, name = len(slot) if isinstance(counts, int) else len(counts), self.values[number]
            if examples != len(labels):
                raise ValueError(
                    f"Slot {self.keys[number]!r} has {examples} examples, but there are {len(labels)} labels."
                )
            part = records[start : start + slot.size]
            start += slot.size
            part[:, SLOT] = number
            part[:, CLICK] = labels.repeat(counts)
            views[name] = part.reshape(*slot.shape, records.shape[1])[..., GRADS:]
            views[name][...] = self._gradient(grads, name, slot.shape)
        if self.scale_by_batch_size:
            with np.errstate(over="ignore"):  # the check for finite values reports it
                records[:, GRADS:] *= len(labels)
        if self.padding_key is not None and (padding := keys == self.padding_key).any():
            records[padding] = 0  # in the views, so that padding is never blamed
            keys, records = keys[~padding], records[~padding]
        if not np.isfinite(records).all():
            for name, view in views.items():
                self.table._reader.require_finite(f"the gradient of the w and x of {name!r}", view)
        return self.table._native, keys, records

    def _read(self, batch: Mapping[str, Any], name: str) -> tuple[NDArray[np.uint64], int | NDArray[np.int64]]:
        """The slot's keys, and how many of them each example has."""
        if name not in batch:
            raise ValueError(f"The batch lacks the slot {name!r}. It has {list(batch)}.")
        try:
            given = from_arrow(batch[name])
            ragged = isinstance(given, Ragged)
            keys = self.table._reader.keys(given.values if ragged else given)
            if not keys.ndim or (ragged and keys.ndim > 1):
                raise ValueError(
                    "A slot must be an array with a row for each example, or a Ragged of 1-D values, "
                    f"but the keys have shape {keys.shape}."
                )
            return keys, np.diff(checked_offsets(given.offsets, keys.size)) if ragged else math.prod(keys.shape[1:])
        except (TypeError, ValueError) as error:
            error.add_note(f"This is slot {name!r} of the batch.")
            raise

    def _gradient(self, grads: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """That of w and x."""
        what, width = f"the gradient of {name!r}", 1 + self.table.config.embedx_dim
        if name not in grads:
            raise ValueError(f"Table {self.table.name!r}: {what} is missing. Pass one for all that pull() returns.")
        given, shapes = host_array(grads[name]), ((*shape, width + 2), (*shape, width))
        if given.shape not in shapes:
            raise ValueError(
                f"Table {self.table.name!r}: {what} must have shape {shapes[0]}, as pulled, or {shapes[1]}, "
                f"not {given.shape}."
            )
        return self.table._reader.floats(what, given, given.shape)[..., -width:]

"""A table's rows and optimizer state as tensors, for state dicts."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ringtable.shm.interop import as_numpy, off_gpu
from ringtable.tables.store import paused
from ringtable.tables.table import Table
from ringtable.torch.tensors import as_tensor, on_current_stream


def fields_of(table: Table) -> tuple[str, ...]:
    return ("weight",) if table.config.rows else ("keys", "weight")


def rows_of(table: Table) -> dict[str, torch.Tensor]:
    keys = table.keys()
    with on_current_stream(torch.device(table.config.device)):
        return {**_saved_keys(table, keys), "weight": as_tensor(table.lookup(keys))}


def replace_rows(table: Table, weight: torch.Tensor, keys: torch.Tensor | None = None) -> None:
    ids = _loaded_keys(table, keys)
    _check_shape(table, "rows", weight, (len(ids), table.config.dim))
    if keys is not None:
        table.remove(np.setdiff1d(table.keys(), ids))
    with on_current_stream(torch.device(table.config.device)):
        table.put(ids, as_numpy(weight.cpu()))


def slots_of(table: Table) -> dict[str, Any]:
    keys = table.keys()
    slots = {name: as_tensor(off_gpu(slot)) for name, slot in table.slots(keys).items()}
    return {"step": table.version, **_saved_keys(table, keys), "slots": slots}


def replace_slots(table: Table, saved: dict[str, Any]) -> None:
    keys, store = _loaded_keys(table, saved.get("keys")), table._store
    expected = table.slots(keys[:0])
    if expected.keys() != saved["slots"].keys():
        raise ValueError(f"Table {table.name!r} has the slots {list(expected)}, not {list(saved['slots'])}.")
    for name, slot in expected.items():
        _check_shape(table, name, saved["slots"][name], (len(keys), *slot.shape[1:]))
    if expected and len(keys):
        columns = [as_numpy(saved["slots"][name].cpu().float()).reshape(len(keys), -1) for name in expected]
        if table.config.rows is None:
            absent = np.setdiff1d(keys, table.keys())
            table.put(absent, table.lookup(absent))
        with paused([store]):  # whole rows are written back, so their weights must not change meanwhile
            for chunk in store.export():
                assert chunk.keys is not None
                places = np.searchsorted(keys, chunk.keys).clip(max=len(keys) - 1)
                found = keys[places] == chunk.keys
                chunk.slots[found] = np.hstack([column[places[found]] for column in columns]).view(np.uint8)
                store.restore(chunk, paused=True)
    store.version = saved["step"]


def _saved_keys(table: Table, keys: NDArray[np.uint64]) -> dict[str, torch.Tensor]:
    return {} if table.config.rows else {"keys": as_tensor(keys.view(np.int64))}


def _loaded_keys(table: Table, keys: torch.Tensor | None) -> NDArray[np.uint64]:
    if (keys is None) != bool(table.config.rows):
        raise ValueError(f"Of table {table.name!r} and its saved state, only one is hashed.")
    return table.keys() if keys is None else as_numpy(keys.cpu()).astype(np.uint64)


def _check_shape(table: Table, what: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"Table {table.name!r} needs {what} of shape {shape}, not {tuple(tensor.shape)}.")

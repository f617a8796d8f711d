"""Asynchronous table calls that involve a GPU. They run on the handle's lane, on a stream of their own."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import cupy
import numpy as np

from ringtable import _native
from ringtable.shm.cuda import runtime as gpu
from ringtable.shm.interop import on_gpu
from ringtable.shm.requests import Request
from ringtable.tables import inputs
from ringtable.tables.cuda import lookups, updates
from ringtable.tables.cuda.bags import as_target

if TYPE_CHECKING:
    from ringtable.tables.table import Table


def lookup_async(table: "Table", ids: Any, out: Any) -> Request[Any]:
    ids = gpu.as_cupy(ids) if on_gpu(ids) else inputs.as_ids(table.config, ids)
    shape = (*ids.shape, table.config.dim)
    device = lookups.home(table, ids if on_gpu(ids) else out)
    if out is None:
        with device:  # here, since CuPy's pool orders the reuse of memory by the stream that it was taken on
            out = cupy.empty(shape, np.float32)
    target = as_target(table.config, out, shape)
    part = (table, ids, None, None, None, target)
    return _submit(table, device, [ids, target], lambda: lookups.lookup_many([part]), out)


def update_async(table: "Table", ids: Any, grads: Any, lr: float | None) -> Request[Any]:
    """For a table on a GPU."""
    ids, grads = (gpu.as_cupy(given) if on_gpu(given) else given for given in (ids, grads))
    part = (table, ids, None, None, None, grads)
    device = lookups.store_of(table).device
    return _submit(table, device, [ids, grads], lambda: updates.update_many([part], lr, None, "sum"), None)


@functools.cache
def _stream(_device: int) -> Any:
    return cupy.cuda.Stream(non_blocking=True)


def _submit(table: "Table", device: Any, arrays: list[Any], work: Callable[[], object], result: Any) -> Request[Any]:
    issued = []
    for array in filter(on_gpu, arrays):
        with array.device:
            issued.append(cupy.cuda.Event(block=True, disable_timing=True))
            issued[-1].record()

    def in_background() -> None:
        with device, _stream(device.id):
            for event in issued:
                event.synchronize()
            work()

    return table._lane.submit(_native.Task(in_background), result=result)

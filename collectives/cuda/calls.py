"""The methods of `Group` for arrays on a GPU: checking the arguments, and agreeing on the call.

A label names no GPU, since each rank has its own. It differs from every label of a call on host arrays.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from ringtable._native import Collective, Task
from ringtable.collectives import arrays
from ringtable.collectives.batching import even_bounds
from ringtable.collectives.cuda import algorithms
from ringtable.collectives.cuda.algorithms import Span
from ringtable.collectives.cuda.fold import MOST_RANKS, Fold
from ringtable.collectives.cuda.link import Link
from ringtable.collectives.group import Group, _reason
from ringtable.shm.cuda import runtime as gpu
from ringtable.shm.cuda.runtime import DeviceArray
from ringtable.shm.interop import on_gpu
from ringtable.shm.lane import Lane
from ringtable.shm.requests import Request


def allreduce(group: Group, x: Any, op: str, out: Any, algorithm: str) -> None:
    with group._checking():
        source, target = _source_and_target(group, x, op, out, algorithm)
    run = _allreduce_work(group, source, target, op, algorithm)
    group._idle()
    with source.device:
        run()


def allreduce_async(group: Group, lane: Lane, x: Any, op: str, out: Any, algorithm: str) -> Request[Any]:
    """The work runs on a stream of its own, after what the caller has queued so far."""
    try:
        source, target = _source_and_target(group, x, op, out, algorithm)
    except Exception as error:
        lane.submit(group._communicator.refusal_task(_reason(error)), cancellable=False)
        raise
    run = _allreduce_work(group, source, target, op, algorithm)
    background = group._link.background
    with source.device:
        issued = cupy.cuda.Event(disable_timing=True)
        issued.record()

    def in_background() -> None:
        with source.device, background:
            background.wait_event(issued)
            run()

    return lane.submit(Task(in_background), result=x if out is None else out, cancellable=False)


def _source_and_target(group: Group, x: Any, op: str, out: Any, algorithm: str) -> tuple[DeviceArray, DeviceArray]:
    source = _array(group, x, "x")
    target = source if out is None or out is x else _array(group, out, "out")
    _check_writable(target, "x" if target is source else "out")
    if source.dtype != target.dtype:
        raise TypeError(f"out must have the dtype of x, {source.dtype}, not {target.dtype}.")
    if source.shape != target.shape or source.device.id != target.device.id:
        raise ValueError(f"out must be like x, {_where(source)}, not {_where(target)}.")
    arrays.checked_reduction(source.dtype, op, algorithm)
    return source, target


def _allreduce_work(
    group: Group, source: DeviceArray, target: DeviceArray, op: str, algorithm: str
) -> Callable[[], None]:
    label = f"{arrays.dtype_name(source.dtype)}[{source.size}] on a GPU, op={op!r}, algorithm={algorithm!r}"
    link = _link(group, Collective.allreduce, label, source.device.id)
    communicator, fold = group._communicator, Fold(source.dtype, op, group.size)

    def run() -> None:
        with link.call(Collective.allreduce):
            read = gpu.packed(source)
            written = target if target.flags.c_contiguous else read if read is not source else _like(source)
            if 0 < abs(read.data.ptr - written.data.ptr) < read.nbytes:
                read = read.copy()
            link.announce()
            communicator.agree(Collective.allreduce, label)
            own = np.array([*link.place_of(read), *link.place_of(written)])
            places = _gather_numbers(group, Collective.allreduce, own)
            if algorithm == "ring":
                algorithms.allreduce_ring(link, fold, _span(read), written.data.ptr)
            elif own[0] and own[2] and (places[:, ::2] == own[::2]).all():
                sources, targets = (_counterparts(link, places[:, column : column + 2]) for column in (0, 2))
                algorithms.allreduce_in_buffers(link, fold, read.nbytes, sources, targets)
            else:
                algorithms.allreduce_staged(link, fold, _span(read), written.data.ptr)
            if written is not target:
                cupy.copyto(target, written)

    return run


def broadcast(group: Group, x: Any, root: int) -> None:
    with group._checking():
        array = _array(group, x, "x")
        if root != group.rank:
            _check_writable(array, "x")
    label = f"{arrays.dtype_name(array.dtype)}[{array.size}] on a GPU, root={root}"
    link = _link(group, Collective.broadcast, label, array.device.id)
    group._idle().agree(Collective.broadcast, label)
    with array.device, link.call(Collective.broadcast):
        whole = gpu.packed(array)
        algorithms.spread(link, [_span(whole) if rank == root else Span(0, 0) for rank in range(group.size)])
        if whole is not array and root != group.rank:
            cupy.copyto(array, whole)


def allgather(group: Group, x: Any) -> DeviceArray:
    with group._checking():
        array = _array_of_rows(group, x, "x")
    label = f"{arrays.describe_rows(array)} on a GPU"
    link = _link(group, Collective.allgather, label, array.device.id)
    bounds = [0, *itertools.accumulate(group._idle().allgather_number(Collective.allgather, label, len(array)))]
    with array.device:
        with group._checking():
            array, joined = gpu.packed(array), _like(array, bounds[-1])
        group._communicator.agree(Collective.allgather, None)
        with link.call(Collective.allgather):
            parts = _split(joined, bounds)
            gpu.copy(parts[group.rank].address, *_span(array))
            algorithms.spread(link, parts)
    return joined


def reduce_scatter(group: Group, x: Any, op: str) -> DeviceArray:
    with group._checking():
        array = _array_of_rows(group, x, "x")
        arrays.checked_reduction(array.dtype, op)
        bounds = even_bounds(len(array), group.size)
        with array.device:
            array, part = gpu.packed(array), _like(array, bounds[group.rank + 1] - bounds[group.rank])
    label = f"{arrays.dtype_name(array.dtype)}{list(array.shape)} on a GPU, op={op!r}"
    link = _link(group, Collective.reduce_scatter, label, array.device.id)
    group._idle().agree(Collective.reduce_scatter, label)
    with array.device, link.call(Collective.reduce_scatter):
        algorithms.reduce_scatter(link, Fold(array.dtype, op, group.size), _split(array, bounds), part.data.ptr)
    return part


def alltoall(group: Group, parts: Sequence[Any]) -> list[DeviceArray]:
    with group._checking():
        outgoing = [_array_of_rows(group, part, "each part") for part in parts]
        first, *others = dict.fromkeys(f"{arrays.describe_rows(part)} on cuda:{part.device.id}" for part in outgoing)
        if others:
            raise ValueError(f"The parts may differ only in length, but have {first} and {others[0]}.")
    like = outgoing[0]
    label = f"{arrays.describe_rows(like)} on a GPU"
    link = _link(group, Collective.alltoall, label, like.device.id)
    group._idle().agree(Collective.alltoall, label)
    lengths = _gather_numbers(group, Collective.alltoall, np.array([len(part) for part in outgoing]))
    with like.device:
        with group._checking():
            outgoing = [gpu.packed(part) for part in outgoing]
            incoming = [_like(like, length) for length in lengths[:, group.rank].tolist()]
        group._communicator.agree(Collective.alltoall, None)
        with link.call(Collective.alltoall):
            longest = int(lengths.max()) * _row_bytes(like)
            algorithms.alltoall(link, list(map(_span, outgoing)), list(map(_span, incoming)), longest)
    return incoming


def zeros(group: Group, shape: tuple[int, ...], dtype: np.dtype[Any], device: int) -> DeviceArray:
    with group._checking():
        _check_device(group, gpu.checked_device(device), "The buffer")
    label = f"{dtype}{list(shape)} on a GPU"
    link = _link(group, Collective.buffer, label, device)
    group._idle().agree(Collective.buffer, label)
    with cupy.cuda.Device(device):
        return link.zeros(group, shape, dtype, math.prod(shape) * dtype.itemsize)


def _link(group: Group, collective: Collective, label: str, device: int) -> Link:
    if group._link is None:
        group._idle().agree(collective, label)
        with cupy.cuda.Device(device):
            group._link = Link(group, device)
    link: Link = group._link
    return link


def _check_device(group: Group, device: int, name: str) -> None:
    if group.size > MOST_RANKS:
        raise ValueError(f"Collectives on GPUs take at most {MOST_RANKS} ranks, not {group.size}. Use host arrays.")
    if group._link is not None and group._link.device != device:
        raise ValueError(
            f"{name} is on cuda:{device}, but this rank has used this group with cuda:{group._link.device}. "
            "Keep to one GPU, or get a second group from group.split."
        )


def _array(group: Group, value: Any, name: str) -> DeviceArray:
    if not on_gpu(value):
        raise TypeError(f"{name} must be on a GPU like the other arrays of this call, but is {type(value).__name__}.")
    array = gpu.as_cupy(value)
    _check_device(group, array.device.id, name)
    return array


def _array_of_rows(group: Group, value: Any, name: str) -> DeviceArray:
    array = _array(group, value, name)
    if array.ndim == 0:
        raise ValueError(f"{name} has no axis 0 to be split or joined on. Reshape it to (1,).")
    return array


def _check_writable(array: DeviceArray, name: str) -> None:
    if array.size and any(
        stride == 0 and length > 1 for stride, length in zip(array.strides, array.shape, strict=True)
    ):
        raise ValueError(f"{name} has elements that share memory (strides {array.strides}). Pass a copy.")


def _where(array: DeviceArray) -> str:
    return f"of shape {array.shape} on cuda:{array.device.id}"


def _like(array: DeviceArray, rows: int | None = None) -> DeviceArray:
    return cupy.empty(array.shape if rows is None else (rows, *array.shape[1:]), array.dtype)


def _span(array: DeviceArray) -> Span:
    return Span(array.data.ptr, array.nbytes)


def _row_bytes(array: DeviceArray) -> int:
    return int(math.prod(array.shape[1:]) * array.itemsize)


def _split(array: DeviceArray, bounds: Sequence[int]) -> list[Span]:
    row = _row_bytes(array)
    return [Span(array.data.ptr + start * row, (end - start) * row) for start, end in itertools.pairwise(bounds)]


def _gather_numbers(group: Group, collective: Collective, own: Any) -> Any:
    everyone = np.empty((group.size, len(own)), own.dtype)
    group._communicator.allgather(collective, own, [own.nbytes] * group.size, everyone)
    return everyone


def _counterparts(link: Link, places: Any) -> list[int]:
    """Where every rank's array lies, given a buffer's number and an offset for each."""
    return [link.buffers[number].parts[rank].address + offset for rank, (number, offset) in enumerate(places.tolist())]

"""Choosing a GPU, and moving arrays on it. All work goes on CuPy's current stream."""

import contextlib
import functools
import math
import os
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

DeviceArray: TypeAlias = Any  # cupy.ndarray, which has no annotations
_MOST_PINNED = 256 << 20  # the pool keeps what it has given out


@functools.cache
def bus_ids() -> tuple[str, ...]:
    """The visible GPUs. Unlike their numbers, these names do not depend on CUDA_VISIBLE_DEVICES."""
    return tuple(map(runtime.deviceGetPCIBusId, range(runtime.getDeviceCount())))


def checked_device(device: int) -> int:
    try:
        count = len(bus_ids())
    except runtime.CUDARuntimeError as error:
        raise ValueError(f"cuda:{device} cannot be used ({error}). Check nvidia-smi, or use device='cpu'.") from None
    if device >= count:
        raise ValueError(f"There is no cuda:{device}: this process sees {count} GPUs. Check CUDA_VISIBLE_DEVICES.")
    return device


def when_collected(thing: object, release: Callable[[], object]) -> None:
    """Call `release` on the GPU that is current now: but not in a forked child, nor at exit, which frees everything."""
    born, device = os.getpid(), runtime.getDevice()

    def run() -> None:
        if os.getpid() == born:
            # A context that an error has ruined can release nothing, and has already told its user.
            with contextlib.suppress(runtime.CUDARuntimeError), cupy.cuda.Device(device):
                release()

    weakref.finalize(thing, run).atexit = False


def as_cupy(array: Any) -> DeviceArray:
    """A CuPy view of an array on a GPU. DLPack makes the current stream wait for that of the array's library."""
    if isinstance(array, cupy.ndarray):
        return array
    return cupy.from_dlpack(array.detach() if hasattr(array, "detach") else array)


def pinned_like(array: DeviceArray) -> NDArray[Any]:
    """A host array from CuPy's pool of pinned memory, which crosses the bus at its full speed."""
    with array.device:
        memory = cupy.cuda.alloc_pinned_memory(max(array.nbytes, 1))
    host: NDArray[Any] = np.frombuffer(memory, np.uint8, array.nbytes).view(array.dtype).reshape(array.shape)
    return host


def to_host(array: Any) -> NDArray[Any]:
    array = as_cupy(array)
    host = pinned_like(array) if array.nbytes <= _MOST_PINNED else np.empty(array.shape, array.dtype)
    with array.device:
        array = packed(array)
        download(host, array.data.ptr)
    return host


def download(array: NDArray[Any], address: int) -> None:
    """Fill a contiguous host array."""
    copy(array.ctypes.data, address, array.nbytes)
    synchronize()


def to_device(array: NDArray[Any]) -> DeviceArray:
    """A contiguous copy on the current GPU. `array` may be changed as soon as this returns."""
    result = cupy.empty(array.shape, array.dtype)
    upload(result.data.ptr, array)
    return result


def upload(address: int, array: NDArray[Any]) -> None:
    array = np.ascontiguousarray(array)
    copy(address, array.ctypes.data, array.nbytes)
    synchronize()  # a copy from pinned memory, such as a torch DataLoader's, would still be reading


def packed(array: DeviceArray) -> DeviceArray:
    return array if array.flags.c_contiguous else cupy.ascontiguousarray(array)


def brought_here(array: DeviceArray) -> DeviceArray:
    """The array if it is contiguous and on the current GPU, or else a copy that is."""
    if array.device.id == runtime.getDevice():
        return packed(array)
    with array.device:
        array = packed(array)
        synchronize()
    result = cupy.empty(array.shape, array.dtype)
    copy(result.data.ptr, array.data.ptr, array.nbytes)
    synchronize()
    return result


def assign(target: Any, source: Any) -> None:
    """Copy between arrays of one shape and dtype, of which at least one is on a GPU, and wait until that is done."""
    if isinstance(target, np.ndarray):
        target[...] = to_host(source)
        return
    with target.device:
        if isinstance(source, np.ndarray) and target.flags.c_contiguous:
            upload(target.data.ptr, source)
        else:
            cupy.copyto(target, to_device(source) if isinstance(source, np.ndarray) else brought_here(source))
            synchronize()


def view(
    address: int, device: int, owner: object, shape: tuple[int, ...], dtype: np.dtype[Any], kind: Any = cupy.ndarray
) -> DeviceArray:
    """An array over memory that `owner` keeps valid."""
    memory = cupy.cuda.UnownedMemory(address, math.prod(shape) * dtype.itemsize, owner, device)
    return kind(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


def stream() -> int:
    address: int = cupy.cuda.get_current_stream().ptr
    return address


def copy(target: int, source: int, nbytes: int) -> None:
    if nbytes:
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, stream())


def fill(target: int, byte: int, nbytes: int) -> None:
    if nbytes:
        runtime.memsetAsync(target, byte, nbytes, stream())


def synchronize() -> None:
    runtime.streamSynchronize(stream())

"""Choosing a GPU, and moving arrays on it. All work goes on CuPy's current stream."""

import functools
from typing import Any, TypeAlias

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

DeviceArray: TypeAlias = Any  # cupy.ndarray, which has no annotations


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


def as_cupy(array: Any) -> DeviceArray:
    """A CuPy view of an array on a GPU. DLPack makes the current stream wait for that of the array's library."""
    if isinstance(array, cupy.ndarray):
        return array
    return cupy.from_dlpack(array.detach() if hasattr(array, "detach") else array)


def to_host(array: Any) -> NDArray[Any]:
    array = as_cupy(array)
    with array.device:
        host: NDArray[Any] = array.get()
    return host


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


def view(
    address: int, device: int, owner: object, shape: tuple[int, ...], dtype: np.dtype[Any], kind: Any = cupy.ndarray
) -> DeviceArray:
    """An array over memory that `owner` keeps valid."""
    memory = cupy.cuda.UnownedMemory(address, int(np.prod(shape)) * dtype.itemsize, owner, device)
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

"""Checking the arrays and options that collectives take."""

import functools
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringtable import _native
from ringtable.shm.interop import BFLOAT16, as_numpy, on_gpu

# In the order of the enums in native/reduce.hpp and native/algorithms.hpp.
DTYPES: tuple[np.dtype[Any], ...] = (np.dtype("f2"), BFLOAT16, *map(np.dtype, ("f4", "f8", "i4", "i8")))
OPS = tuple(map(sys.intern, ("sum", "mean", "max", "min", "prod")))
ALGORITHMS = tuple(map(sys.intern, ("auto", "ring", "direct")))

_native.name_reductions(np.ndarray, tuple(dtype.type for dtype in DTYPES), OPS, ALGORITHMS)

dtype_name = functools.lru_cache(str)  # NumPy takes microseconds to word a dtype


def host_array(value: Any, name: str) -> NDArray[Any]:
    """A NumPy view of an argument. Every array that is not NumPy's own comes in through here."""
    if isinstance(value, np.ndarray):
        array = value
    elif on_gpu(value):
        raise TypeError(f"{name} is on a GPU, but this call needs it in host memory. Copy it there.")
    elif hasattr(value, "__dlpack__"):
        array = as_numpy(value)
    else:
        raise TypeError(f"{name} must be a NumPy array or support DLPack, not {type(value).__name__}. Use np.array.")
    if array.dtype.hasobject:
        raise TypeError(f"{name} has dtype {array.dtype}, whose objects belong to one process. Use a numeric dtype.")
    return array


def writable_array(value: Any, name: str) -> NDArray[Any]:
    array = host_array(value, name)
    if not array.flags.writeable:
        raise ValueError(f"{name} is read-only, but the result is written there. Pass a copy.")
    if not array.flags.c_contiguous and any(
        stride == 0 and length > 1 for stride, length in zip(array.strides, array.shape, strict=True)
    ):
        raise ValueError(f"{name} has elements that share memory (strides {array.strides}). Pass a copy.")
    return array


def array_of_rows(value: Any, name: str) -> NDArray[Any]:
    array = host_array(value, name)
    if array.ndim == 0:
        raise ValueError(f"{name} has no axis 0 to be split or joined on. Reshape it to (1,).")
    return array


def source_and_target(x: Any, out: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """What an allreduce reads and writes: one array if they are the same elements, or else two."""
    if out is None or out is x:
        target = writable_array(x, "x")
        return target, target
    source, target = host_array(x, "x"), writable_array(out, "out")
    if source.dtype != target.dtype:
        raise TypeError(f"out must have the dtype of x, {source.dtype}, not {target.dtype}.")
    if source.shape != target.shape:
        raise ValueError(f"out must have the shape of x, {source.shape}, not {target.shape}.")
    if source.ctypes.data == target.ctypes.data and source.strides == target.strides:
        return target, target
    return source, target


def checked_reduction(dtype: np.dtype[Any], op: str, algorithm: str = "auto") -> _native.Reduction:
    if dtype not in DTYPES:
        raise TypeError(f"Arrays of dtype {dtype} cannot be reduced. Convert to one of {', '.join(map(str, DTYPES))}.")
    if op not in OPS:
        raise ValueError(f"op must be one of {', '.join(OPS)}, not {op!r}.")
    if algorithm not in ALGORITHMS:
        raise ValueError(f"algorithm must be one of {', '.join(ALGORITHMS)}, not {algorithm!r}.")
    if op == "mean" and dtype.kind == "i":
        raise TypeError(f"The mean of {dtype} is not an integer. Convert to a float dtype, or use op='sum'.")
    return _native.Reduction(DTYPES.index(dtype), OPS.index(op), ALGORITHMS.index(algorithm))


def describe_rows(array: NDArray[Any]) -> str:
    return f"{dtype_name(array.dtype)} rows of shape {array.shape[1:]}"

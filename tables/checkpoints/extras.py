"""The caller's own arrays, as tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringtable.shm.interop import as_numpy, off_gpu
from ringtable.tables.checkpoints.manifest import Array
from ringtable.tables.checkpoints.tensors import CODES, Tensors

_KEPT_AS_BYTES = "cmMSU"  # complex numbers, times and strings


def checked_extras(extra: Mapping[str, Any] | None) -> dict[str, NDArray[Any]]:
    if extra is None:
        return {}
    if not isinstance(extra, Mapping):
        raise TypeError(f"extra must be a dict from names to arrays, not a {type(extra).__name__}.")
    return {_checked_name(name): _checked_array(name, value) for name, value in extra.items()}


def _checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"The names in extra must be strings, not {name!r}.")
    if name == "__metadata__" or name.encode(errors="replace").decode() != name:
        raise ValueError(f"A safetensors file cannot hold the name {name!r}. Rename that entry of extra.")
    return name


def _checked_array(name: str, value: Any) -> NDArray[Any]:
    array = np.asarray(as_numpy(off_gpu(value)))
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    if array.dtype not in CODES and array.dtype.kind not in _KEPT_AS_BYTES:
        raise TypeError(
            f"extra[{name!r}] must be an array of numbers or strings, not a {type(value).__name__} of dtype "
            f"{array.dtype}. Nothing is pickled: give each array its own name, and other data as json.dumps(data)."
        )
    return array


def extras_to_tensors(arrays: Tensors) -> tuple[Tensors, list[Array]]:
    listed = [Array(name, None if array.dtype in CODES else array.dtype.str) for name, array in arrays.items()]
    as_bytes = {array.name: arrays[array.name][..., None].view(np.uint8) for array in listed if array.numpy_dtype}
    return {**arrays, **as_bytes}, listed


def extras_from_tensors(tensors: Tensors, listed: list[Array]) -> dict[str, NDArray[Any]]:
    def restore(tensor: NDArray[Any], dtype: str | None) -> NDArray[Any]:
        return np.require(tensor.view(dtype)[..., 0], requirements=["ALIGNED"]) if dtype else tensor

    return {array.name: restore(tensors[array.name], array.numpy_dtype) for array in listed}

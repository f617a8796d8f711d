"""Taking arrays from other libraries without a copy."""

import re
import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_DLPACK_GPU = (2, 13)  # CUDA memory, plain and managed


def as_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Like `np.dtype`, and sure to know the name "bfloat16" and torch's dtypes."""
    torch = sys.modules.get("torch")
    if torch and isinstance(dtype, torch.dtype):
        return np.dtype(str(dtype).removeprefix("torch."))
    return np.dtype(dtype)


def gpu_index(device: object) -> int | None:
    """The number in a device such as "cuda:1", or None for "cpu"."""
    found = re.fullmatch(r"cpu|cuda(?::([0-9]+))?", str(device))
    if not found:
        raise ValueError(f"device must be 'cpu' or like 'cuda:0', not {device!r}.")
    return None if found[0] == "cpu" else int(found[1] or 0)


def on_gpu(array: Any) -> bool:
    """Whether this is an array in CUDA memory. Asking loads no library."""
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack_device__"):
        return False
    if (is_cuda := getattr(array, "is_cuda", None)) is not None:  # torch's quick answer
        return bool(is_cuda)
    try:
        return array.__dlpack_device__()[0] in _DLPACK_GPU
    except (TypeError, ValueError, BufferError):  # Arrow's for strings, say; whoever takes the array reports it
        return False


def off_gpu(array: Any) -> Any:
    """A NumPy copy of an array in CUDA memory. Anything else is returned as it is."""
    if not on_gpu(array):
        return array
    from ringtable.shm.cuda.runtime import to_host

    return to_host(array)


def as_numpy(array: Any) -> NDArray[Any]:
    """A NumPy view of a host array: NumPy's own, a torch tensor, or anything with DLPack. A list is copied."""
    if isinstance(array, np.ndarray):
        return array
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        # NumPy's DLPack takes neither bfloat16 nor a tensor that requires a gradient.
        tensor = array.detach()
        view: NDArray[Any] = (
            tensor.view(torch.int16).numpy().view(BFLOAT16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
        )
        return view
    return np.from_dlpack(array) if hasattr(array, "__dlpack__") else np.asarray(array)

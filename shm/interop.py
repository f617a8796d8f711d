"""Taking arrays from other libraries without a copy."""

import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def as_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Like `np.dtype`, and sure to know the name "bfloat16"."""
    return np.dtype(dtype)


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

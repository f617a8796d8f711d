"""Passing between torch's tensors and the arrays that groups and tables work with."""

import contextlib
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import numpy as np
import torch

from ringtable.shm.interop import BFLOAT16, as_numpy

HOST = torch.device("cpu")
_NO_STREAM = contextlib.nullcontext()

Forward = TypeVar("Forward", bound=Callable[..., Any])


def as_array(tensor: torch.Tensor) -> Any:
    """A view that the library takes at once: NumPy's on the host, and the tensor itself on a GPU."""
    if tensor.is_cuda:
        return tensor.detach()
    return as_numpy(tensor) if tensor.requires_grad or tensor.dtype is torch.bfloat16 else tensor.numpy()


def as_tensor(array: Any) -> torch.Tensor:
    """A view of a result, which is a NumPy or a CuPy array."""
    if not isinstance(array, np.ndarray):
        return torch.from_dlpack(array)
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def on_current_stream(device: torch.device) -> AbstractContextManager[object]:
    """A block in which the library's GPU work is ordered on torch's current stream."""
    if device == HOST:
        return _NO_STREAM
    import cupy

    stream: AbstractContextManager[object] = cupy.cuda.Stream.from_external(torch.cuda.current_stream(device))
    return stream


def not_compiled(forward: Forward) -> Forward:
    """Like `torch.compiler.disable`, which would load the compiler on import."""

    @functools.wraps(forward)
    def call(*args: Any, **options: Any) -> Any:
        return (torch.compiler.disable(forward) if torch.compiler.is_compiling() else forward)(*args, **options)

    return cast(Forward, call)

"""A stand-in for the part of CuPy that ringtable uses, for real processes on a machine with no GPU.

It is as unforgiving as CUDA may be: queued work runs only when somebody waits for it, new memory holds rubbish and ends
at a guard page, the host cannot read an array, and what CUDA leaves undefined ends the process.
"""

from cupy import cuda
from cupy._arrays import (
    argsort,
    asarray,
    ascontiguousarray,
    copyto,
    empty,
    from_dlpack,
    get_default_memory_pool,
    ndarray,
    zeros,
)
from cupy._kernels import RawModule

__all__ = [
    "RawModule",
    "argsort",
    "asarray",
    "ascontiguousarray",
    "copyto",
    "cuda",
    "empty",
    "from_dlpack",
    "get_default_memory_pool",
    "ndarray",
    "zeros",
]

"""Jobs, shared memory, waiting, liveness, queues and requests."""

import os

from ringtable import _native
from ringtable.shm.array import shared_array
from ringtable.shm.errors import (
    CheckpointError,
    CollectiveMismatch,
    Error,
    NotFound,
    OutOfSharedMemory,
    PeerDied,
    TableFull,
    Timeout,
    WorkerFailed,
)
from ringtable.shm.job import Job
from ringtable.shm.queues import Queue
from ringtable.shm.requests import Request, wait_all, wait_any

__all__ = [
    "CheckpointError",
    "CollectiveMismatch",
    "Error",
    "Job",
    "NotFound",
    "OutOfSharedMemory",
    "PeerDied",
    "Queue",
    "Request",
    "TableFull",
    "Timeout",
    "WorkerFailed",
    "shared_array",
    "wait_all",
    "wait_any",
]

if _isa := os.environ.get("RINGTABLE_ISA"):
    if _isa not in _native.Isa.__members__:
        raise ValueError(f"RINGTABLE_ISA is {_isa!r}. Unset it, or choose from {list(_native.Isa.__members__)}.")
    _native.set_isa(_native.Isa[_isa])

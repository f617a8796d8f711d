"""Embedding tables in shared memory, and what is built on them."""

from ringtable.tables import initializers, optim
from ringtable.tables.config import TableConfig
from ringtable.tables.hashing import hash_keys

__all__ = [
    "TableConfig",
    "hash_keys",
    "initializers",
    "optim",
]

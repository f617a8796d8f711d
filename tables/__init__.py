"""Embedding tables in shared memory, and what is built on them."""

from ringtable.tables import initializers, optim
from ringtable.tables.config import TableConfig
from ringtable.tables.hashing import hash_keys
from ringtable.tables.table import Table

__all__ = [
    "Table",
    "TableConfig",
    "hash_keys",
    "initializers",
    "optim",
]

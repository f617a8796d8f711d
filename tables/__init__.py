"""Embedding tables in shared memory, and what is built on them."""

from ringtable.tables import downpour, initializers, optim
from ringtable.tables.checkpoints import load, save
from ringtable.tables.config import TableConfig
from ringtable.tables.features import EmbeddingCollection, FeatureConfig, Ragged, Sparse
from ringtable.tables.hashing import hash_keys
from ringtable.tables.service import ParameterClient, ParameterServer
from ringtable.tables.table import Table

__all__ = [
    "EmbeddingCollection",
    "FeatureConfig",
    "ParameterClient",
    "ParameterServer",
    "Ragged",
    "Sparse",
    "Table",
    "TableConfig",
    "downpour",
    "hash_keys",
    "initializers",
    "load",
    "optim",
    "save",
]

"""Features: named inputs that are looked up in a collection of tables."""

from ringtable.tables.features.collection import EmbeddingCollection
from ringtable.tables.features.config import FeatureConfig
from ringtable.tables.features.inputs import Ragged, Sparse

__all__ = ["EmbeddingCollection", "FeatureConfig", "Ragged", "Sparse"]

"""Groups of processes, allreduce and the other collectives, and dividing batches among ranks."""

from ringtable.collectives import metrics
from ringtable.collectives.batching import split_batch
from ringtable.collectives.group import Group
from ringtable.collectives.joining import init

__all__ = ["Group", "init", "metrics", "split_batch"]

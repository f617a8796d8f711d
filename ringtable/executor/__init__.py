"""Data parallelism with one controller: a replica of a model in each of several processes."""

from ringtable.executor.group import ExecutorGroup

__all__ = ["ExecutorGroup"]

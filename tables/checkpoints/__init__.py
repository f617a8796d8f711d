"""Saving tables to a directory, and loading them from it. docs/checkpoints.md describes the format."""

from ringtable.tables.checkpoints.loading import load
from ringtable.tables.checkpoints.saving import save

__all__ = ["load", "save"]

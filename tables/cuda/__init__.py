"""Tables in GPU memory, and calls on host tables with arrays on a GPU. Imported at the first such use."""

from ringtable.tables.cuda import lookups, requests, store, updates

__all__ = ["lookups", "requests", "store", "updates"]

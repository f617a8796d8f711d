"""Tables in GPU memory, and calls on host tables with arrays on a GPU. Imported at the first such use."""

import ringtable.shm.cuda  # noqa: F401 (says what to install if CuPy is missing)
from ringtable.tables.cuda import lookups, requests, store, updates

__all__ = ["lookups", "requests", "store", "updates"]

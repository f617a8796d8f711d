"""Collectives on arrays in GPU memory. `Group` imports this at its first such call."""

import ringtable.shm.cuda  # noqa: F401 (says what to install if CuPy is missing)

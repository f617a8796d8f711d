"""GPU memory that processes share. Importing any module here loads CuPy, so callers do it at first use."""

try:
    import cupy  # noqa: F401
except ImportError as error:
    raise ImportError(
        "ringtable needs CuPy to work on a GPU. Install ringtable[cuda12] or ringtable[cuda13], or use device='cpu'."
    ) from error

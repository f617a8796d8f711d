"""Keys for strings."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray


def hash_keys(strings: Iterable[str | bytes]) -> NDArray[np.uint64]:
    """Return a uint64 key for each string: XXH3-64 of its UTF-8, with seed 0. Bytes are hashed as they are.

    Takes a list, a NumPy array (whose shape is kept), a pandas series or an Arrow array.
    """
    if isinstance(strings, str | bytes):
        raise TypeError(f"hash_keys takes a sequence of strings; for this one, pass [{strings!r:.60}]")
    if isinstance(strings, np.ndarray):
        return hash_keys(strings.ravel().tolist()).reshape(strings.shape)
    items: list[Any] = strings.to_pylist() if hasattr(strings, "to_pylist") else list(strings)
    digest = xxhash.xxh3_64_intdigest
    try:
        return np.fromiter(map(digest, map(str.encode, items)), np.uint64, len(items))
    except TypeError:
        for position, item in enumerate(items):
            if not isinstance(item, str | bytes):
                raise TypeError(f"hash_keys takes strings, but item {position} is {item!r:.60}") from None
    return np.array([digest(item.encode() if isinstance(item, str) else item) for item in items], np.uint64)

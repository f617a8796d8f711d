"""Where a store stood when its content was that of a checkpoint, so that a delta can start from there."""

from typing import Any

from ringtable.tables.checkpoints.manifest import Rows
from ringtable.tables.checkpoints.reading import Checkpoint
from ringtable.tables.store import RowStore

# A manifest cannot know the stores that it is loaded into, so this process remembers them, by their tokens.
_loaded: dict[str, tuple[str, Any]] = {}


def remember_load(store: RowStore, checkpoint: Checkpoint) -> None:
    _loaded[store.segment.token] = checkpoint.manifest.checksum, store.mark()


def recall(store: RowStore, checkpoint: Checkpoint, rows: Rows) -> Any:
    """The best guess at a cursor. The store refuses one that is not its own."""
    checksum, cursor = _loaded.get(store.segment.token, (None, None))
    return cursor if checksum == checkpoint.manifest.checksum else rows.cursor

"""A file on disk, gzipped or not, as bytes or as text."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

import pyarrow as pa

from ringtable.recipes.errors import InputError

BLOCK_SIZE = 1 << 20


class Source:
    """Opens one file any number of times. A first pass sizes the arrays, so that parsing needs no second copy."""

    def __init__(self, path: str, encoding: str) -> None:
        self.path, self.encoding = path, encoding
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise InputError(f"{path} is a folder or a pipe. Give a regular file; it may be gzipped.")
        with open(path, "rb") as file:
            self._compression = "gzip" if file.read(2) == b"\x1f\x8b" else None

    def bytes(self) -> Any:
        """Open the decompressed content as an Arrow stream."""
        return pa.input_stream(pa.OSFile(os.fsencode(self.path)), compression=self._compression)

    def seekable(self) -> Any:
        """Open the content for random access."""
        with self.bytes() as stream:
            return pa.BufferReader(stream.read()) if self._compression else pa.OSFile(os.fsencode(self.path))

    def is_parquet(self) -> bool:
        """Whether the content starts as a Parquet file does."""
        with self.bytes() as stream:
            return bool(stream.read(4) == b"PAR1")

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        """Open the content as text, with every kind of line end as a newline."""
        try:
            with io.TextIOWrapper(self.bytes(), self.encoding) as text:
                yield text
        except UnicodeError as error:
            with io.TextIOWrapper(self.bytes(), "latin-1") as text:
                line = next((n for n, raw in enumerate(text, 1) if not self._decodes(raw)), 1)
            raise InputError(
                f"{self.path}, line {line}: this is not {self.encoding.removesuffix('-sig')} text. Save the file as "
                "CSV in UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16."
            ) from error

    def _decodes(self, raw: str) -> bool:
        return "\ufffd" not in raw.encode("latin-1").decode(self.encoding, "replace")

    def blocks(self) -> Iterator[str]:
        """Yield the text in runs of whole lines."""
        with self.text() as text:
            while block := text.read(BLOCK_SIZE):
                yield block + text.readline()

    def count(self, mark: str) -> tuple[int, int]:
        """Count the lines, and the occurrences of one character."""
        lines = marks = 0
        for block in self.blocks():
            lines += block.count("\n") + (not block.endswith("\n"))
            marks += block.count(mark)
        return lines, marks

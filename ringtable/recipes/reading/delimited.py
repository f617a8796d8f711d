"""CSV, TSV, Criteo and MovieLens files: finds the separator and the header, then lets Arrow parse the rows."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ringtable.recipes.errors import InputError
from ringtable.recipes.reading.cells import FALSE, NUMBER, PADDING, SAMPLE_ROWS, TRUE, Cells, trim
from ringtable.recipes.reading.source import BLOCK_SIZE, Source
from ringtable.recipes.schema import CRITEO, LABEL_NAMES, ReadOptions, Schema, canonical

_SEPARATORS = "\t;,| :"  # the first that fits best wins; a colon stands for the :: of MovieLens
_TITLE_ROWS = 30  # how far down the table may start
_MOVIELENS = ["user", "item", "rating", "timestamp"]
_VALUE = re.compile("|".join([NUMBER, *TRUE, *FALSE]), re.IGNORECASE)


class _Record(NamedTuple):
    line: int  # where it starts
    cells: list[str]

    def has_values(self) -> bool:
        return any(_VALUE.fullmatch(cell) for cell in self.cells)


class DelimitedTable:
    """The columns of a text file. Blank rows, and a title above the table, are skipped."""

    def __init__(self, source: Source, kind: str, options: ReadOptions, schema: Schema | None) -> None:
        self._source, self.path = source, source.path
        self.capacity, self._quotes = source.count('"')
        self._separator = self._find_separator()
        head = list(islice(self._records(), _TITLE_ROWS + SAMPLE_ROWS))
        if not head:
            raise InputError(f"{self.path} is empty.")

        known = {canonical(name) for name in [options.label or "", *(schema.header if schema else [])]}
        known = {name for name in known.union(*LABEL_NAMES) if name and not name.isdecimal()}
        start, has_header = _find_start(head, known)
        self._first = head[start]
        self.header_place = f"{self.path}, line {self._first.line}"
        rows = head[start + has_header :][:SAMPLE_ROWS]
        if not rows:
            raise InputError(f"{self.header_place}: there are no rows below the header.")
        self._start_line, self._has_header = rows[0].line, has_header
        # Some programs end each row with a separator, but not the header.
        spare = all(row.cells[len(self._first.cells) :] == [""] for row in rows)
        self._width = len(self._first.cells) + spare
        for row in rows:
            self._check_width(row)
        self._sample = [list(column) for column in zip(*(row.cells for row in rows), strict=True)]
        if has_header:
            self.format, self.names = "csv", self._first.cells + [""] * spare
        else:
            self.format, self.names = self._name_columns(kind, options, schema)

    def sample(self) -> list[Cells]:
        """The first cells of every column."""
        return [pa.array(column, pa.string()) for column in self._sample]

    def blocks(self, positions: list[int]) -> Iterator[list[Cells]]:
        """Yield the cells of these columns, some rows at a time."""
        breaks_in_cells = False
        try:
            with self._source.bytes() as stream:
                for block in self._open_reader(stream):
                    columns = [trim(block[position]) for position in positions]
                    filled = pc.not_equal(columns[0], "")
                    if filled.false_count:
                        for other in block.columns:
                            filled = pc.or_(filled, pc.not_equal(trim(other), ""))
                        columns = [cells.filter(filled) for cells in columns]
                    if self._quotes and not breaks_in_cells:
                        breaks_in_cells = any(map(_holds_line_break, block.columns))
                    yield columns
        except pa.ArrowInvalid:
            self._check_rows()
            raise
        if breaks_in_cells:
            self._check_rows()  # a stray quote may have swallowed rows

    def where(self, row: int) -> str:
        """Name a row's line for the user. It reads the file again, which only an error is worth."""
        return f"{self.path}, line {next(islice(self._rows(), row, None)).line}"

    def _open_reader(self, stream: Any) -> Any:
        names = [str(position) for position in range(self._width)]
        encoding = codecs.lookup(self._source.encoding).name.removesuffix("-sig")
        return pyarrow.csv.open_csv(
            stream,
            pyarrow.csv.ReadOptions(
                column_names=names, skip_rows=self._start_line - 1, block_size=BLOCK_SIZE, encoding=encoding,
                use_threads=False,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._separator,
                newlines_in_values=self._quotes > 0,
                invalid_row_handler=lambda row: "error" if row.text.strip(PADDING + self._separator) else "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )  # fmt: skip

    def _find_separator(self) -> str:
        with self._source.text() as text:
            lines = list(islice(filter(str.strip, text.read(BLOCK_SIZE).split("\n")), 200))

        def agreeing_rows(separator: str) -> int:
            widths: Counter[int] = Counter()
            if separator != ":" or any("::" in line for line in lines):
                with suppress(csv.Error):
                    widths.update(len(cells) for cells in csv.reader(lines, delimiter=separator) if len(cells) > 1)
            # Spaces also occur inside cells, so they must fit far better than a real separator does.
            return max(widths.values(), default=0) * (1 if separator in " :" else 2)

        return max(_SEPARATORS, key=agreeing_rows)

    def _records(self) -> Iterator[_Record]:
        """Yield every record that is not blank. This is far slower than Arrow, but knows line numbers."""
        csv.field_size_limit(BLOCK_SIZE)
        with self._source.text() as text:
            reader = csv.reader(text, delimiter=self._separator)
            line = 1
            try:
                for raw in reader:
                    cells = [cell.strip(PADDING) for cell in raw]
                    if any(cells):
                        yield _Record(line, cells)
                    line = reader.line_num + 1
            except csv.Error as error:
                raise InputError(f"{self.path}, line {line}: a quote is not closed, or a cell is too long.") from error

    def _rows(self) -> Iterator[_Record]:
        return (record for record in self._records() if record.line >= self._start_line)

    def _check_rows(self) -> None:
        for row in self._rows():
            self._check_width(row)

    def _check_width(self, row: _Record) -> None:
        place = f"{self.path}, line {row.line}"
        if any(self._holds_rows(cell) for cell in row.cells if "\n" in cell):
            raise InputError(f'{place}: a quote is not closed. Close it, or write "" for a quote in a quoted cell.')
        if len(row.cells) != self._width:
            above = "the header" if self._has_header else "the first row"
            raise InputError(
                f"{place}: expected {self._width} columns like {above} (line {self._first.line}), but found "
                f"{len(row.cells)}. Correct the row, and put quotes around any cell that contains {self._separator!r}."
            )

    def _holds_rows(self, cell: str) -> bool:
        """Whether the later lines of a cell are rows of the table, swallowed by a stray quote."""
        counts = [line.count(self._separator) for line in cell.split("\n")[1:] if line]
        whole = sum(count == self._width - 1 for count in counts)
        return whole >= max(2, len(counts) // 2) or (whole > 0 and self._quotes % 2 == 1)

    def _name_columns(self, kind: str, options: ReadOptions, schema: Schema | None) -> tuple[str, list[str]]:
        """Choose the format and the column names of a file that has no header."""
        # Doubled and trailing separators make columns that hold nothing. Criteo's last column may just be missing.
        used = list(range(0, self._width, 2 if self._separator == ":" else 1))
        expected = {len(CRITEO), len(CRITEO) - 1} if schema else {len(CRITEO)}
        if not any(self._sample[used[-1]]) and len(used) not in expected:
            used.pop()
        if schema:
            kind, layouts = schema.format, [[name for name in schema.header if name]]
            layouts += [[name for name in layouts[0] if name != schema.label]]
            if kind == "movielens":
                layouts = [_MOVIELENS[:length] for length in (4, 3, 2)]
        else:
            if kind in ("auto", "csv"):
                kind = self._guess_layout(used, options.label)
            numbered = [f"column {n}" for n in range(1, len(used) + 1)]
            layouts = {"criteo": [CRITEO], "movielens": [_MOVIELENS, _MOVIELENS[:3]]}.get(kind, [numbered])
        names = next((layout for layout in layouts if len(layout) == len(used)), None)
        if names is None:
            raise InputError(
                f"{self.header_place}: found {len(used)} columns and no header, but expected {len(layouts[0])}: "
                f"{', '.join(layouts[0])}."
            )
        named = dict(zip(used, names, strict=True))
        return kind, [named.get(position, "") for position in range(self._width)]

    def _guess_layout(self, used: list[int], label: str | None) -> str:
        """Know Criteo and MovieLens by their shape, unless the label is said or seen to be in another column."""
        if len(used) == len(CRITEO) and label in (None, "1", "label"):
            return "criteo"
        if len(used) in (3, 4):
            distinct = [set(self._sample[position]) for position in used]
            binary = [len(values) == 2 and values <= {"0", "1", "-1"} for values in distinct]
            # With a fourth column, which MovieLens would ignore, a position alone says too little.
            if label == "rating" or (label == "3" and len(used) == 3) or (not label and (binary[2] or not any(binary))):
                return "movielens"
        if not label:
            raise InputError(
                f"{self.header_place}: there is no header, so the label's column is unknown. Add a header, or give "
                "its position, as in --label 1."
            )
        return "csv"


def _holds_line_break(cells: Cells) -> bool:
    text = cells.buffers()[2].to_pybytes()
    return b"\n" in text or b"\r" in text


def _find_start(head: list[_Record], known: set[str]) -> tuple[int, bool]:
    """Find the table's first record, and whether it is a header."""
    width = Counter(len(record.cells) for record in reversed(head)).most_common(1)[0][0]
    top = head[:_TITLE_ROWS]

    def known_names(index: int) -> int:
        """Count the cells that name a column, and do not come again below as values would."""
        below = [record.cells for record in head[index + 1 : index + 50]]
        return sum(
            canonical(cell) in known and not any(cells[position : position + 1] == [cell] for cells in below)
            for position, cell in enumerate(top[index].cells)
        )

    def fills_a_row(record: _Record) -> bool:
        return len(record.cells) == width and 2 * sum(map(bool, record.cells)) > width

    first_row = next((n for n, record in enumerate(top) if fills_a_row(record) and record.has_values()), len(top) - 1)
    named = [n for n in range(first_row + 1) if known_names(n) and sum(map(bool, top[n].cells)) >= min(2, width)]
    if named:
        return max(named, key=lambda n: (len(top[n].cells) == width, known_names(n), n)), True
    for index, record in enumerate(top):
        # A short record that holds a number may be a damaged row, not a title. It must not be skipped.
        if fills_a_row(record) or record.has_values():
            return index, not record.has_values()
    return 0, not top[0].has_values()

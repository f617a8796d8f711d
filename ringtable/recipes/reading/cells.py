"""Turns Arrow arrays of text cells into keys and numbers."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

import ringtable as rt
from ringtable.recipes.dataset import Keys
from ringtable.recipes.errors import InputError

Cells: TypeAlias = Any  # a pyarrow.StringArray
Mask: TypeAlias = NDArray[np.bool_]
Where: TypeAlias = Callable[[int], str]
"""Gives the file and line of a cell from its index."""

SAMPLE_ROWS = 2000  # what a column holds is judged from its first cells
NUMBER = r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n")
TRUE, FALSE = ("true", "t", "yes", "y"), ("false", "f", "no", "n")
PADDING = ' \t\r\n\0\N{NO-BREAK SPACE}"'


def trim(cells: Cells) -> Cells:
    """Strip what surrounds a value. A null becomes an empty cell."""
    return pc.utf8_trim(cells.fill_null(""), PADDING)


def matches(cells: Cells, pattern: str) -> Mask:
    """Which cells match the whole pattern."""
    return as_mask(pc.match_substring_regex(cells, f"^({pattern})$"))


def among(cells: Cells, words: tuple[str, ...]) -> Mask:
    """Which cells are one of these lower-case words, in any case."""
    return as_mask(pc.is_in(pc.ascii_lower(cells), pa.array(words)))


def as_mask(flags: Any) -> Mask:
    """Convert Arrow's booleans to NumPy's."""
    return np.asarray(flags.to_numpy(zero_copy_only=False), bool)


def refuse(bad: Mask, cells: Cells, where: Where, problem: str) -> None:
    """Raise for the first bad cell, if any. `problem` follows the cell's text in the message."""
    if bad.any():
        index = int(bad.argmax())
        text = cells[index].as_py()
        raise InputError(f"{where(index)}: {repr(text[:60]) if text else 'an empty cell'} {problem}")


def salt(name: str) -> np.uint64:
    """The number that keeps one column's keys apart from another's."""
    return np.uint64(rt.hash_keys([name])[0])


def to_keys(cells: Cells) -> Keys:
    """Give each distinct text a 64-bit key. 12 is 12.0, True is true, and both encodings of an accent are one."""
    encoded = cells.dictionary_encode()
    distinct = encoded.dictionary
    if (flags := among(distinct, ("true", "false"))).any():
        distinct = pc.if_else(flags, pc.ascii_lower(distinct), distinct)
    if pc.any(pc.match_substring(distinct, ".")).as_py():
        distinct = pc.replace_substring_regex(distinct, r"^(-?[0-9]+)\.0*$", r"\1")
    # Plain integers are their own keys, which spares hashing them one by one. 007 stays text, apart from 7.
    plain = as_mask(pc.ascii_is_decimal(distinct)) & (pc.binary_length(distinct).to_numpy() < 20)
    plain &= ~as_mask(pc.starts_with(distinct, "0"))
    keys = np.empty(len(distinct), np.uint64)
    keys[plain] = distinct.filter(plain).cast(pa.uint64()).to_numpy()
    texts = distinct.filter(~plain)
    if not pc.all(pc.string_is_ascii(texts)).as_py():
        texts = pc.utf8_normalize(texts, "NFD")
    keys[~plain] = rt.hash_keys(texts.to_pylist())
    found: Keys = keys[encoded.indices.to_numpy()]
    return found


def uses_decimal_comma(sample: Cells) -> bool:
    """Whether some cell has a comma that cannot be a thousands mark, as 3,5 has and 1,234 has not."""
    return bool(matches(sample, r"[-+]?([0-9]+,([0-9]{1,2}|[0-9]{4,})|(0|[0-9]{4,}),[0-9]+)").any())


def to_numbers(cells: Cells, decimal_comma: bool = False) -> tuple[NDArray[np.float32], Mask]:
    """Parse numbers. Returns them, with NaN where there is none, and which cells are neither numbers nor missing."""
    if decimal_comma:  # a point there may be a thousands mark, so it must not parse
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "'"), ",", ".")
    try:
        numbers = pc.if_else(pc.equal(cells, ""), None, cells).cast(pa.float32())
        bad = np.zeros(len(cells), bool)
    except pa.ArrowInvalid:
        valid = matches(cells, f"{NUMBER}|(?i:[-+]?inf(inity)?)")
        numbers = pc.if_else(valid, cells, None).cast(pa.float32())
        bad = ~valid & ~among(cells, MISSING)
    return numbers.to_numpy(zero_copy_only=False, writable=True), bad


def to_labels(cells: Cells, where: Where, decimal_comma: bool = False) -> NDArray[np.float32]:
    """Parse labels: finite numbers, or words for true and false."""
    labels, words = to_numbers(cells, decimal_comma)
    if words.any():
        labels[among(cells, TRUE)] = 1
        labels[among(cells, FALSE)] = 0
    refuse(~np.isfinite(labels), cells, where, "is not a label. Give a number, true or false, or remove the row.")
    return labels

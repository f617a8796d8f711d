"""Chooses the label among a table's columns, and what each of the others is."""

import difflib
import re
from collections import Counter

from ringtable.recipes.errors import InputError
from ringtable.recipes.reading.cells import MISSING, NUMBER, Cells, among, matches
from ringtable.recipes.schema import CRITEO, LABEL_NAMES, Column, ReadOptions, Role, canonical

_IDENTIFIER = re.compile(r"(?!.*(bid|paid)$).*id|user|item|movie|product|customer|sku")
_ROW_NUMBERS = {"id", "index", "row", "unnamed:0", "indexlevel0"}
_WHOLE = r"[-+]?[0-9]{1,15}(\.0*)?"
# Numbers as people format them: 1,234.5 or 1.234,5 or $3.50 or 12.5 kg. Reading one of these stops the run, which
# is better than quietly making a category of every price.
_FORMATTED = r"[-+$€£]?([0-9]+|[0-9]{1,3}([,.\pZ'][0-9]{3})+)[.,][0-9]+(\pZ?[^0-9]{1,4})?"
_MOST = 0.9


def find_column(names: list[str], wanted: str, place: str, advice: str = "") -> int:
    """The position of the column with this name."""
    found = [position for position, name in enumerate(names) if name and canonical(name) == canonical(wanted)]
    if len(found) > 1:
        raise InputError(f"{place}: columns {found[0] + 1} and {found[1] + 1} are both named {wanted!r}. Rename one.")
    if not found:
        close = difflib.get_close_matches(wanted, names, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The columns are {_listing(names)}."
        raise InputError(f"{place}: there is no column {wanted!r}{advice}. {hint}")
    return found[0]


def choose_columns(
    names: list[str], sample: list[Cells], kind: str, options: ReadOptions, place: str
) -> tuple[str, list[Column]]:
    """Return the label's name and the feature columns, from the user's choices and else from the first rows."""

    def resolve(wanted: str) -> str:
        named = [name for name in names if name]
        if wanted.isdecimal() and wanted not in names and 1 <= int(wanted) <= len(named):
            return names[int(wanted) - 1] if kind != "movielens" else named[int(wanted) - 1]
        return names[find_column(names, wanted, place)]

    said: list[tuple[str, Role | None]] = [(resolve(name), "category") for name in options.categories]
    said += [(resolve(name), "number") for name in options.numbers]
    said += [(resolve(name), None) for name in options.ignore]
    label = resolve(options.label) if options.label else _find_label([n for n in names if n not in dict(said)], place)
    for name, count in Counter([label, *(name for name, _ in set(said))]).items():
        if count > 1:
            raise InputError(f"Column {name!r} is in two of --label, --categories, --numbers and --ignore. Keep one.")

    roles = _guess_roles(names, sample) | dict(said)
    columns = [Column(name, role) for name, role in roles.items() if role and name and name != label]
    if not columns:
        raise InputError(f"{place}: there is no column to learn from beside the label {label!r}.")
    # Sorted, so that the order of the file's columns does not change the result.
    return label, sorted(columns, key=lambda column: canonical(column.name))


def _find_label(names: list[str], place: str) -> str:
    for label_names in LABEL_NAMES:
        found = [name for name in names if canonical(name) in label_names]
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(f"{place}: the label could be any of {_listing(found)}. Choose one with --label.")
    raise InputError(f"{place}: no column is named like a label. Choose one of {_listing(names)} with --label.")


def _guess_roles(names: list[str], sample: list[Cells]) -> dict[str, Role | None]:
    roles = {name: _guess_role(name, cells) for name, cells in zip(names, sample, strict=True)}
    published = {canonical(name) for name in CRITEO[1:]}
    if published <= set(map(canonical, names)):
        roles |= {n: "number" if canonical(n)[0] == "i" else "category" for n in names if canonical(n) in published}
    return roles


def _guess_role(name: str, cells: Cells) -> Role | None:
    name, filled = canonical(name), cells.filter(~among(cells, MISSING))
    if name == "timestamp" or (name in _ROW_NUMBERS and len(filled.unique()) == len(cells)):
        return None
    integers = matches(filled, r"[-+]?[0-9]+(\.0*)?")
    if integers.all():
        is_code = _IDENTIFIER.fullmatch(name) or not matches(filled, _WHOLE).all() or len(filled.unique()) <= 2
        return "category" if is_code else "whole number"
    numeric = matches(filled, f"{NUMBER}|{_FORMATTED}")
    has_fractions = (numeric & ~matches(filled, r"[-+]?[0-9]+(\.0*|e[0-9]+)?")).any()  # 12e45 may be hexadecimal
    return "number" if has_fractions and numeric.mean() >= _MOST else "category"


def _listing(names: list[str]) -> str:
    shown = [repr(name[:40]) for name in names if name]
    return ", ".join(shown[:30]) + (f" and {len(shown) - 30} more" if len(shown) > 30 else "")

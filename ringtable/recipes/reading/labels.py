"""Tells clicks from ratings, and catches labels that would silently turn one into the other."""

import numpy as np

from ringtable.recipes.dataset import Floats
from ringtable.recipes.errors import InputError
from ringtable.recipes.reading.cells import Where

_ENOUGH_TO_JUDGE = 30  # rows; in fewer, one odd label is no surprise


def find_classes(labels: Floats, path: str, where: Where) -> list[float]:
    """Return the two values of a training file's click labels, or nothing if they are ratings."""
    values, counts = np.unique(labels, return_counts=True)
    if len(values) == 1:
        raise InputError(f"{path}: every label is {values[0]:g}, so there is nothing to learn. Check --label.")
    if len(labels) >= _ENOUGH_TO_JUDGE and len(values) > 2:
        last, rest = labels[-1], labels[:-1]
        if abs(last) > 5 * np.abs(rest).max() and np.isclose(last, rest.sum(dtype=np.float64), rtol=1e-3):
            raise InputError(f"{where(len(rest))}: the label {last:g} is the total of those above. Remove the row.")
        if len(values) == 3 and counts.min() == 1:
            odd, (first, second) = values[counts.argmin()], np.delete(values, counts.argmin())
            raise InputError(
                f"{where(int((labels == odd).argmax()))}: the label is {odd:g}, but all others are {first:g} or "
                f"{second:g}. Correct or remove the row."
            )
    return [float(value) for value in values] if len(values) == 2 else []


def encode_clicks(labels: Floats, classes: list[float], where: Where) -> None:
    """Rewrite click labels as 0 and 1. One file may write 0 where another writes -1."""
    negative, positive = classes
    clicked = labels == positive
    known = clicked | (labels == negative)
    if classes in ([0, 1], [-1, 1]):
        known |= (labels == 0) | (labels == -1)
    if not known.all():
        row = int(known.argmin())
        raise InputError(
            f"{where(row)}: the label is {labels[row]:g}, but the training file has only {negative:g} and "
            f"{positive:g}. Correct or remove the row."
        )
    labels[:] = clicked

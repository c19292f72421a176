"""Recognising the Criteo and MovieLens layouts."""

import math
from collections.abc import Sequence

from ..cells.notation import MISSING
from ..cells.numbers import values_by_mark
from .dialect import match_key

COUNTS = tuple(f"i{n}" for n in range(1, 14))
CATEGORIES = tuple(f"c{n}" for n in range(1, 27))
CRITEO = ("label", *COUNTS, *CATEGORIES)
RATINGS = ("userid", "movieid", "rating", "timestamp")


def _values_of(cells: Sequence[str]) -> list[float] | None:
    """Return the numbers in the filled cells, or None if one has something else."""
    values = []
    for cell in set(cells):
        if cell.strip() not in MISSING:
            if not (meanings := values_by_mark(cell)):
                return None
            values.append(meanings.get(".", meanings.get(",", 0)))
    return values


def recognise(columns: list[list[str]]) -> Sequence[str]:
    """Return the names of the known layout that these columns fit, or none.

    A few bad cells do not hide a layout, so that they are reported later with their place.
    """

    def are_numbers(cells: list[str], highest: float = math.inf) -> bool:
        filled = [values_by_mark(cell) for cell in cells[:50] if cell.strip() not in MISSING]
        return 2 * sum(min(each.values(), default=math.nan) <= highest for each in filled) >= len(
            filled
        )

    if len(columns) == len(CRITEO) and are_numbers(columns[0], 1):
        counts, categories = columns[1 : 1 + len(COUNTS)], columns[1 + len(COUNTS) :]
        if all(map(are_numbers, counts)) and not all(map(are_numbers, categories)):
            return CRITEO
    if len(columns) == len(RATINGS):
        ratings, times = _values_of(columns[2][:50]), _values_of(columns[3][:50])
        if ratings and times and 0 <= min(ratings) <= max(ratings) <= 10 and min(times) > 1e8:
            return RATINGS
    return ()


def layout_of(names: Sequence[str]) -> str:
    """Return "Criteo", "MovieLens" or "", by the columns' names."""
    if set(COUNTS + CATEGORIES) <= set(names):
        return "Criteo"
    joined = {match_key(name).removesuffix("id") for name in names}
    return "MovieLens" if {"user", "rating"} <= joined and joined & {"movie", "item"} else ""

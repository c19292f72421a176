"""Giving each column a name, and recognising the Criteo and MovieLens layouts."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence

from ..cells.notation import MISSING
from ..cells.numbers import values_by_mark
from ..errors import DataError
from .base import TableFile
from .dialect import match_key

COUNTS = tuple(f"i{n}" for n in range(1, 14))
CATEGORIES = tuple(f"c{n}" for n in range(1, 27))
CRITEO = ("label", *COUNTS, *CATEGORIES)
RATINGS = ("userid", "movieid", "rating", "timestamp")
_INDEX = re.compile(r"(unnamed: \d+(\.\d+)?)?")


def values_of(cells: Sequence[str]) -> list[float] | None:
    """Return the numbers in the filled cells, or None if one has something else."""
    values = []
    for cell in set(cells):
        if cell.strip() not in MISSING:
            if not (meanings := values_by_mark(cell)):
                return None
            values.append(meanings.get(".", meanings.get(",", 0)))
    return values


def name_columns(file: TableFile, like: Sequence[Sequence[str]]) -> None:
    """Set `file.names`, from its header, from earlier files, from a known layout, or by number.

    Args:
        file: The file, with its sample.
        like: The orders of columns that are expected, if any. A header's names are respelled to
            match the first. A file with no header takes the first that has its width.

    Raises:
        DataError: A name appears twice, or a file with no header fits no order or several.
    """
    if file.has_header:
        for at, name in enumerate(file.names):
            is_first = all(_INDEX.fullmatch(each) for each in file.names[: at + 1])
            if _INDEX.fullmatch(name):
                is_empty = not any(cell.strip() for cell in file.sample[at])
                file.names[at] = "" if is_first or is_empty else f"column {at + 1}"
        for name, count in Counter(filter(None, file.names)).items():
            if count > 1:
                raise DataError(f"{file.path}: the header has {name!r} twice. Rename one of them.")
        spellings = (
            {match_key(name): name for name in like[0] if name not in file.names} if like else {}
        )
        for at, name in enumerate(file.names):
            if like and name not in like[0]:
                file.names[at] = spellings.pop(match_key(name), name)
        return
    width = filled = len(file.sample)
    while filled > 1 and not any(cell.strip() for cell in file.sample[filled - 1]):
        filled -= 1
    has_index, options = is_index(file.sample[0]), []
    for first in (1, 0) if has_index else (0,):
        for end in range(width, filled - 1, -1):
            fitting = (names for names in like if len(names) == end - first)
            if names := next(fitting, None) or (not like and _recognise(file.sample[first:end])):
                options.append([""] * first + list(names) + [""] * (width - end))
                break
    if len(options) > 1:
        raise DataError(
            f"{file.path} has no header, and its first column may be the rows' numbers or "
            f"{options[1][0]}. Give it a header."
        )
    if options:
        file.names = options[0]
        if like and not layout_of(file.names):
            taken = ", ".join(filter(None, file.names[:8])) + ", ..." * (width > 8)
            file.notes.append(f"{file.path} has no header, so its columns are taken as {taken}")
        return
    if like:
        raise DataError(
            f"{file.path} has {width} columns and no header, but {len(like[0])} are expected: "
            f"{', '.join(like[0][:8])}{', ...' * (len(like[0]) > 8)}. Give it a header."
        )
    first = int(has_index)
    if has_index:
        file.notes.append(f"{file.path}: the rows' numbers are left out, and column 1 is the next")
    file.names = [""] * first + [str(number + 1) for number in range(width - first)]


def is_index(cells: list[str]) -> bool:
    """Whether a column counts 0, 1, 2, ..., like the index that pandas writes by default."""
    numbers = [int(cell) for cell in cells if cell.strip().isdecimal()]
    steps = (later - earlier for earlier, later in itertools.pairwise(numbers))
    return len(numbers) == len(cells) > 4 and not numbers[0] and all(step == 1 for step in steps)


def _recognise(columns: list[list[str]]) -> Sequence[str]:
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
        ratings, times = values_of(columns[2][:50]), values_of(columns[3][:50])
        if ratings and times and 0 <= min(ratings) <= max(ratings) <= 10 and min(times) > 1e8:
            return RATINGS
    return ()


def layout_of(names: Sequence[str]) -> str:
    """Return "Criteo", "MovieLens" or "", by the columns' names."""
    if set(COUNTS + CATEGORIES) <= set(names):
        return "Criteo"
    joined = {match_key(name).removesuffix("id") for name in names}
    return "MovieLens" if {"user", "rating"} <= joined and joined & {"movie", "item"} else ""

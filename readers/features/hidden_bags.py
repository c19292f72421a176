"""Noticing bags whose ids are separated by another mark than the bag separator.

`New York` and `1,234` look the same, so the reader only says what it suspects.
"""

import re
from collections.abc import Sequence

from ..cells.numbers import values_by_mark

FLAG_VALUES = {",": "','", " ": "space", ";": "';'", "^": "'^'", "\t": "tab", "#": "'#'"}
"""The marks that are looked for, each as it is passed to `--bag-separator`."""
_FEWEST_BAGS = 5


def likely_separator(examples: Sequence[str]) -> str:
    """Return the mark that seems to separate ids in these distinct cells, or ""."""
    for mark in FLAG_VALUES:
        cells = [cell for cell in examples if mark in cell and not cell.startswith("[")]
        if len(cells) < _FEWEST_BAGS or _are_numbers(cells, mark):
            continue
        bags = [[item.strip() for item in cell.split(mark)] for cell in cells]
        first = {cell.split(mark)[0].strip() for cell in examples}
        later = [item for bag in bags for item in bag[1:]]
        # A bag's ids appear in any place or are alike, and the words of a name are neither.
        are_shared = 2 * sum(item in first for item in later) > len(later)
        are_codes = all(re.fullmatch(r"[^\W\d]{0,8}[-_]?\d+", item) for item in (*first, *later))
        if are_shared or (are_codes and len({cell.count(mark) for cell in examples}) > 1):
            return mark
    return ""


def _are_numbers(cells: Sequence[str], mark: str) -> bool:
    """Whether the mark is a decimal or a thousands mark.

    Thousands would show a short first group or a leading zero somewhere, unlike `130,124`.
    """
    if 10 * sum(bool(values_by_mark(cell)) for cell in cells) < 9 * len(cells):
        return False
    groups = [group for cell in cells for group in cell.split(mark)]
    are_ids = all(re.fullmatch(r"[1-9]\d\d", group) for group in groups)
    is_no_chance = len(groups) > 150 or 4 * len(set(groups)) < 3 * len(groups)
    return not (are_ids and is_no_chance)

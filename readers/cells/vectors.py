"""Cells that each hold several numbers: typed lists, or text such as `[0.1, 0.2]` or `0.1 0.2`."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import CellError, quoted
from .notation import Notation
from .numbers import parse_numbers
from .texts import as_text, is_list, is_number, list_lengths

_PARTS_OF_NUMBERS = "-+."


def split_numbers(cells: Any, notation: Notation) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of all cells as float64, and how many each cell has.

    Raises:
        CellError: An item is no number, or has a decimal comma.
    """
    if not is_list(cells.type):
        texts = pc.utf8_trim(as_text(cells), " \t\n[]")
        texts = pc.if_else(pc.is_in(texts, pa.array(notation.missing)), None, texts)
        for mark in {"|", notation.bag_separator} - {",", *_PARTS_OF_NUMBERS}:
            texts = pc.replace_substring(texts, mark, " ")
        _refuse_decimal_commas(texts)
        texts = pc.replace_substring(texts, ",", " ")
        cells = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(texts))
    items, lengths = cells.flatten(), list_lengths(cells).to_numpy()
    try:
        items = items if is_number(items.type) else as_text(items)
        return parse_numbers(items, ".", notation.missing), lengths
    except CellError as bad:
        row = int(np.searchsorted(lengths.cumsum(), bad.row, "right"))
        raise CellError(row, str(bad)) from None


def _refuse_decimal_commas(texts: Any) -> None:
    """`0,5 1,5` would be read as four numbers."""
    has_both = pc.match_substring_regex(texts, r"\d,\d+\s+[-+]?\d|\d\s+[-+]?\d+,\d")
    if (row := pc.index(has_both, True).as_py()) >= 0:
        raise CellError(
            row,
            f"the vector {quoted(texts[row].as_py())} has commas within its numbers. Write them "
            "with decimal points",
        )


def parse_vectors(cells: Any, width: int, notation: Notation) -> np.ndarray:
    """Return a column as float64 of shape (rows, width). An empty cell gives a row of NaN.

    Raises:
        CellError: An item is no number, or a cell has another number of them.
    """
    values, lengths = split_numbers(cells, notation)
    for row in np.flatnonzero((lengths != width) & (lengths > 0))[:1]:
        raise CellError(
            row,
            f"the vector has {lengths[row]:,} numbers, not {width:,}. Give all vectors one length. "
            "If they are ids, name the column in --sparse",
        )
    result = np.full((len(lengths), width), np.nan)
    result[lengths > 0] = values.reshape(-1, width)
    return result

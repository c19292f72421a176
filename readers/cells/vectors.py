"""Cells that each hold several numbers: typed lists, or text such as `[0.1, 0.2]` or `0.1 0.2`."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import CellError
from .notation import Notation
from .numbers import parse_numbers
from .texts import as_text, is_list, is_number, list_lengths


def split_numbers(cells: Any, notation: Notation) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of all cells as float64, and how many each cell has.

    Raises:
        CellError: An item is no number.
    """
    if not is_list(cells.type):
        texts = pc.utf8_trim(as_text(cells), " \t\n[]")
        texts = pc.if_else(pc.is_in(texts, pa.array(notation.missing)), None, texts)
        for mark in {",", "|", notation.bag_separator}:
            texts = pc.replace_substring(texts, mark, " ")
        cells = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(texts))
    items, lengths = cells.flatten(), list_lengths(cells).to_numpy()
    try:
        items = items if is_number(items.type) else as_text(items)
        return parse_numbers(items, ".", notation.missing), lengths
    except CellError as bad:
        row = int(np.searchsorted(lengths.cumsum(), bad.row, "right"))
        raise CellError(row, str(bad)) from None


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

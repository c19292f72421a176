"""Cells to values that order them in time."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import CellError, quoted
from .numbers import parse_numbers

_YEAR_FIRST = r"^(\d{4})[-/.](\d\d)[-/.](\d\d)"
_ZONE = r"\d[T ]\d.*(Z|[-+]\d\d(:?\d\d)?)$"


def parse_times(cells: Any, mark: str) -> np.ndarray:
    """Return a column of strings as float64 if it has numbers, or as datetime64 if dates.

    Raises:
        CellError: A cell is empty, or neither.
    """
    cells = pc.utf8_trim_whitespace(cells.fill_null(""))
    if not pc.match_substring_regex(cells[:1], _YEAR_FIRST).true_count:
        try:
            values = parse_numbers(cells, mark)
        except CellError as bad:
            raise _no_time(cells, bad.row) from None
        for row in np.flatnonzero(np.isnan(values))[:1]:
            raise _no_time(cells, row)
        return values
    dates = pc.replace_substring_regex(cells, _YEAR_FIRST, r"\1-\2-\3")
    dates = pc.replace_substring(dates, " UTC", "Z")  # as BigQuery writes it
    has_zone = pc.match_substring_regex(dates[:1], _ZONE).true_count
    kind = pa.timestamp("ns", "UTC" if has_zone else None)
    try:
        times: np.ndarray = dates.cast(kind).cast(pa.int64()).to_numpy().view("datetime64[ns]")
        return times
    except pa.ArrowInvalid:
        for row in range(len(dates)):
            try:
                dates[row].cast(kind)
            except pa.ArrowInvalid:
                raise _no_time(cells, row) from None
        raise


def _no_time(cells: Any, row: int) -> CellError:
    return CellError(
        row,
        f"{quoted(cells[row].as_py())} is no time. Give all rows a number, or all a date such as "
        "2024-12-31 or 2024-12-31T23:59:00, with a time zone or all without",
    )

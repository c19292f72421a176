"""Cells to numbers. See Note [Fast path and slow path] and Note [Decimal marks]."""

import contextlib
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from ...common.jit import kernel
from ..errors import CellError, quoted
from .notation import MISSING

_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_FORMATTED = re.compile(
    r"(?P<open>\()?(?P<sign>[-+])?[$€£¥]? ?(?P<inner>-)?(?P<digits>[\d.,' ]*\d[.,]?)"
    r"(?P<exponent>[eE][-+]?\d{1,3})? ?(?P<unit>[%$€£¥])?(?P<minus>-)?(?(open)\))",
    re.ASCII,
)
_PLAIN = re.compile(r"-?\d{1,15}(\.(\d\d?|\d{4,20}))?", re.ASCII)
_GROUPED = r"[1-9]\d{{0,2}}(?:[{0}' ]\d{{3}})+"
_WITH_MARK = {
    mark: re.compile(rf"(?:\d*|{_GROUPED.format(other)})(?:\{mark}\d*)?")
    for mark, other in (".,", ",.")
}
_POWERS = 10.0 ** np.arange(23)
_ZERO, _NINE, _MINUS, _SPACE = b"09- "


def values_by_mark(cell: str) -> dict[str, float]:
    """Map each decimal mark under which a cell is a number to that number.

    `1.382` gives `{".": 1.382, ",": 1382.0}`, `1,5` gives `{",": 1.5}`, and a word gives `{}`.
    """
    if _PLAIN.fullmatch(cell):  # most cells, at a tenth of the cost
        return {".": float(cell)} if "." in cell else dict.fromkeys(".,", float(cell))
    text = unicodedata.normalize("NFKC", cell).strip().replace("\u2212", "-").replace("\u2019", "'")
    if text.lower() in _WORDS:
        return dict.fromkeys(".,", _WORDS[text.lower()])
    if len(text) > 400 or not (parts := _FORMATTED.fullmatch(text)):
        return {}
    is_negative = parts["open"] or parts["inner"] or parts["minus"] or parts["sign"] == "-"
    factor, found = (-1 if is_negative else 1) / (100 if parts["unit"] == "%" else 1), {}
    for mark, pattern in _WITH_MARK.items():
        if pattern.fullmatch(digits := parts["digits"].strip()):
            plain = re.sub(rf"[^\d{mark}]", "", digits).replace(mark, ".")
            found[mark] = factor * float(plain + (parts["exponent"] or ""))
    return found


def decimal_mark(
    columns: Iterable[list[str]], missing: frozenset[str], bag_separator: str | None
) -> str:
    """Infer a file's decimal mark from a sample of its columns. See Note [Decimal marks].

    The result is "?" if a column mixes whole numbers with ones like 1.382, and no cell settles it.
    """
    votes, is_doubtful = {".": 0, ",": 0}, False
    for cells in columns:
        filled = [cell for cell in set(cells) if cell.strip() not in missing]
        marked = [cell for cell in filled if "." in cell or "," in cell]
        meanings = [values_by_mark(cell) for cell in marked[:500]]
        may_be_bags = bag_separator and all(c.replace(bag_separator, "").isdigit() for c in marked)
        if may_be_bags or not all(meanings):
            continue
        for meaning in meanings:
            if len(meaning) == 1:
                votes[next(iter(meaning))] += 1
        is_doubtful |= bool(marked) and any(cell.strip().isdigit() for cell in filled)
    if any(votes.values()):
        return max(votes, key=votes.__getitem__)
    return "?" if is_doubtful else ""


def parse_number(cell: str, mark: str, missing: frozenset[str] = MISSING) -> float:
    """Return a cell's number, or NaN if the cell is empty.

    Raises:
        ValueError: The cell is no number, is ambiguous, or is too large for float32.
    """
    if cell.strip() in missing:
        return math.nan
    meanings = values_by_mark(cell)
    if not meanings:
        raise ValueError(f"{quoted(cell)} is not a number")
    if mark in (".", ",") and mark not in meanings:
        raise ValueError(
            f"{quoted(cell)} does not fit the decimal mark {mark!r} of the file's other numbers"
        )
    if mark not in meanings and len(set(meanings.values())) > 1 and (mark or "," in cell):
        raise ValueError(
            f"{quoted(cell)} may be {meanings['.']:.15g} or {meanings[',']:.15g}. Pass --decimal "
            "with the file's decimal mark, '.' or ','"
        )
    value = meanings.get(mark, next(iter(meanings.values())))
    if not abs(value) < 3e38:
        raise ValueError(f"{quoted(cell)} is too large a number")
    return value


def string_buffers(cells: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets and the bytes of an array of strings without nulls."""
    _, offsets, data = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    return bounds, np.frombuffer(data or b"", np.uint8)


def parse_numbers(cells: Any, mark: str, missing: frozenset[str] = MISSING) -> np.ndarray:
    """Return an Arrow column as float64, with NaN where a cell is empty or one of `missing`.

    Raises:
        CellError: A cell is no number, is ambiguous, or is too large for float32.
    """
    values = _numbers(cells, mark, missing)
    for word in missing - MISSING:  # a stand-in such as -999 may be typed, or spelled -999.0
        with contextlib.suppress(ValueError):
            number = float(word.replace(",", ".") if mark == "," else word)
            values[values == (np.float32(number) if cells.type == pa.float32() else number)] = (
                np.nan
            )
    return values


def _numbers(cells: Any, mark: str, missing: frozenset[str]) -> np.ndarray:
    if not pa.types.is_string(cells.type):
        values = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        for row in np.flatnonzero(np.abs(values) >= 3e38)[:1]:
            raise CellError(row, f"{values[row]} is too large a number")
        return np.array(values)
    values = np.empty(len(cells))
    if _parse(*string_buffers(cells), ord(mark or "."), _POWERS, values):
        rows, known = np.flatnonzero(np.isinf(values)), dict[str, float]()
        for row, cell in zip(rows.tolist(), cells.take(rows).to_pylist(), strict=True):
            try:
                values[row] = known[cell] if cell in known else parse_number(cell, mark, missing)
            except ValueError as error:
                raise CellError(row, str(error)) from None
            known[cell] = values[row]
    return values


@kernel
def _parse(offsets: Any, data: Any, mark: int, powers: Any, values: Any) -> int:
    """Parse the plain cells into `values`. Flag the others with infinity, and count them."""
    others = 0
    for row in range(len(values)):
        start, end = np.int64(offsets[row]), np.int64(offsets[row + 1])
        while start < end and data[start] == _SPACE:
            start += 1
        if start == end:
            values[row] = np.nan
            continue
        is_negative = data[start] == _MINUS
        whole, digits, decimals, is_plain = 0.0, 0, -1, True
        for at in range(start + is_negative, end):
            if _ZERO <= data[at] <= _NINE:
                whole, digits = 10 * whole + (data[at] - _ZERO), digits + 1
                decimals += decimals >= 0
            elif data[at] == mark and decimals < 0:
                decimals = 0
            else:
                is_plain = False
        if is_plain and 0 < digits < len(powers):
            values[row] = (-whole if is_negative else whole) / powers[max(0, decimals)]
        else:
            values[row], others = np.inf, others + 1
    return others

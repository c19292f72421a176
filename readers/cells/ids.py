"""Cells to bags of hashed ids. See Note [Fast path and slow path].

Note [The id hash is a stored format]
    A trained table's rows are found by this hash, so neither it nor the normalisation before it
    may change. An id is hashed as text, after undoing what pandas or a spreadsheet may do to it:
    surrounding spaces, leading zeros, `12.0` for 12, `TRUE` for true, and decomposed accents.
"""

import re
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...common.jit import inline, kernel
from ..errors import CellError, quoted
from .numbers import MISSING, string_buffers, values_by_mark

MAX_IDS_PER_BAG = 16384
ZERO_BITS = 4
"""A hash's lowest bits count the leading zeros that its id had."""
_ROUNDED_FROM = 1e11
_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""")
_BAR, _SPACE, _ZERO, _POINT, _BRACKET = b"| 0.["

# The class of each byte. The bitwise or of an id's classes tells whether it may be a number.
_DIGIT, _DOT, _MARK, _E, _TEXT, _WIDE = 0, 1, 2, 4, 8, 16
_KINDS = np.full(256, _TEXT, np.uint8)
_KINDS[128:] = _WIDE
for _bytes, _kind in ((b"0123456789", _DIGIT), (b".", _DOT), (b",+ '", _MARK), (b"eE-", _E)):
    _KINDS[list(_bytes)] = _kind


def _packed(word: str) -> int:
    return int.from_bytes(word.encode(), "big")


_WHOLE, _ZERO_MASK = np.uint64(_packed(".0")), np.uint64(2**ZERO_BITS - 1)
_SPECIAL = np.array(sorted(map(_packed, [*MISSING, "True", "TRUE", "False", "FALSE"])), np.uint64)


def hash_bags(cells: Any, mark: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes of all ids in a column of strings, and the number of ids in each cell.

    Raises:
        CellError: A bag is too large or was printed in part, or a spreadsheet has rounded an id.
    """
    hashes, lengths, needs_python = _hashed(cells, mark)
    if needs_python.any():
        rows, known = np.flatnonzero(needs_python), dict[str, str]()
        odd = cells.take(rows).to_pylist()
        for row, cell in zip(rows.tolist(), odd, strict=True):
            try:
                known[cell] = known[cell] if cell in known else _normalized_cell(cell, mark)
            except ValueError as error:
                raise CellError(row, str(error)) from None
        plain = pa.array([known[cell] for cell in odd], pa.string())
        hashes, lengths, _ = _hashed(
            pc.replace_with_mask(cells, pa.array(needs_python), plain), mark
        )
    if len(hashes) > MAX_IDS_PER_BAG and lengths.max() > MAX_IDS_PER_BAG:
        row = int(np.argmax(lengths > MAX_IDS_PER_BAG))
        raise CellError(row, f"the bag has more than the limit of {MAX_IDS_PER_BAG:,} ids")
    return hashes, lengths


def items_of(cells: Any) -> Any:
    """Return the text of each id in a column of strings, without the spaces round it."""
    cells = pc.utf8_trim_whitespace(cells.drop_null())
    is_printed = pc.and_(pc.starts_with(cells, "["), pc.ends_with(cells, "]"))
    printed = [item for cell in cells.filter(is_printed).to_pylist() for item in _items(cell)]
    items = pc.split_pattern(cells.filter(pc.invert(is_printed)), "|").flatten()
    return pc.utf8_trim_whitespace(pa.concat_arrays([items, pa.array(printed, items.type)]))


def _hashed(cells: Any, mark: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return _hash(*string_buffers(cells), _KINDS, _SPECIAL, mark == ",")


def _normalized_cell(cell: str, mark: str) -> str:
    """Rewrite a flagged cell as normalised ids joined by bars, which the kernel can hash."""
    items = _items(unicodedata.normalize("NFC", cell).strip())
    return "|".join(_normalized_id(item.strip(), mark) for item in items)


def _items(cell: str) -> list[str]:
    if not (cell.startswith("[") and cell.endswith("]")):
        return cell.split("|")
    # A list, as pandas and NumPy print one.
    items = ["".join(groups) for groups in _LIST_ITEM.findall(cell[1:-1])]
    if "..." in items:
        raise ValueError(f"the list {quoted(cell)} was cut short when it was printed")
    return items


def _normalized_id(text: str, mark: str) -> str:
    if text in MISSING:
        return ""
    if text in ("True", "TRUE", "False", "FALSE"):
        return text.lower()
    if not re.fullmatch(r"-?\d[\d.,'\s]*([eE][-+]\d+)?", text) or text.lstrip("-").isdigit():
        return text
    meanings = values_by_mark(text)
    value = meanings.get(mark, meanings.get(".", meanings.get(",")))
    if value is None:
        return text
    if "e" in text.lower() and abs(value) >= _ROUNDED_FROM:
        raise ValueError(
            f"the id {quoted(text)} was rounded by a spreadsheet, so different ids may have become "
            "one. Export the column as text"
        )
    if value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return text.replace(",", ".") if mark == "," else text


@inline
def _mixed(value: Any) -> Any:
    value = (value ^ (value >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    value = (value ^ (value >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return value ^ (value >> np.uint64(32))


@kernel
def _hash(offsets: Any, data: Any, kinds: Any, special: Any, has_decimal_comma: bool) -> Any:
    """Return the hashes, the bags' lengths, and flags for the cells that Python must normalise.

    It is one long function because Numba counts references to each array that a call is given.
    """
    rows, found, bars, one = len(offsets) - 1, np.uint64(0), 0, np.uint64(1)
    for at in range(np.uint64(offsets[0]), np.uint64(offsets[rows])):
        bars += data[at] == _BAR
    hashes = np.empty(rows + bars, np.uint64)
    lengths, needs_python = np.zeros(rows, np.int16), np.zeros(rows, np.bool_)
    for row in range(rows):
        following, limit, first = np.uint64(offsets[row]), np.uint64(offsets[row + 1]), found
        while following < limit:
            start, end = following, following if bars else limit
            while end < limit and data[end] != _BAR:
                end += one
            following = end + one
            while start < end and data[start] <= _SPACE:
                start += one
            while start < end and data[end - one] <= _SPACE:
                end -= one
            if start == end:
                continue

            seen, word = np.uint8(0), np.uint64(0)
            for at in range(start, end):
                seen |= kinds[data[at]]
                word = (word << np.uint64(8)) | np.uint64(data[at])
            zeros, dots, size = np.uint64(0), 0, end - start
            if seen < _TEXT:  # it may be a number
                for at in range(start, end):
                    dots += data[at] == _POINT
                if seen == _DOT and dots == 1 and size > 2 and word & np.uint64(0xFFFF) == _WHOLE:
                    seen, end = np.uint8(_DIGIT), end - one - one
                while seen == _DIGIT and start + one < end and data[start] == _ZERO:
                    start, zeros = start + one, zeros + one
                needs_python[row] |= seen & (_DOT | _MARK) != 0 and (dots < 2 or has_decimal_comma)
            else:
                needs_python[row] |= seen >= _WIDE or data[start] == _BRACKET
                for at in range(len(special) if size <= 5 else 0):
                    needs_python[row] |= special[at] == word

            # Eight bytes at a time, the first highest, so that a machine's byte order is no matter.
            state = end - start
            if size > 8 or size != end - start:
                word, filled = np.uint64(0), 0
                for at in range(start, end):
                    if filled == 8:
                        state, word, filled = _mixed(state) ^ word, np.uint64(0), 0
                    word, filled = (word << np.uint64(8)) | np.uint64(data[at]), filled + 1
            hashes[found] = (_mixed(_mixed(state) ^ word) & ~_ZERO_MASK) | min(zeros, _ZERO_MASK)
            found += one
        lengths[row] = min(found - first, np.uint64(MAX_IDS_PER_BAG + 1))
    return hashes[:found], lengths, needs_python

"""Cells to bags of hashed ids. See Note [Fast path and slow path].

Note [The id hash is a stored format]
    A trained table's rows are found by this hash, so neither it nor the normalisation before it
    may change. An id is hashed as text, after undoing what pandas or a spreadsheet may do to it:
    surrounding spaces, leading zeros, `12.0` for 12, `TRUE` for true, and decomposed accents.
"""

import contextlib
import functools
import re
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...common.jit import inline, kernel
from ..errors import CellError, quoted
from .notation import BAR, MISSING, Notation
from .numbers import string_buffers, values_by_mark
from .texts import as_text, is_list

MAX_IDS_PER_BAG = 16384
ZERO_BITS = 4
"""A hash's lowest bits count the leading zeros that its id had."""
_ROUNDED_FROM = 1e11
_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""")
_SPACE, _ZERO, _POINT, _BRACKET = b" 0.["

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


def hash_bags(
    cells: Any, mark: str, separator: str = BAR, missing: frozenset[str] = MISSING
) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes of all ids in a column, and the number of ids in each cell.

    Args:
        cells: Strings, as `joined_ids` returns them.
        mark: See Note [Decimal marks].
        separator: The bag separator that `joined_ids` was given.
        missing: The words that are no id.

    Raises:
        CellError: A bag is too large or was printed in part, or a spreadsheet has rounded an id.
    """
    joint = _joint(separator)
    hashes, lengths, needs_python = _hashed(cells, mark, joint)
    if needs_python.any():
        rows, known = np.flatnonzero(needs_python), dict[str, str]()
        odd = cells.take(rows).to_pylist()
        for row, cell in zip(rows.tolist(), odd, strict=True):
            try:
                if cell not in known:
                    known[cell] = _normalized_cell(cell, mark, joint, missing)
            except ValueError as error:
                raise CellError(row, str(error)) from None
        plain = pa.array([known[cell] for cell in odd], pa.string())
        hashes, lengths, _ = _hashed(
            pc.replace_with_mask(cells, pa.array(needs_python), plain), mark, joint
        )
    if len(hashes) > MAX_IDS_PER_BAG and lengths.max() > MAX_IDS_PER_BAG:
        row = int(np.argmax(lengths > MAX_IDS_PER_BAG))
        raise CellError(row, f"the bag has more than the limit of {MAX_IDS_PER_BAG:,} ids")
    if words := missing - MISSING:  # the kernel flags only the usual words
        is_kept = ~np.isin(hashes, _hashes_of(words, mark))
        owners = np.arange(len(lengths)).repeat(lengths)[is_kept]
        return hashes[is_kept], np.bincount(owners, minlength=len(lengths)).astype(np.int16)
    return hashes, lengths


def joined_ids(column: Any, notation: Notation) -> Any:
    """Return any column as strings, with one byte between the ids of a bag.

    That is a bar, or for any other separator a control character. So a list's item may hold a
    comma or a space, even where those separate the ids in text.
    """
    separator, joint = notation.bag_separator, _joint(notation.bag_separator)
    cells = as_text(column, joint, notation.trims_fractions)
    if separator == BAR or is_list(column.type):
        return cells
    return pc.if_else(_is_printed(cells), cells, pc.replace_substring(cells, separator, joint))


def items_of(cells: Any, separator: str) -> Any:
    """Return the text of each id in the result of `joined_ids`, without the spaces round it."""
    is_printed, joint = _is_printed(cells), _joint(separator)
    lists = cells.filter(is_printed).to_pylist()
    printed = [item for cell in lists for item in _items(cell.strip(), joint)]
    items = pc.split_pattern(cells.filter(pc.invert(is_printed)), joint).flatten()
    return pc.utf8_trim_whitespace(pa.concat_arrays([items, pa.array(printed, items.type)]))


def _joint(separator: str) -> str:
    return BAR if separator == BAR else "\x1f"


def _is_printed(cells: Any) -> Any:
    cells = pc.utf8_trim_whitespace(cells)
    return pc.and_(pc.starts_with(cells, "["), pc.ends_with(cells, "]"))


@functools.lru_cache(maxsize=8)
def _hashes_of(words: frozenset[str], mark: str) -> np.ndarray:
    # A word that is refused as an id, such as 1e+30, has been dropped by its text.
    found = [np.empty(0, np.uint64)]
    for word in words:
        with contextlib.suppress(ValueError):
            text = _normalized_id(unicodedata.normalize("NFC", word), mark)
            found.append(_hashed(pa.array([text]), mark, "\x1f")[0])
    return np.concatenate(found)


def _hashed(cells: Any, mark: str, joint: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return _hash(*string_buffers(cells), _KINDS, _SPECIAL, mark == ",", ord(joint))


def _normalized_cell(cell: str, mark: str, joint: str, missing: frozenset[str]) -> str:
    """Rewrite a flagged cell as normalised ids, which the kernel can hash."""
    items = map(str.strip, _items(unicodedata.normalize("NFC", cell).strip(), joint))
    return joint.join(_normalized_id(item, mark) for item in items if item not in missing)


def _items(cell: str, joint: str) -> list[str]:
    if not (cell.startswith("[") and cell.endswith("]")):
        return cell.split(joint)
    # A list, as pandas and NumPy print one.
    items = ["".join(groups) for groups in _LIST_ITEM.findall(cell[1:-1])]
    if "..." in items:
        raise ValueError(f"the list {quoted(cell)} was cut short when it was printed")
    return items


def _normalized_id(text: str, mark: str) -> str:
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
def _hash(
    offsets: Any, data: Any, kinds: Any, special: Any, has_decimal_comma: bool, bar: int
) -> Any:
    """Return the hashes, the bags' lengths, and flags for the cells that Python must normalise.

    It is one long function because Numba counts references to each array that a call is given.
    """
    rows, found, bars, one = len(offsets) - 1, np.uint64(0), 0, np.uint64(1)
    for at in range(np.uint64(offsets[0]), np.uint64(offsets[rows])):
        bars += data[at] == bar
    hashes = np.empty(rows + bars, np.uint64)
    lengths, needs_python = np.zeros(rows, np.int16), np.zeros(rows, np.bool_)
    for row in range(rows):
        following, limit, first = np.uint64(offsets[row]), np.uint64(offsets[row + 1]), found
        while following < limit:
            start, end = following, following if bars else limit
            while end < limit and data[end] != bar:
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

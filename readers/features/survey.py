"""What the first pass learns of a column before its role is known, in constant memory."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...common.jit import kernel
from ..cells.notation import BAR, Notation
from ..cells.numbers import string_buffers, values_by_mark
from ..cells.texts import as_text, is_list, is_number, list_lengths
from ..errors import CellError
from ..formats.base import SAMPLE_ROWS
from .encoder import numbers_of

_SLOTS, _LONGEST_EXAMPLE, _MOST_WIDTHS = 256, 200, 2
_DOUBTFUL_WORDS = ("NA", "None")
"""They count as empty, but are also North America, Namibia, or one choice among several."""
_DOUBTFUL = np.array([int.from_bytes(word.encode(), "big") for word in _DOUBTFUL_WORDS], np.uint64)
_ITEM = re.compile(r"[^\s,|\[\]]+")
_ZERO, _NINE, _MINUS, _SPACE = b"09- "


class ColumnSurvey:
    """Facts about all cells of a column, and examples of its distinct values.

    A cell's hash chooses one of a few slots, and each slot keeps the cell with the least hash. So
    the examples depend on neither the rows' order nor the blocks' sizes.

    Args:
        may_be_label: Whether to find out if the column has only 0 and 1.

    Attributes:
        mark: The decimal mark of the last file.
        has_fraction: Whether some number, alone or in a list, is not whole.
        has_lists: Whether the column's type is a list.
        has_float_lists: Whether it is a list of floats.
        has_bags: Whether some text has several ids.
        widths: Up to two lengths of the lists that are not empty, in the order of their rows.
        doubtful_words: The words that were taken as empty, and may be ids.
    """

    def __init__(self, may_be_label: bool) -> None:
        self.mark, self.widths, self.doubtful_words = "", list[int](), set[str]()
        self.has_fraction = self.has_lists = self.has_float_lists = self.has_bags = False
        self._least = np.full(_SLOTS, np.iinfo(np.uint64).max, np.uint64)
        self._examples: dict[int, tuple[str, int]] = {}
        self._rows, self._may_be_label, self._may_be_index = 0, may_be_label, True
        self._binary_rows, self._classes = 0, set[float]()
        self._counted_rows = self._first_file_rows = self._odd_steps = 0

    def examples(self) -> list[str]:
        """Return the starts of some distinct, filled cells."""
        return list(dict.fromkeys(text for _, (text, _) in sorted(self._examples.items())))

    def example_widths(self) -> list[int]:
        """Return how many items each example has, if it is taken for a list."""
        return [width for _, width in self._examples.values() if width]

    def is_binary(self, rows: int | None = None) -> bool:
        """Whether all rows, or at least so many first ones, hold both 0 and 1 and nothing else."""
        return self._classes == {0, 1} and self._binary_rows >= (rows or self._rows)

    def is_index(self) -> bool:
        """Whether the column counts 0, 1, 2, ... Files that were joined may each start again."""
        starts_so = self._counted_rows >= min(SAMPLE_ROWS, self._first_file_rows) > 4
        return self._may_be_index and starts_so and 10 * self._odd_steps < self._rows

    def add(self, cells: Any, notation: Notation, is_first_file: bool) -> None:
        """Take in a block's cells."""
        self.mark = notation.mark
        self._first_file_rows += len(cells) * is_first_file
        if is_list(cells.type):
            self._add_lists(cells)
        else:
            if is_number(cells.type):
                self._add_numbers(cells, notation)
            else:
                self._add_texts(cells := as_text(cells), notation)
            self._follow_labels(cells, notation)
            self._follow_index(cells, notation)
        self._rows += len(cells)

    def _add_lists(self, cells: Any) -> None:
        self.has_lists, self._may_be_index = True, False
        lengths = [length for length in pc.unique(list_lengths(cells)).to_pylist() if length]
        self.widths = list(dict.fromkeys(self.widths + lengths))[:_MOST_WIDTHS]
        if pa.types.is_floating(cells.type.value_type):
            self.has_float_lists = True
            self.has_fraction = self.has_fraction or _has_fraction(_floats(cells.flatten()))

    def _add_numbers(self, cells: Any, notation: Notation) -> None:
        values = _floats(cells)
        self.has_fraction = self.has_fraction or _has_fraction(values)
        offsets = np.arange(0, 8 * len(values) + 1, 8, dtype=np.int32)
        rows, _, _ = _sift(offsets, values.view(np.uint8), 0, _DOUBTFUL, self._least)
        self._keep(cells, rows, notation)

    def _add_texts(self, cells: Any, notation: Notation) -> None:
        offsets, data = string_buffers(cells)
        mark = ord(notation.mark or ".")
        rows, has_fraction, has_word = _sift(offsets, data, mark, _DOUBTFUL, self._least)
        self._keep(cells, rows, notation)
        self.has_fraction |= has_fraction
        found = {word for word, is_there in zip(_DOUBTFUL_WORDS, has_word, strict=True) if is_there}
        self.doubtful_words |= found & notation.missing
        separator = notation.bag_separator
        if not self.has_bags and (data[offsets[0] : offsets[-1]] == separator.encode()[0]).any():
            several = pc.unique(cells.filter(pc.match_substring(cells, separator))).to_pylist()
            self.has_bags = any(_is_bag(cell.strip(), separator) for cell in several)

    def _keep(self, cells: Any, rows: np.ndarray, notation: Notation) -> None:
        if len(slots := np.flatnonzero(rows >= 0)):
            texts = map(str.strip, as_text(cells.take(rows[slots])).to_pylist())
            for slot, text in zip(slots.tolist(), texts, strict=True):
                self._examples[slot] = text[:_LONGEST_EXAMPLE], len(_ITEM.findall(text))
                if text in notation.missing:
                    del self._examples[slot]

    def _follow_labels(self, cells: Any, notation: Notation) -> None:
        if self._may_be_label:
            values = _leading_numbers(cells, notation)
            others = np.flatnonzero((values != 0) & (values != 1) & ~np.isnan(values))
            values = values[: others[0]] if len(others) else values
            self._classes.update(value for value in (0, 1) if (values == value).any())
            self._binary_rows += len(values)
            self._may_be_label = len(values) == len(cells)

    def _follow_index(self, cells: Any, notation: Notation) -> None:
        if not self._rows:
            self._may_be_index = as_text(cells[:1])[0].as_py().strip() == "0"
        if self._may_be_index:
            values = _leading_numbers(cells, notation)
            if self._counted_rows == self._rows:
                is_counted = values == self._rows + np.arange(len(values))
                self._counted_rows += int(np.logical_and.accumulate(is_counted).sum())
            self._odd_steps += int((np.diff(values) != 1).sum()) + len(cells) - len(values)
            self._may_be_index = self._counted_rows >= min(SAMPLE_ROWS, self._first_file_rows)


def _floats(cells: Any) -> np.ndarray:
    values: np.ndarray = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return values


def _has_fraction(values: np.ndarray) -> bool:
    return bool((np.floor(values) < values).any())


def _leading_numbers(cells: Any, notation: Notation) -> np.ndarray:
    """Return the numbers before the first cell that is none."""
    try:
        return numbers_of(cells, notation.mark)
    except CellError as bad:
        return numbers_of(cells[: bad.row], notation.mark)


def _is_bag(cell: str, separator: str) -> bool:
    """Whether a cell has several ids. With a comma between ids, `1,234.50` is still a number."""
    parts = cell.split(separator)
    are_ids = separator == BAR or all(part.strip().isdecimal() for part in parts)
    return len(parts) > 1 and (are_ids or not values_by_mark(cell))


@kernel
def _sift(offsets: Any, data: Any, mark: int, words: Any, least: Any) -> Any:
    """Lower each slot's least hash.

    Return the row that did so for each slot or -1, whether a cell is a plain number that is not
    whole, and which of the packed `words` are among the cells.
    """
    rows, has_word = np.full(len(least), -1, np.int64), np.zeros(len(words), np.bool_)
    has_fraction = False
    for row in range(len(offsets) - 1):
        start, end = np.uint64(offsets[row]), np.uint64(offsets[row + 1])
        state, word, marks = np.uint64(end - start), np.uint64(0), 0
        for at in range(start, end):
            state = (state ^ np.uint64(data[at])) * np.uint64(0x100000001B3)
            word = (word << np.uint64(8)) | np.uint64(data[at])
            marks += data[at] == mark
        state = (state ^ (state >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
        slot = (state >> np.uint64(32)) % np.uint64(_SLOTS)
        if state < least[slot] and start < end:
            least[slot], rows[slot] = state, row
        for at in range(len(words) if end - start < 8 else 0):
            has_word[at] |= words[at] == word
        if marks == 1 and not has_fraction:
            is_past_mark, is_plain, is_fraction = False, True, False
            for at in range(start, end):
                byte = data[at]
                is_plain &= _ZERO <= byte <= _NINE or byte in (mark, _MINUS, _SPACE)
                is_fraction |= is_past_mark and _ZERO < byte <= _NINE
                is_past_mark |= byte == mark
            has_fraction = is_plain and is_fraction
    return rows, has_fraction, has_word

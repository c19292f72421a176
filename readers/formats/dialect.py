"""Finding the table in a text file: its separator, its header, and what stands above it."""

import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..cells.notation import MISSING
from ..cells.numbers import values_by_mark
from ..errors import DataError
from .base import MAX_COLUMNS
from .byte_stream import MAX_LINE_BYTES

SEPARATORS = ("\t", "::", ";", ",", "|", " ")
_INSPECTED_ROWS, _MAX_ROWS_ABOVE_HEADER = 200, 50
UNIT_SEPARATOR = "\x1f"
"""Stands for `::`, since parsers take one character."""

Record = tuple[int, list[str]]
"""A line's number, and its cells."""


@dataclass(frozen=True)
class Dialect:
    """How a text file lays out its table.

    Attributes:
        separator: What stands between two cells.
        width: The number of columns.
        numeric: The indices of the columns that hold numbers.
        header: The header's cells, or None if the columns have no names.
        first_line: The number of the line where the rows start.
        above: All records before that line. Files joined with `cat` repeat them.
        skipped: The records of `above` that are not the header, such as titles and units.
    """

    separator: str
    width: int
    numeric: list[int]
    header: list[str] | None
    first_line: int
    above: list[Record]
    skipped: list[Record]


def column_name(cell: str) -> str:
    """Normalise a header's cell: lower case, composed accents and single spaces."""
    return " ".join(unicodedata.normalize("NFC", cell).casefold().split())


def match_key(name: str) -> str:
    """Drop a name's spaces and underscores, so that `user id` matches `user_id` and `userid`."""
    return re.sub(r"[\s_]", "", name) or name


def header_key(cells: list[str]) -> tuple[str, ...]:
    """Return a record's normalised, filled cells, by which a repeated header is recognised."""
    return tuple(filter(None, map(column_name, cells)))


def split_records(text: str, separator: str, first_line: int = 1) -> Iterator[Record]:
    """Split text into records, and leave out empty ones and Markdown fences."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE_BYTES))
    reader = csv.reader(
        io.StringIO(text.replace("::", UNIT_SEPARATOR) if separator == "::" else text),
        delimiter=UNIT_SEPARATOR if separator == "::" else separator,
        quoting=csv.QUOTE_NONE if separator == "::" else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
    )
    line = first_line
    for cells in reader:
        is_fence = len(cells) == 1 and cells[0].startswith("```")
        if not is_fence and any(cell.strip(" \t\x1a\0\xa0") for cell in cells):
            yield line, cells
        line = first_line + reader.line_num


def detect_dialect(
    text: str, path: Path, known: Collection[str], has_expected_columns: bool
) -> Dialect:
    """Infer a file's dialect from its first lines.

    Args:
        text: Whole lines from the start of the file.
        path: The file, for error messages.
        known: Names that a header may have.
        has_expected_columns: Whether a header, if there is one, must have some of those names.

    Raises:
        DataError: The text is empty or no table, or its first line may be a header or a row.
    """
    known = set(map(match_key, known))
    if sum(ord(each) < 9 for each in text[:2000]) > max(8, len(text[:2000]) / 60):
        raise DataError(f"{path} is neither text nor Parquet.")
    if text.lstrip().startswith(('{"', "[{", "{\n", "[\n", "<?xml", "<!DOCTYPE", "<html")):
        raise DataError(f"{path} is JSON, XML or HTML, not a table. Save it as CSV or Parquet.")
    text = text.replace("\0", " ")
    separator = _find_separator(text, known)
    rows = list(itertools.islice(split_records(text, separator), _INSPECTED_ROWS))
    if not rows:
        raise DataError(f"{path} is empty.")
    width = _usual_width(rows[len(rows) // 2 :])[0]
    if width > MAX_COLUMNS:
        raise DataError(f"{path} has {width:,} columns, and the limit is {MAX_COLUMNS:,}.")
    body = [cells for _, cells in rows[len(rows) // 2 :] if len(cells) == width]
    numeric = [at for at in range(width) if _is_numeric([cells[at] for cells in body])]
    place, start = _find_header(rows, width, numeric, known, has_expected_columns)
    header = None if place is None else rows[place][1]
    if header is not None and len(header) == width - 1 and any(cells[-1].strip() for cells in body):
        header = ["", *header] if _counts_up(body) else header  # R gives its row names no name
    if header is not None and _is_numbered(header) and header[0].strip() and _are_small(body):
        raise DataError(
            f"{path}, line {rows[start - 1][0]}: {', '.join(header[:4])}, ... may be a row, or the "
            "numbers that pandas gives to columns. Put a header with names there or above it."
        )
    if header is not None:
        width = max(width, len(header)) if len(header_key(header)) > width else width
        header = None if _is_numbered(header) else [*header, *[""] * width][:width]
    first_line = rows[start][0] if start < len(rows) else rows[-1][0] + 1
    skipped = [row for at, row in enumerate(rows[:start]) if at != place]
    return Dialect(separator, width, numeric, header, first_line, rows[:start], skipped)


def _find_separator(text: str, known: set[str]) -> str:
    """Return the separator that gives most records the same width. Known names break a tie."""
    if declared := re.match(r'"?sep=(.)"?\n', text):
        return declared[1]
    shares: dict[str, tuple[float, bool, int]] = {}
    for candidate in SEPARATORS:
        rows = (
            list(itertools.islice(split_records(text, candidate), _INSPECTED_ROWS))
            if candidate in text
            else []
        )
        width, share = _usual_width(rows[len(rows) // 4 :]) if rows else (0, 0)
        if width > 1 and not (candidate == " " and any(each[0] > 0.5 for each in shares.values())):
            is_named = any(known & set(map(match_key, header_key(cells))) for _, cells in rows[:10])
            shares[candidate] = (
                round(share, 1),
                is_named,
                sum(len(cells) == width for _, cells in rows[:3]),
            )
    return max(shares, key=shares.__getitem__, default=",")


def _usual_width(rows: list[Record]) -> tuple[int, float]:
    """Return the most common number of cells, and the share of the records that have it."""
    counts = Counter(len(cells) for _, cells in rows)
    width = max(counts, key=lambda each: (counts[each], each))
    return width, counts[width] / len(rows)


def _is_numeric(cells: list[str]) -> bool:
    filled = [cell for cell in cells[:20] if cell.strip() not in MISSING]
    return 2 * sum(bool(values_by_mark(cell)) for cell in filled) > len(filled)


def _counts_up(body: list[list[str]]) -> bool:
    """Whether the first column holds increasing whole numbers, as row names do."""
    numbers = [int(cells[0]) for cells in body if cells[0].isdecimal()]
    return len(numbers) == len(body) and numbers == sorted(set(numbers))


def _are_small(body: list[list[str]]) -> bool:
    """Whether every column has small whole numbers, so that 0, 1, 2, ... could be a row."""
    columns = [[cell.strip() for cell in column] for column in zip(*body, strict=True)]
    return all(any(cell.isdecimal() and len(cell) < 4 for cell in column) for column in columns)


def _is_numbered(cells: list[str]) -> bool:
    """Whether the cells are 0, 1, 2, ..., the header that pandas gives to unnamed columns."""
    names = header_key([cell for cell in cells if not cell.startswith("Unnamed: ")])
    return len(names) > 2 and names == tuple(map(str, range(len(names))))


def _find_header(
    rows: list[Record], width: int, numeric: list[int], known: set[str], has_expected_columns: bool
) -> tuple[int | None, int]:
    """Return the index in `rows` of the header, or None, and that of the first row of data."""

    def numbers_in(cells: list[str]) -> int:
        return sum(bool(values_by_mark(cells[at])) for at in numeric if at < len(cells))

    def words_in(cells: list[str]) -> int:
        filled = (cells[at] for at in numeric if at < len(cells))
        return sum(cell.strip() not in MISSING and not values_by_mark(cell) for cell in filled)

    def is_title(cells: list[str]) -> bool:
        has_words = any(not values_by_mark(cell) for cell in header_key(cells))
        # A row that is to be scored has no label, so it may have only two filled cells.
        most = 1 if has_expected_columns else 2
        is_sparse = len(header_key(cells)) <= min(most, width - 2) and not numbers_in(cells)
        is_note = (
            (cells[0].startswith("#") and len(cells) != width)
            or len(cells) < width - 1
            or len(cells) == 1 < width
        )
        is_cut_row = len(cells) > 2 and numbers_in(cells) > 0
        return has_words and (is_sparse or (is_note and not is_cut_row))

    best, place = (0, 0), None
    for at, (_, cells) in enumerate(rows[:_MAX_ROWS_ABOVE_HEADER]):
        names = set(header_key(cells))
        if place is None and _is_numbered(cells):
            return at, at + 1
        later = [row for _, row in rows[len(rows) // 2 :] if row is not cells and len(row) == width]
        named = sum(
            match_key(column_name(cell)) in known
            and sum(row[column] == cell for row in later) < max(1, len(later) / 9)
            for column, cell in enumerate(cells[:width])
        )
        is_wordy = (
            named or words_in(cells) > numbers_in(cells) or not (numeric or has_expected_columns)
        )
        if is_wordy and len(cells) >= width - 1 and 2 * len(names) >= min(width, len(cells)) - 1:
            if (score := (named, len(names))) > best:
                best, place = score, at
            if not numeric and len(names) >= width - 1:
                break
        elif not is_title(cells) and (place is not None or len(names) > 2 or width < 4):
            break
    if place is None:
        return None, next((at for at, row in enumerate(rows) if not is_title(row[1])), 0)
    # A row of units may follow the header. Unlike data, it has no number in any numeric column.
    below = rows[place + 1][1] if place + 1 < len(rows) else []
    has_ids = any(cell.strip() for at, cell in enumerate(below) if at not in numeric)
    looks_like_units = words_in(below) > has_ids and not (has_ids and has_expected_columns)
    has_units = len(numeric) > 1 and looks_like_units and not numbers_in(below)
    return place, place + 1 + has_units

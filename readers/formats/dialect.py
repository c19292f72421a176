"""Finding the table in a text file: its separator, its header, and what stands above it."""

import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..cells.notation import MISSING
from ..cells.numbers import values_by_mark
from ..errors import DataError
from .base import MAX_COLUMNS, ReadOptions
from .byte_stream import MAX_LINE_BYTES

SEPARATORS = ("\t", "::", ";", ",", "|", " ")
_INSPECTED_ROWS, _MAX_ROWS_ABOVE_HEADER = 200, 50
UNIT_SEPARATOR = "\x1f"
"""Stands for a long separator, since parsers take one byte."""
UNNAMED = re.compile(r"(unnamed: \d+(\.\d+)?)?")
"""The name of a column that had none, before or after pandas has read it."""
_TYPE = re.compile(r":(token|float)(_seq)?$")
_NUMBERING_PREFIXES = ("_", "_c", "col", "col_", "column", "column_", "column ", "field_")
"""What Spark, DuckDB, Polars and others put before a column's number if it has no name."""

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
        has_row_names: Whether the header had no cell for the first column.
    """

    separator: str
    width: int
    numeric: list[int]
    header: list[str] | None
    first_line: int
    above: list[Record]
    skipped: list[Record]
    has_row_names: bool = False


def column_name(cell: str) -> str:
    """Normalise a header's cell: lower case, composed accents and single spaces."""
    return " ".join(unicodedata.normalize("NFC", cell).casefold().split())


def match_key(name: str) -> str:
    """Drop a name's spaces and underscores, so that `user id` matches `user_id` and `userid`."""
    return re.sub(r"[\s_]", "", name) or name


def without_type(name: str) -> str:
    """Drop the type from one of RecBole's names, such as `user_id:token`."""
    return _TYPE.sub("", name)


def numbering_prefix(names: Sequence[str]) -> str | None:
    """Return `_c` for `_c0, _c1, ...`, and so for any names that count from 0 or 1, or None."""
    first = re.fullmatch(r"(\D*)([01])", names[0]) if names else None
    if first and all(name == f"{first[1]}{at}" for at, name in enumerate(names, int(first[2]))):
        return first[1]
    return None


def is_made_up(names: Sequence[str]) -> bool:
    """Whether a program has numbered the columns, for want of names."""
    return numbering_prefix(names) in _NUMBERING_PREFIXES


def is_blank(text: str) -> bool:
    return not text.strip(" \t\n\x1a")


def is_long(separator: str) -> bool:
    """Whether a separator has several bytes, as `::` has. Quotes then mean nothing."""
    return len(separator.encode()) > 1


def header_key(cells: list[str]) -> tuple[str, ...]:
    """Return a record's normalised, filled cells, by which a repeated header is recognised."""
    return tuple(filter(None, map(column_name, cells)))


def split_records(text: str, separator: str, first_line: int = 1) -> Iterator[Record]:
    """Split text into records, and leave out empty ones and Markdown fences."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE_BYTES))
    reader = csv.reader(
        io.StringIO(text.replace(separator, UNIT_SEPARATOR) if is_long(separator) else text),
        delimiter=UNIT_SEPARATOR if is_long(separator) else separator,
        quoting=csv.QUOTE_NONE if is_long(separator) else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
    )
    line = first_line
    for cells in reader:
        is_fence = len(cells) == 1 and cells[0].startswith("```")
        if not is_fence and any(cell.strip(" \t\x1a\0\xa0") for cell in cells):
            yield line, cells
        line = first_line + reader.line_num


def detect_dialect(
    text: str, path: Path, known: Collection[str], has_expected_columns: bool, options: ReadOptions
) -> Dialect:
    """Infer a file's dialect from its first lines.

    Args:
        text: Whole lines from the start of the file.
        path: The file, for error messages.
        known: Names that a header may have.
        has_expected_columns: Whether a header, if there is one, must have some of those names.
        options: What the user has said of the file.

    Raises:
        DataError: The text is empty or no table, or its first line may be a header or a row.
    """
    known, missing = set(map(match_key, known)), options.missing | MISSING
    start_of_text = text[:2000].replace(options.separator or " ", " ")
    if sum(ord(each) < 9 for each in start_of_text) > max(8, len(start_of_text) / 60):
        raise DataError(
            f"{path} is neither text nor Parquet. If a control character separates its cells, "
            "pass it as --separator."
        )
    if re.match(r"\s*(\[\s*\{|[\[{] *\n|<\?xml|<!DOCTYPE|<html)", text):
        raise DataError(
            f"{path} is JSON, XML or HTML, not a table. Save it as CSV, as Parquet, or as JSON "
            "Lines, with one object on each line."
        )
    text = text.replace("\0", " ")
    separator = options.separator or _find_separator(text, known)
    if options.separator and separator not in text and not has_expected_columns:
        raise DataError(f"{path} has no {separator!r} between its cells. Check --separator.")
    rows = list(itertools.islice(split_records(text, separator), _INSPECTED_ROWS))
    if not rows:
        raise DataError(f"{path} is empty.")
    width = _usual_width(rows[len(rows) // 2 :])[0]
    if separator == "\t":  # rows may lack their last cells, and a cell has no stray tabs
        filled = Counter(len(cells) for _, cells in rows if cells[-1].strip())
        width = max([width, *(each for each in filled if filled[each] > 1)])
    if width > MAX_COLUMNS:
        raise DataError(f"{path} has {width:,} columns, and the limit is {MAX_COLUMNS:,}.")
    body = [cells for _, cells in rows[len(rows) // 2 :] if len(cells) == width]
    body = body or [cells for _, cells in rows[1:] if len(cells) == width]
    numeric = [at for at in range(width) if _is_numeric([cells[at] for cells in body], missing)]
    if _counts_from_one(rows[0][1], body):
        return Dialect(separator, width, numeric, None, rows[0][0] + 1, rows[:1], [])
    place, start = _find_header(rows, width, numeric, known, has_expected_columns, missing)
    header, has_row_names = None if place is None else rows[place][1], False
    whole = [cells for _, cells in rows[start:] if len(cells) == width]
    names = _without_empty_end(header) if header and len(header) == width - 1 else []
    if header and names and any(each[len(names)].strip() for each in whole):
        if 2 * len(whole) <= len(rows) - start:  # the header is right: report the longer rows
            width, numeric = width - 1, [at for at in numeric if at < width - 1]
        elif has_row_names := _has_row_names(names, whole, known, path):
            header = ["", *header]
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
    return Dialect(
        separator, width, numeric, header, first_line, rows[:start], skipped, has_row_names
    )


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
            is_named = any(_has_known_name(cells, known) for _, cells in rows[:10])
            shares[candidate] = (
                round(share, 1),
                is_named,
                sum(len(cells) == width for _, cells in rows[:3]),
            )
    if not any(is_named for _, is_named, _ in shares.values()):
        # Most rows may have lost all cells but the first, so that only the header shows it.
        for candidate in (each for each in SEPARATORS if each != " " and each not in shares):
            _, cells = next(split_records(text.partition("\n")[0], candidate), (0, []))
            if (
                len(cells) > 1
                and _has_known_name(cells, known)
                and text.count(candidate) >= len(cells)
            ):
                return candidate
    return max(shares, key=shares.__getitem__, default=",")


def _has_known_name(cells: list[str], known: set[str]) -> bool:
    return any(_is_known(name, known) for name in header_key(cells))


def _is_known(name: str, known: set[str]) -> bool:
    return match_key(name) in known or match_key(without_type(name)) in known


def _usual_width(rows: list[Record]) -> tuple[int, float]:
    """Return the most common number of cells, and the share of the records that have it."""
    counts = Counter(len(cells) for _, cells in rows)
    width = max(counts, key=lambda each: (counts[each], each))
    return width, counts[width] / len(rows)


def _is_numeric(cells: list[str], missing: frozenset[str]) -> bool:
    filled = [cell for cell in cells[:20] if cell.strip() not in missing]
    return 2 * sum(bool(values_by_mark(cell)) for cell in filled) > len(filled)


def _without_empty_end(cells: list[str]) -> list[str]:
    return cells[: max((at for at, cell in enumerate(cells, 1) if cell.strip()), default=0)]


def _has_row_names(header: list[str], rows: list[list[str]], known: set[str], path: Path) -> bool:
    """Whether a header that is one cell short lacks its first name, as in R, and not its last.

    Raises:
        DataError: Nothing shows which it is.
    """
    if match_key(f"column {len(header) + 1}") in known:  # as an earlier file had it
        return False
    first = [cells[0].strip() for cells in rows]
    if (
        len(set(first)) == len(first)
        and all(map(str.isdecimal, first))
        and first == sorted(first, key=int)
    ):
        return True

    def fitting_labels(shift: int) -> int:
        named = (at for at, name in enumerate(header) if match_key(column_name(name)) in known)
        return sum({cells[at + shift].strip() for cells in rows} == {"0", "1"} for at in named)

    if fitting_labels(0) != fitting_labels(1):
        return fitting_labels(1) > fitting_labels(0)
    if 4 * len(set(first)) > 3 * len(first):
        return True
    raise DataError(
        f"{path}: the header has {len(header)} names, and the rows have {len(header) + 1} cells. "
        "Add the name that is missing."
    )


def _counts_from_one(cells: list[str], body: list[list[str]]) -> bool:
    """Whether a first line is 1, 2, 3, ... and no row, since it stands over a column of words."""
    if len(cells) < 3 or [cell.strip() for cell in cells] != [
        str(n + 1) for n in range(len(cells))
    ]:
        return False
    columns = list(zip(*body, strict=True))
    return len(columns) == len(cells) and any(
        all(cell.strip() not in MISSING and not values_by_mark(cell) for cell in column)
        for column in columns
    )


def _are_small(body: list[list[str]]) -> bool:
    """Whether every column has small whole numbers, so that 0, 1, 2, ... could be a row."""
    columns = [[cell.strip() for cell in column] for column in zip(*body, strict=True)]
    return all(any(cell.isdecimal() and len(cell) < 4 for cell in column) for column in columns)


def _is_numbered(cells: list[str]) -> bool:
    """Whether the cells are 0, 1, 2, ..., the header that pandas gives to unnamed columns."""
    names = header_key([cell for cell in cells if not cell.startswith("Unnamed: ")])
    return len(names) > 2 and names == tuple(map(str, range(len(names))))


def _find_header(
    rows: list[Record],
    width: int,
    numeric: list[int],
    known: set[str],
    has_expected_columns: bool,
    missing: frozenset[str],
) -> tuple[int | None, int]:
    """Return the index in `rows` of the header, or None, and that of the first row of data."""

    def numbers_in(cells: list[str]) -> int:
        return sum(bool(values_by_mark(cells[at])) for at in numeric if at < len(cells))

    def words_in(cells: list[str]) -> int:
        filled = (cells[at] for at in numeric if at < len(cells))
        return sum(cell.strip() not in missing and not values_by_mark(cell) for cell in filled)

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
        if place is None and (
            _is_numbered(cells) or (len(cells) == width > 1 and is_made_up(header_key(cells)))
        ):
            return at, at + 1
        later = [row for _, row in rows[len(rows) // 2 :] if row is not cells and len(row) == width]
        named = sum(
            _is_known(column_name(cell), known)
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

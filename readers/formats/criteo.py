"""The first rows of a Criteo click log as raw values, which the benchmark trains on.

The lines go through the same `TextFile` as any other table. But the layout is given and not
inferred, ids stay numbers, and no line after the last wanted row is parsed.
"""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..errors import DataError, quoted
from . import byte_stream
from .base import ReadOptions
from .decoding import to_clean_utf8
from .dialect import SEPARATORS, Dialect, Record, split_records
from .layouts import CATEGORIES, COUNTS, CRITEO
from .text import TextFile

_FIRST_ID, _WIDTH = 1 + len(COUNTS), len(CRITEO)
_HEX = re.compile(r"[0-9a-fA-F]{1,15}")
_FILLER = b'\t,;" \x1a'
"""A line with no other bytes is empty."""
_LAYOUT = f"A Criteo line has a label, {len(COUNTS)} counts and {len(CATEGORIES)} hexadecimal ids."


def read_rows(path: Path, max_rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the labels, counts and ids of the first rows. See `integration.read_criteo_rows`."""
    records = itertools.islice(_records(path), max_rows)
    rows = [_values(cells, f"{path}, line {line}") for line, cells in records]
    if not rows:
        raise DataError(f"{path} has no rows. {_LAYOUT}")
    labels, counts, ids = zip(*rows, strict=True)
    return np.array(labels, np.float32), np.array(counts, np.float32), np.array(ids)


def _records(path: Path) -> Iterator[Record]:
    file = None
    with byte_stream.open_stream(path, None) as stream:
        for first_line, block in byte_stream.split_blocks(stream, path, "", read_ahead=False):
            lines = to_clean_utf8(block)[0].split(b"\n")
            for number, line in enumerate(lines, first_line):
                if line.strip(_FILLER):
                    file = file or TextFile(
                        path, _dialect(number, line.decode()), ReadOptions(), sample_rows=0
                    )
                    try:
                        yield from file.records(number, line)
                    except DataError as error:
                        raise DataError(f"{error} {_LAYOUT}") from None


def _dialect(number: int, line: str) -> Dialect:
    """Take the separator from the first line, which is a header if it has no label or count."""
    separator = max((each for each in SEPARATORS if each != " "), key=line.count)
    _, cells = next(split_records(line.replace("\0", " "), separator), (number, []))
    names = [cell.strip() for cell in cells[:_WIDTH]]
    is_numbered = names == list(map(str, range(_WIDTH)))  # as pandas names them
    has_words = all(name and math.isnan(_number(name)) for name in names[:_FIRST_ID])
    is_header = (
        len(names) == _WIDTH
        and not any(map(str.strip, cells[_WIDTH:]))
        and (is_numbered or has_words)
    )
    # `TextFile` drops what stands above the rows, wherever it appears.
    above = [(number, cells)] if is_header else []
    return Dialect(separator, _WIDTH, list(range(_FIRST_ID)), None, number + is_header, above, [])


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def _values(cells: list[str], place: str) -> tuple[float, list[float], list[int]]:
    def bad(column: int, wanted: str) -> DataError:
        return DataError(
            f"{place}, column {column + 1}: {quoted(cells[column])} is not {wanted}. {_LAYOUT}"
        )

    cells = [cell.strip() for cell in cells[:_WIDTH]]
    label = _number(cells[0])
    if label not in (0, 1):
        raise bad(0, "a label of 0 or 1")
    counts = [_number(cell or "0") for cell in cells[1:_FIRST_ID]]
    for column, count in enumerate(counts, start=1):
        # "1.382" may be 1382 with a thousands mark, so only whole numbers pass.
        if not (abs(count) < 1e30 and count.is_integer()):
            raise bad(column, "a whole number")
    for column in range(_FIRST_ID, _WIDTH):
        if cells[column] and not _HEX.fullmatch(cells[column]):
            raise bad(column, "a hexadecimal id")
    return label, counts, [int(cell, 16) if cell else -1 for cell in cells[_FIRST_ID:]]

"""Text with separated cells. PyArrow parses each block, and Python's `csv` any irregular one."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ..cells.notation import MISSING
from ..cells.numbers import decimal_mark, string_buffers, values_by_mark
from ..errors import DataError, quoted
from . import byte_stream
from .base import SAMPLE_ROWS, Block, ReadOptions, TableFile
from .byte_stream import Address
from .decoding import to_clean_utf8
from .dialect import (
    UNIT_SEPARATOR,
    Dialect,
    Record,
    column_name,
    header_key,
    is_long,
    split_records,
)
from .short_rows import ShortRows, may_be_row, wrong_width

_TOTALS = {"total", "totals", "grand total", "sum"}


class TextFile(TableFile):
    """A text file. A block's address is its offset and size in UTF-8, and its first line.

    Args:
        path: The file.
        dialect: Its separator and header, given or from `detect_dialect`.
        options: What the user has said of it. Without a decimal mark, the sample gives one.
        sample_rows: How many rows to read now, as the sample.
    """

    _has_empty_ends = False

    def __init__(
        self,
        path: Path,
        dialect: Dialect,
        options: ReadOptions,
        sample_rows: int = SAMPLE_ROWS,
    ) -> None:
        super().__init__(path)
        self._dialect, self._encoding = dialect, options.encoding
        self._repeated = {header_key(cells) for _, cells in dialect.above}
        self._has_repeats = False
        self.has_header = dialect.header is not None
        self.names = [column_name(cell) for cell in dialect.header or [""] * dialect.width]
        for line, cells in dialect.skipped[:3]:
            self.notes.append(
                f"{path}, line {line} is no row of the table: {quoted(' '.join(cells).strip())}"
            )
        if dialect.has_row_names:
            self.note(f"{path}: the header is one cell short, so each row's first cell is its name")
        short = ShortRows()
        rows = [cells for _, cells in itertools.islice(self._first_records(short), sample_rows)]
        self._has_empty_ends = sum(not cells[dialect.width - 1] for cells in rows) > short.count
        self.sample = [[cells[at] for cells in rows] for at in range(dialect.width)]
        self.has_rows = bool(rows)
        self._totals = _TOTALS - {column_name(cells[0]) for cells in rows[:-1]}
        self.decimal_mark = options.decimal or decimal_mark(
            self.sample, options.missing | MISSING, options.bag_separator
        )
        if self.decimal_mark == "?" and dialect.separator == ",":
            self.decimal_mark = "."  # whoever writes 1.382 for 1382 separates with semicolons

    def mark_points_ambiguous(self) -> None:
        if not self.decimal_mark and self._dialect.separator != ",":
            self.decimal_mark = "?"

    def _first_records(self, short: ShortRows) -> Iterator[Record]:
        with byte_stream.open_stream(self.path, self._encoding) as stream:
            for line, block in byte_stream.split_blocks(stream, self.path, self._dialect.separator):
                yield from self.records(*self._without_preamble(line, block), short)

    def blocks(self, names: Sequence[str], addresses: Iterable[Any] | None) -> Iterator[Block]:
        self.check_unchanged()
        width, separator = self._dialect.width, self._dialect.separator
        parts = byte_stream.read_blocks(self.path, self._encoding, addresses, width, separator)
        short, rows = ShortRows(), 0
        # One block ahead, so that a file that was cut is refused before its last row is used.
        following = next(parts, None)
        while following:
            (address, data), following = following, next(parts, None)
            block = self._parse(names, address, data, short)
            rows += block.rows
            if addresses is None and following is None:
                is_ended = data.rstrip(b" \x1a").endswith((b"\n", b"\r"))
                for note in short.verdict(self.path, width, rows, is_ended, self._has_empty_ends):
                    self.note(note)
            yield block

    def _without_preamble(self, line: int, block: bytes) -> tuple[int, bytes]:
        """Clean a block, and drop the lines above the first row. Return its new first line too."""
        block, is_windows = to_clean_utf8(block)
        if is_windows:
            self.note_windows_text()
        if (above := self._dialect.first_line - line) > 0:
            parts = block.split(b"\n", above)
            return line + above, parts[above] if len(parts) > above else b""
        return line, block

    def _parse(
        self, names: Sequence[str], address: Address, data: bytes, short: ShortRows
    ) -> Block:
        line, block = self._without_preamble(address[2], data)
        if columns := self._parse_with_arrow(block):
            short.end_block(0)
        else:
            columns = self._parse_with_python(line, block, short)

        def place(row: int) -> str:
            found = next(itertools.islice(self.records(line, block, ShortRows()), row, None))
            return f"{self.path}, line {found[0]}"

        if len(columns[0]) and column_name(columns[0][-1].as_py()).rstrip(":") in self._totals:
            raise DataError(f"{place(len(columns[0]) - 1)} holds totals, not a row. Remove it.")
        by_name = dict(zip(self.names, columns, strict=True))
        chosen = {name: by_name[name] for name in names}
        return Block(chosen, len(columns[0]), address, place)

    def _parse_with_arrow(self, block: bytes) -> list[Any] | None:
        """Return the block's columns, or None if it needs the checks of the Python parser."""
        separator, names = self._dialect.separator, list(map(str, range(self._dialect.width)))
        has_quotes = not is_long(separator) and b'"' in block
        if is_long(separator):
            block = block.replace(separator.encode(), UNIT_SEPARATOR.encode())
            separator = UNIT_SEPARATOR
        if (has_quotes and f'{separator} "'.encode() in block) or (
            separator == " " and (b"  " in block or b"\n " in block)
        ):
            return None
        try:
            table = csv.read_csv(
                pa.BufferReader(block),
                csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block) + 1),
                csv.ParseOptions(delimiter=separator, quote_char='"' if has_quotes else False),
                csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()), check_utf8=False
                ),
            )
        except pa.ArrowInvalid:
            return None
        columns = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
        has_breaks = has_quotes and len(table) != sum(map(bool, block.split(b"\n")))
        return None if has_breaks or self._may_have_non_rows(columns) else columns

    def _may_have_non_rows(self, columns: list[Any]) -> bool:
        """Whether a row may be empty, or repeat what stands above the table."""
        spellings = (cell.strip().lower() for _, cells in self._dialect.above for cell in cells)
        names = {"", *spellings, *(name for each in self._repeated for name in each)}
        offsets, data = string_buffers(columns[0])
        if np.diff(offsets).all() and not any(name[:1].isdigit() for name in names):
            starts = data[offsets[:-1]]
            if (
                (starts >= ord("0")) & (starts <= ord("9"))
            ).all():  # the usual case, at little cost
                return False
        above, maybe = pa.array(names), None
        for column in columns:
            here = pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(column)), above)
            maybe = here if maybe is None else pc.and_(maybe, here)
            if not pc.any(maybe).as_py():
                return False
        return True

    def _parse_with_python(self, line: int, block: bytes, short: ShortRows) -> list[Any]:
        note = f"{self.path}: rows with nothing but separators are left out"
        separator = re.escape(self._dialect.separator.encode())
        if note not in self.notes and re.search(rb"(?m)^(?:%s)+$" % separator, block):
            self.notes.append(note)
        records = list(self.records(line, block, short))
        for last_line, _ in records[-1:]:
            short.end_block(last_line)
        rows = [cells for _, cells in records]
        return [pa.array([r[at] for r in rows], pa.string()) for at in range(self._dialect.width)]

    def records(
        self, first_line: int, block: bytes, short: ShortRows | None = None
    ) -> Iterator[Record]:
        """Yield the rows in some lines of the file, without repeated headers.

        Args:
            first_line: The number of the first line.
            block: Whole lines, as `to_clean_utf8` returns them.
            short: Counts the rows that lack their last cells. With None, those are refused.

        Raises:
            DataError: A row has too few or too many cells, or an unclosed quote.
        """
        found, text = self._dialect, block.decode().replace("\0", " ")
        header = header_key(found.header or [])
        for line, whole in split_records(text, found.separator, first_line):
            where, cells = f"{self.path}, line {line}", self._without_glued_header(whole)
            if self._has_unclosed_quote(cells):
                raise DataError(
                    f"{where}: a quote opens here and takes in the rows below. Close it, or write "
                    'a quote that belongs to the text as "" within quotes.'
                )
            if self._repeated and (names := header_key(cells)) in self._repeated:
                if not self._has_repeats:
                    self.notes.append(f"{where}: repeats of the header or a title are left out")
                self._has_repeats = True
                continue
            if header and sorted(names) == sorted(header):
                raise DataError(
                    f"{where}: the header comes again, in another order. Pass the files that were "
                    "joined here one by one."
                )
            lacks = len(cells) < found.width and (not found.header or any(self.names[len(cells) :]))
            if lacks and short is not None and may_be_row(cells, found):
                short.add((line, cells))
            elif lacks or any(cell.strip() for cell in cells[found.width :]):
                raise wrong_width(self.path, (line, cells), found.width)
            yield line, [*cells, *[""] * (found.width - len(cells))]

    def _has_unclosed_quote(self, cells: list[str]) -> bool:
        """Whether a quoted cell of several lines holds what looks like further rows."""
        found, text = self._dialect, self._dialect.separator.join(cells).rstrip("\n")
        rows = [line.split(found.separator) for line in text.split("\n")] if "\n" in text else []
        fitting = [row for row in rows[1:] if len(row) == found.width]
        return any(
            all(row[at].strip() in MISSING or values_by_mark(row[at]) for at in found.numeric)
            for row in fitting
        )

    def _without_glued_header(self, cells: list[str]) -> list[str]:
        """Remove a header that `cat` has joined to the last row of a file with no final newline."""
        header, width = self._dialect.header, self._dialect.width
        if (
            header
            and len(cells) == 2 * width - 1 > 1
            and header_key(cells[width:]) == header_key(header[1:])
        ):
            name = re.escape(header[0].strip())
            last, found = re.subn(rf'(?i)\s*("{name}"|{name})\s*$', "", cells[width - 1], count=1)
            if last.count('"') % 2:  # "id""header" was parsed as id"header
                last = last.removesuffix('"')
            return [*cells[: width - 1], last] if found else cells
        return cells

"""JSON Lines: an object on each line. PyArrow parses a block, and Python's `json` an odd one."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as arrow_json

from ..cells.texts import is_list
from ..errors import DataError, quoted
from .base import MAX_COLUMNS, Block, ReadOptions
from .byte_stream import read_blocks
from .decoding import to_clean_utf8
from .typed import TypedFile, is_usable, typed_block

_EXACT_FLOATS = 2.0**53


def is_json_lines(start: str) -> bool:
    """Tell JSON Lines by the start of a file. A remark above it is then reported as one."""
    return bool(re.match(r'\s*(?:(?:#|//|```).*\n\s*){0,9}\{[ \t]*["}]', start))


class JsonLinesFile(TypedFile):
    """A JSON Lines file. A key that a line lacks is an empty cell.

    Any line may bring a new key, so opening the file reads all of it.

    Args:
        path: The file.
        options: Its encoding, and the decimal mark of numbers that are stored as text.
    """

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path)
        self._encoding, self.decimal_mark = options.encoding, options.decimal or "."
        self._dated: dict[str, Any] = {}
        fields: dict[str, Any] = {}
        for (_, _, line), data in read_blocks(path, self._encoding, width=MAX_COLUMNS):
            for field in self._parse(line, data).schema:
                if field.name not in fields or not is_usable(field.type):
                    fields[field.name] = field
            if len(fields) > MAX_COLUMNS:
                break
        self._take_columns(fields.values())
        self._take_sample()

    def blocks(self, names: Sequence[str], addresses: Iterable[Any] | None) -> Iterator[Block]:
        self.check_unchanged()
        stored = self._stored_names(names)
        for address, data in read_blocks(self.path, self._encoding, addresses, len(self.names)):
            table = self._parse(address[2], data)
            found = dict(zip(table.column_names, table.columns, strict=True))
            columns = {name: found.get(key, pa.nulls(len(table))) for name, key in stored.items()}
            yield typed_block(columns, len(table), address, partial(self._place, address[2], data))

    def _place(self, first_line: int, data: bytes, row: int) -> str:
        return f"{self.path}, line {_lines(first_line, data)[row][0]}"

    def _parse(self, first_line: int, data: bytes) -> Any:
        block, is_windows = to_clean_utf8(data)
        if is_windows:
            self.note_windows_text()
        try:
            table = self._parse_with_arrow(block)
            rows = sum(bool(line.strip()) for line in block.split(b"\n"))
            if len(table) == rows and not any(map(_may_be_rounded, table.columns)):
                return table
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            pass  # a bad line, or a key with values of several types
        return self._parse_with_python(first_line, data)

    def _parse_with_arrow(self, block: bytes) -> Any:
        table = arrow_json.read_json(
            pa.BufferReader(block),
            arrow_json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            arrow_json.ParseOptions(explicit_schema=pa.schema(self._dated)),
        )
        # Arrow turns text that looks like a date into a timestamp, which would be another id.
        dated = {
            field.name: pa.list_(pa.string()) if is_list(field.type) else pa.string()
            for field in table.schema
            if pa.types.is_timestamp(field.type.value_type if is_list(field.type) else field.type)
        }
        self._dated |= dated
        return self._parse_with_arrow(block) if dated else table

    def _parse_with_python(self, first_line: int, data: bytes) -> Any:
        rows = []
        for number, line in _lines(first_line, data):
            try:
                rows.append(row := json.loads(line))
                json.dumps(row, ensure_ascii=False).encode()  # refuses half of a surrogate pair
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict):
                raise DataError(
                    f"{self.path}, line {number}: {quoted(line.decode())} is no JSON object. "
                    "Put one whole object on each line, and nothing else."
                )
        keys = dict.fromkeys(key for row in rows for key in row) or {"": None}
        return pa.table({key: _column([row.get(key) for row in rows]) for key in keys})


def _lines(first_line: int, data: bytes) -> list[tuple[int, bytes]]:
    lines = enumerate(to_clean_utf8(data)[0].split(b"\n"), first_line)
    return [(number, line) for number, line in lines if line.strip(b" \t\x1a")]


def _may_be_rounded(column: Any) -> bool:
    """Whether Arrow may have read a long id as a float."""
    values = pc.list_flatten(column) if is_list(column.type) else column
    is_float = pa.types.is_floating(values.type)
    return bool(is_float and (pc.max(pc.abs(values)).as_py() or 0) >= _EXACT_FLOATS)


def _column(values: list[Any]) -> Any:
    """Make an array of JSON values. If they have several types, each becomes its text."""
    bags = [each if isinstance(each, list) else [each] * (each is not None) for each in values]
    items = [item for bag in bags for item in bag]
    if any(isinstance(item, dict | list) for item in items):
        return pa.nulls(len(values), pa.struct([]))
    kinds = set(map(type, items)) - {type(None)}
    is_exact = kinds <= {int, float} and not any(abs(n) >= _EXACT_FLOATS for n in items if n)
    if not (is_exact or kinds == {float}):
        bags = [[_text(item) for item in bag] for bag in bags]
    if any(isinstance(each, list) for each in values):
        return pa.array(bags)
    return pa.array([bag[0] if bag else None for bag in bags])


def _text(value: Any) -> str | None:
    if value is None or value != value:
        return None
    return value if isinstance(value, str) else json.dumps(value)

"""What the formats with typed columns share: Parquet, JSON Lines and tables in memory."""

from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..cells.texts import as_text, is_list, is_number
from ..errors import DataError
from .base import MAX_COLUMNS, SAMPLE_ROWS, Block, TableFile
from .byte_stream import MAX_LINE_BYTES
from .dialect import UNNAMED, column_name

BLOCK_ROWS = 8192
MAX_CELL_BYTES = MAX_LINE_BYTES


class TypedFile(TableFile):
    """A file whose columns have names and Arrow types."""

    _stored: list[str]
    """The usable columns, as the file spells them. `names` starts with one for each."""

    def _take_columns(self, fields: Iterable[Any]) -> None:
        """Name the columns after the Arrow fields, and leave out those of no usable type."""
        fields = [field for field in fields if not field.name.startswith("__index_level_")]
        if len(fields) > MAX_COLUMNS:
            raise DataError(
                f"{self.path} has {len(fields):,} columns, and the limit is {MAX_COLUMNS:,}."
            )
        self._stored = [field.name for field in fields if is_usable(field.type)]
        for field in (field for field in fields if not is_usable(field.type)):
            self.notes.append(
                f"{self.path}: column {field.name} is left out: it holds {field.type}."
            )
        if not self._stored:
            raise DataError(f"{self.path} has no column of numbers, text or lists. Flatten it.")
        self.names = list(map(column_name, self._stored))
        self.has_header = self.names != list(map(str, range(len(self.names))))

    def _take_sample(self) -> None:
        """Fill `sample`. Only unnamed columns need one, and it is most of a small table's cost."""
        self.sample = [[] for _ in self.names]
        if self.has_header and not any(map(UNNAMED.fullmatch, self.names)):
            return
        names, self.names = self.names, list(map(str, range(len(self.names))))  # all distinct
        for block in self.blocks(self.names, None):
            for name, cells in zip(self.names, self.sample, strict=True):
                cells += as_text(block.columns[name][:SAMPLE_ROWS]).to_pylist()
            if block.rows:
                break
        self.names = names

    def _stored_names(self, names: Iterable[str]) -> dict[str, str]:
        """Map those of the names that the file stores to its own spelling."""
        stored = dict(zip(self.names, self._stored, strict=False))
        return {name: stored[name] for name in names if name in stored}


def is_usable(kind: Any) -> bool:
    inner = kind.value_type if is_list(kind) else kind
    inner = inner.value_type if pa.types.is_dictionary(inner) else inner
    is_foreign = isinstance(inner, pa.BaseExtensionType) and inner != pa.uuid()
    return not (pa.types.is_nested(inner) or is_foreign)


def typed_block(
    columns: dict[str, Any], rows: int, address: Any, place: Callable[[int], str]
) -> Block:
    """Make a block, with text for each column whose type says no more than its text would.

    Raises:
        DataError: A cell is larger than a line of text may be.
    """
    plain = {}
    for name, column in columns.items():
        if isinstance(column, pa.ChunkedArray):
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        kind = column.type
        if not (is_number(kind) or pa.types.is_temporal(kind) or pa.types.is_decimal(kind)):
            column = column if is_list(kind) else as_text(column)
            if (row := _first_huge_cell(column)) >= 0:
                raise DataError(
                    f"{place(row)}, column {name}: the cell is longer than {MAX_CELL_BYTES:,} "
                    f"bytes. Shorten it, or pass --ignore {name}."
                )
        plain[name] = column
    return Block(plain, rows, address, place)


def _first_huge_cell(column: Any) -> int:
    """Return the row of the first text or list that is over the limit, or -1."""
    if column.get_total_buffer_size() <= MAX_CELL_BYTES:
        return -1
    if is_list(column.type) and is_number(column.type.value_type):
        sizes = pc.list_value_length(column)
    else:
        sizes = pc.binary_length(as_text(column))
    return int(pc.index(pc.greater(sizes, MAX_CELL_BYTES), True).as_py())

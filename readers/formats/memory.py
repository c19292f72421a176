"""A table in memory. It gives what the same data in a Parquet file would."""

import sys
from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence, Set
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import DataError
from .base import Block
from .typed import BLOCK_ROWS, TypedFile, typed_block

_REFUSALS = (pa.ArrowException, OverflowError, TypeError, ValueError)


def is_table(source: Any) -> bool:
    """Tell a table from the paths of files. A column of paths is no table."""
    is_frame = hasattr(source, "__arrow_c_stream__") and hasattr(source, "columns")
    return is_frame or _is_pandas(source) or isinstance(source, Mapping | pa.RecordBatchReader)


def _is_pandas(source: Any) -> bool:
    pandas = sys.modules.get("pandas")  # it is no dependency
    return pandas is not None and isinstance(source, pandas.DataFrame)


class MemoryTable(TypedFile):
    """A table that `is_table` accepts. A block's address is its first row.

    Args:
        source: The table. Arrow may share its memory, so it must not change.
        decimal: The decimal mark of numbers that are stored as text. None means a point.
    """

    def __init__(self, source: Any, decimal: str | None) -> None:
        self.path, self.notes, self.decimal_mark = Path("the table"), [], decimal or "."
        self._table = _to_arrow(source)
        self.has_rows = len(self._table) > 0
        self._take_columns(self._table.schema)
        if len(set(self._stored)) < len(self._stored):
            twice = next(name for name in self._stored if self._stored.count(name) > 1)
            raise DataError(f"The table has the column {twice!r} twice. Rename one of them.")
        self._take_sample()

    def check_unchanged(self) -> None:
        """There is no file to look at."""

    def blocks(self, names: Sequence[str], addresses: Iterable[Any] | None) -> Iterator[Block]:
        whole = {name: self._table[stored] for name, stored in self._stored_names(names).items()}
        for first in range(0, len(self._table), BLOCK_ROWS) if addresses is None else addresses:
            rows = min(BLOCK_ROWS, len(self._table) - first)
            columns = {name: column.slice(first, rows) for name, column in whole.items()}
            yield typed_block(columns, rows, first, partial(self._place, first))

    def _place(self, first: int, row: int) -> str:
        return f"{self.path}, row {first + row + 1}"


def _to_arrow(source: Any) -> Any:
    if _is_pandas(source):
        columns = list(source.items())
        # As in `to_parquet`, an index with a name is a column, unless it only counts the rows.
        if type(index := source.index).__name__ != "RangeIndex":
            levels = [name for name in index.names if name is not None and name not in source]
            columns += [(name, index.get_level_values(name)) for name in levels]
    elif isinstance(source, Mapping):
        columns = list(source.items())
    else:
        return pa.table(source)
    names, arrays = [str(name) for name, _ in columns], [_to_array(*each) for each in columns]
    for name, array in zip(names, arrays, strict=True):
        if len(array) != len(arrays[0]):
            raise DataError(
                f"The table's column {name} has {len(array):,} rows, and {names[0]} has "
                f"{len(arrays[0]):,}. Give all columns one length."
            )
    return pa.Table.from_arrays(arrays, names)


def _to_array(name: Any, values: Any) -> Any:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "detach"):  # a tensor
        values = values.detach().cpu()
        values = (values.float() if str(values.dtype) == "torch.bfloat16" else values).numpy()
    is_one = isinstance(values, str | bytes | Mapping) or getattr(values, "ndim", 1) == 0
    if is_one or not isinstance(values, Iterable):
        raise DataError(
            f"The table's column {name} is one value. Give a list, with a value for each row."
        )
    if isinstance(values, Set) and not isinstance(values, KeysView):
        raise DataError(f"The table's column {name} is a set, which has no order. Give a list.")
    try:
        is_matrix = isinstance(values, np.ndarray) and values.ndim > 1
        return pa.array(list(values) if is_matrix else values, from_pandas=True)
    except _REFUSALS as error:
        raise DataError(
            f"The table's column {name} has values of several types, or of one that Arrow lacks "
            f"({error}). Convert them to one type, such as str."
        ) from None

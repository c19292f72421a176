"""Applying an `Encoding`: from a block of cells to labels, dense features and table rows."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..cells.ids import ZERO_BITS, hash_bags
from ..cells.numbers import parse_numbers
from ..encoding import Encoding, Label, Sparse
from ..errors import CellError, DataError
from ..formats.base import Block
from ..formats.parquet import as_text
from .rows import Rows


@contextlib.contextmanager
def locating_errors(block: Block, name: str, fix: str = "") -> Iterator[Any]:
    """Yield a column, and turn a `CellError` into a `DataError` with its file, line and column."""
    try:
        yield block.columns[name]
    except CellError as bad:
        hint = f". {fix}" if fix and str(bad).endswith("is not a number") else ""
        raise DataError(f"{block.place(bad.row)}, column {name}: {bad}{hint}.") from None


def label_values(block: Block, name: str, mark: str) -> np.ndarray:
    """Parse a label column. An empty cell is an error."""
    with locating_errors(block, name, "A label is a number, true or false, or yes or no") as cells:
        values = parse_numbers(cells, mark)
        for row in np.flatnonzero(np.isnan(values))[:1]:
            raise CellError(row, "the label is empty. Fill it in, or remove the row")
    return values


def dense_values(block: Block, name: str, mark: str) -> np.ndarray:
    """Parse a dense column as float32, with NaN where a cell is empty."""
    with locating_errors(block, name, f"Mend or empty it; for ids, pass --sparse {name}") as cells:
        return parse_numbers(cells, mark).astype(np.float32)


def signed_log(values: np.ndarray) -> np.ndarray:
    """Return sign(x) log(1 + |x|)."""
    result: np.ndarray = np.copysign(np.log1p(np.abs(values)), values)
    return result


def sparse_values(block: Block, name: str, mark: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes of a sparse column's ids, and the length of each bag."""
    with locating_errors(block, name) as cells:
        return hash_bags(as_text(cells), mark)


def encode(block: Block, encoding: Encoding, mark: str) -> Rows:
    """Encode a block's rows. A block without the label columns gets labels of 0."""
    labels = np.zeros((block.rows, len(encoding.labels)), np.float32)
    for at, label in enumerate(encoding.labels):
        if label.name in block.columns:
            labels[:, at] = encoded_labels(label_values(block, label.name, mark), label, block)
    dense, gaps = np.ones((encoding.dense_features, block.rows), np.float32), len(encoding.dense)
    for at, column in enumerate(encoding.dense):
        values = signed_log(dense_values(block, column.name, mark))
        is_empty = np.isnan(values)
        dense[at] = (values - column.mean) / column.scale
        dense[at, is_empty] = 0
        if column.has_gaps:
            dense[gaps], gaps = is_empty, gaps + 1
    bags = [_bags(block, column, mark) for column in encoding.sparse]
    nothing = np.empty(0, np.uint32), np.zeros(block.rows, np.int16)
    return Rows.from_columns(labels, np.ascontiguousarray(dense.T), bags or [nothing])


def encoded_labels(values: np.ndarray, label: Label, block: Block) -> np.ndarray:
    """Apply a label's threshold, or check that a binary label is 0 or 1."""
    if label.positive_from is not None:
        return values >= label.positive_from
    with locating_errors(block, label.name):
        for row in np.flatnonzero((values != 0) & (values != 1))[: label.is_binary]:
            raise CellError(row, f"the label is {values[row]:g}, where training had only 0 and 1")
    return values


def _bags(block: Block, column: Sparse, mark: str) -> tuple[np.ndarray, np.ndarray]:
    hashes, lengths = sparse_values(block, column.name, mark)
    return table_ids(hashes, column), lengths


def table_ids(hashes: np.ndarray, column: Sparse) -> np.ndarray:
    """Turn hashes, which are changed, into a table's rows or a growing table's ids."""
    zeros = np.uint64(2**ZERO_BITS - 1)
    if column.rows is None:
        return (hashes if column.keeps_zeros else hashes & ~zeros).view(np.int64)
    if column.keeps_zeros:
        hashes += (hashes & zeros) * np.uint64(0x9E3779B97F4A7C15)
    hashes >>= np.uint64(32)
    hashes *= np.uint64(column.rows)
    hashes >>= np.uint64(32)
    return hashes.astype(np.uint32)

"""Applying an `Encoding`: from a block of cells to labels, dense features and table rows."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ..cells.ids import ZERO_BITS, hash_bags, joined_ids
from ..cells.notation import MISSING, Notation
from ..cells.numbers import parse_numbers
from ..cells.texts import as_text, is_number
from ..cells.vectors import parse_vectors
from ..encoding import Encoding, Label, Sparse
from ..errors import CellError, DataError
from ..formats.base import Block
from .rows import Rows


@contextlib.contextmanager
def locating_errors(block: Block, name: str, fix: str = "") -> Iterator[Any]:
    """Yield a column, and turn a `CellError` into a `DataError` with its file, line and column."""
    try:
        yield block.columns[name]
    except CellError as bad:
        hint = f". {fix}" if fix and str(bad).endswith("is not a number") else ""
        raise DataError(f"{block.place(bad.row)}, column {name}: {bad}{hint}.") from None


def notation_of(encoding: Encoding, mark: str) -> Notation:
    """Return how an encoding reads the cells of a file with this decimal mark."""
    missing = frozenset({"", *encoding.missing})
    return Notation(mark, encoding.bag_separator, missing, encoding.trims_fractions)


def dense_widths(encoding: Encoding) -> dict[str, int | None]:
    """Map each dense column to the length of its vectors, or to None if it has single numbers."""
    return {c.name: None if c.position is None else c.position + 1 for c in encoding.dense}


def numbers_of(cells: Any, mark: str, missing: frozenset[str] = MISSING) -> np.ndarray:
    """Parse a column of any type as float64, with NaN where a cell is empty."""
    if pa.types.is_decimal(cells.type):
        mark = "."  # it is Arrow's text, not the file's
    return parse_numbers(cells if is_number(cells.type) else as_text(cells), mark, missing)


def label_values(block: Block, name: str, mark: str) -> np.ndarray:
    """Parse a label column. An empty cell is an error, so `missing` does not apply."""
    with locating_errors(block, name, "A label is a number, true or false, or yes or no") as cells:
        values = numbers_of(cells, mark)
        for row in np.flatnonzero(np.isnan(values))[:1]:
            raise CellError(row, "the label is empty. Fill it in, or remove the row")
    return values


def dense_values(block: Block, name: str, width: int | None, notation: Notation) -> np.ndarray:
    """Parse a dense column as float32 of shape (rows, width or 1), with NaN where it is empty."""
    fix = f"Mend or empty it, or list it in --missing; for ids, pass --sparse {name}"
    with locating_errors(block, name, fix) as cells:
        if width is not None:
            return parse_vectors(cells, width, notation).astype(np.float32)
        return numbers_of(cells, notation.mark, notation.missing).astype(np.float32)[:, None]


def signed_log(values: np.ndarray) -> np.ndarray:
    """Return sign(x) log(1 + |x|)."""
    result: np.ndarray = np.copysign(np.log1p(np.abs(values)), values)
    return result


def sparse_values(block: Block, name: str, notation: Notation) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes of a sparse column's ids, and the length of each bag."""
    with locating_errors(block, name) as cells:
        texts = joined_ids(cells, notation)
        return hash_bags(texts, notation.mark, notation.bag_separator, notation.missing)


def encode(block: Block, encoding: Encoding, mark: str) -> Rows:
    """Encode a block's rows. A block without the label columns gets labels of 0."""
    notation, widths = notation_of(encoding, mark), dense_widths(encoding)
    labels = np.zeros((block.rows, len(encoding.labels)), np.float32)
    for at, label in enumerate(encoding.labels):
        if label.name in block.columns:
            labels[:, at] = encoded_labels(label_values(block, label.name, mark), label, block)
    dense, gaps = np.ones((encoding.dense_features, block.rows), np.float32), len(encoding.dense)
    logs = {name: signed_log(dense_values(block, name, n, notation)) for name, n in widths.items()}
    for at, column in enumerate(encoding.dense):
        values = logs[column.name][:, column.position or 0]
        is_empty = np.isnan(values)
        dense[at] = (values - column.mean) / column.scale
        dense[at, is_empty] = 0
        if column.has_gaps:
            dense[gaps], gaps = is_empty, gaps + 1
    bags = [_bags(block, column, notation) for column in encoding.sparse]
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


def _bags(block: Block, column: Sparse, notation: Notation) -> tuple[np.ndarray, np.ndarray]:
    hashes, lengths = sparse_values(block, column.name, notation)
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

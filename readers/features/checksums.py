"""A checksum of the values that files hold, by which a resumed run notices other data.

It is stored, so it must not change. It is taken of the parsed values, column by column. So the
same rows give the same checksum in any format, order of columns, or split into files.
"""

import json
import zlib
from collections import defaultdict

import numpy as np

from ..encoding import Encoding
from ..formats.base import Block
from .encoder import (
    dense_values,
    dense_widths,
    encoded_labels,
    label_values,
    notation_of,
    sparse_values,
)


class Checksums:
    """A running CRC-32 for each column, so that the blocks' sizes do not change the result."""

    def __init__(self) -> None:
        self._running: dict[tuple[str, str], int] = defaultdict(int)

    def add_block(self, block: Block, mark: str, encoding: Encoding) -> None:
        """Add the columns that `encoding` uses. A cell that it cannot encode is a DataError."""
        for label in (label for label in encoding.labels if label.name in block.columns):
            self.add_labels(label.name, values := label_values(block, label.name, mark))
            encoded_labels(values, label, block)
        notation = notation_of(encoding, mark)
        for name, width in dense_widths(encoding).items():
            self.add_dense(name, dense_values(block, name, width, notation))
        for sparse in encoding.sparse:
            self.add_bags(sparse.name, *sparse_values(block, sparse.name, notation))

    def add_labels(self, column: str, values: np.ndarray) -> None:
        self._add(column, "labels", values.astype("<f4") + np.float32(0))

    def add_dense(self, column: str, values: np.ndarray) -> None:
        plain = values.astype("<f4") + np.float32(0)  # -0.0 becomes 0.0
        plain[np.isnan(plain)] = np.inf  # an empty cell's NaN has several bit patterns
        self._add(column, "dense", plain)

    def add_bags(self, column: str, hashes: np.ndarray, lengths: np.ndarray) -> None:
        self._add(column, "ids", hashes.astype("<u8", copy=False))
        self._add(column, "lengths", lengths.astype("<i2", copy=False))

    def _add(self, column: str, part: str, values: np.ndarray) -> None:
        if len(values):
            key = column, part
            self._running[key] = zlib.crc32(np.ascontiguousarray(values).data, self._running[key])

    def of_used_columns(self, encoding: Encoding) -> int:
        """Combine the checksums of the columns that `encoding` uses, in its order."""
        keys = [(each.name, "labels") for each in encoding.labels]
        keys += [(each.name, "dense") for each in encoding.dense]
        keys += [(each.name, part) for each in encoding.sparse for part in ("ids", "lengths")]
        return zlib.crc32(json.dumps([self._running[key] for key in keys]).encode())

"""Encoded rows. A row's ids lie together, so that shuffling touches little memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...common.jit import kernel, prefetch_bytes
from ...models import Batch
from ...models.integration import jagged


@dataclass(frozen=True)
class Rows:
    """Encoded rows, in row-major order.

    Attributes:
        labels: Shape (rows, labels).
        dense: Shape (rows, dense features).
        lengths: The size of each bag. Shape (rows, sparse features).
        ids: The table rows of all bags, by row and then by feature.
        offsets: Where each row starts in `ids`, and where the last one ends.
    """

    labels: np.ndarray
    dense: np.ndarray
    lengths: np.ndarray
    ids: np.ndarray
    offsets: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    @classmethod
    def from_columns(
        cls, labels: np.ndarray, dense: np.ndarray, bags: Sequence[tuple[np.ndarray, np.ndarray]]
    ) -> "Rows":
        """Build rows from `bags`, which has the ids and the lengths of each sparse feature."""
        ids, lengths = zip(*bags, strict=True)
        starts = np.cumsum([0, *map(len, ids[:-1])])
        return cls(labels, dense, *_by_row(np.concatenate(ids), starts, np.stack(lengths)))

    def _arrays(self) -> tuple[np.ndarray, ...]:
        ids = self.ids[self.offsets[0] : self.offsets[-1]]
        return self.labels, self.dense, self.lengths, ids, np.diff(self.offsets)

    def slice(self, start: int, end: int) -> "Rows":
        """Return a view of the rows from `start` to `end`."""
        parts = (each[start:end] for each in (self.labels, self.dense, self.lengths))
        return Rows(*parts, self.ids, self.offsets[start : end + 1])  # type: ignore[call-arg]

    def filter(self, is_kept: np.ndarray) -> "Rows":
        """Return a copy of the rows where a mask is true."""
        _, _, _, ids, sizes = self._arrays()
        parts = (each[is_kept] for each in (self.labels, self.dense, self.lengths))
        offsets = np.concatenate([[0], sizes[is_kept].cumsum()])
        return Rows(*parts, ids[np.repeat(is_kept, sizes)], offsets)  # type: ignore[call-arg]

    def batch(self, order: np.ndarray, features: Sequence[str]) -> Batch:
        """Copy the rows at the indices `order` into a batch, whose ids are feature-major."""
        ids, lengths = _by_feature(self.ids, self.offsets, self.lengths.take(order, 0), order)
        labels = torch.from_numpy(self.labels.take(order, 0))
        return Batch(
            torch.from_numpy(self.dense.take(order, 0)),
            jagged(features, torch.from_numpy(ids), torch.from_numpy(lengths.reshape(-1))),
            labels.squeeze(1),
        )


class RowBuffer:
    """Collects up to `rows` rows in memory that it reuses. New pages would slow reading by 10%."""

    def __init__(self, rows: int) -> None:
        self._capacity, self._arrays = rows, list[np.ndarray]()
        self._offsets = np.zeros(rows + 1, np.int64)
        self.count = 0

    def append(self, part: Rows) -> None:
        *by_row, ids, sizes = part._arrays()
        start, end, used = self.count, self.count + len(part), self._offsets[self.count]
        if not self._arrays:
            self._arrays = [np.empty((self._capacity, x.shape[1]), x.dtype) for x in by_row]
            self._arrays.append(np.empty(0, ids.dtype))
        if (needed := used + len(ids)) > len(self._arrays[-1]):
            larger = np.empty(min(needed * self._capacity // end, 64 * needed) * 9 // 8, ids.dtype)
            larger[:used] = self._arrays[-1][:used]
            self._arrays[-1] = larger
        for array, values in zip(self._arrays, by_row, strict=False):
            array[start:end] = values
        self._arrays[-1][used:needed] = ids
        self._offsets[start + 1 : end + 1] = used + sizes.cumsum()
        self.count = end

    def rows(self) -> Rows:
        return Rows(*self._arrays, self._offsets).slice(0, self.count)  # type: ignore[call-arg]


@kernel
def _by_row(ids: Any, starts: Any, lengths: Any) -> Any:
    """Transpose feature-major bags. Return the `lengths`, `ids` and `offsets` of `Rows`."""
    features, rows = lengths.shape
    by_row, offsets = np.empty((rows, features), np.int16), np.zeros(rows + 1, np.int64)
    result, at = np.empty_like(ids), np.uint64(0)
    for row in range(rows):
        for feature in range(features):
            by_row[row, feature] = length = lengths[feature, row]
            start = np.uint64(starts[feature])
            for step in range(np.uint64(length)):
                result[at + step] = ids[start + step]
            starts[feature] += length
            at += np.uint64(length)
        offsets[row + 1] = at
    return by_row, result, offsets


@kernel
def _by_feature(ids: Any, offsets: Any, lengths: Any, order: Any) -> Any:
    """Gather the rows `order`, and return their ids and lengths in feature-major order.

    The rows are gathered first, and then transposed while they are in the processor's cache.
    """
    rows, features = lengths.shape
    starts, total = np.empty(rows, np.uint64), np.uint64(0)
    for row in range(rows):
        starts[row] = total
        total += np.uint64(offsets[order[row] + 1] - offsets[order[row]])
    fetched = np.zeros(total + np.uint64(1), ids.dtype)
    for row in range(rows):
        coming = np.int64(ids.ctypes.data) + ids.itemsize * offsets[order[min(row + 8, rows - 1)]]
        prefetch_bytes(coming, ids.itemsize * features)
        source, target = np.uint64(offsets[order[row]]), starts[row]
        for step in range(np.uint64(offsets[order[row] + 1]) - source):
            fetched[target + step] = ids[source + step]
    result, by_feature = np.empty(len(fetched), np.int64), np.empty((features, rows), np.int32)
    at = np.uint64(0)
    for feature in range(features):
        for row in range(rows):
            length, start = np.uint64(lengths[row, feature]), starts[row]
            result[at] = fetched[start]  # for an empty bag too, which saves a branch
            if length > 1:
                for step in range(length):
                    result[at + step] = fetched[start + step]
            by_feature[feature, row], starts[row], at = length, start + length, at + length
    return result[:total], by_feature

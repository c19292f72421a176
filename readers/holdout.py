"""Which rows are set apart. A holdout counts them, so that any row can be reached by its number."""

from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any, Protocol

import numpy as np

from .errors import DataError

_MOST_SAMPLED = 1 << 20


class Holdout(Protocol):
    def held_before(self, rows: np.ndarray) -> np.ndarray:
        """Count the rows that are set apart before each of these row numbers."""


class EvenHoldout:
    """For a share of 0.2, every fifth row."""

    def __init__(self, share: float) -> None:
        self._held, self._of = Fraction(share).limit_denominator(10**6).as_integer_ratio()

    def held_before(self, rows: np.ndarray) -> np.ndarray:
        return rows * self._held // self._of


class RandomHoldout(EvenHoldout):
    """For a share of 0.2, one of every five rows, at a place that follows no period.

    It sets as many rows apart as `EvenHoldout`. A resumed run relies on these very places.
    """

    def __init__(self, share: float, rows: int) -> None:
        super().__init__(share)
        self._groups = rows * self._held // self._of

    def held_before(self, rows: np.ndarray) -> np.ndarray:
        group = super().held_before(rows)
        if not self._groups:
            return group
        start, end = (-(-each * self._of // self._held) for each in (group, group + 1))
        bits = (group.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            bits = (bits ^ (bits >> np.uint64(29))) * np.uint64(factor)
        place = start + (bits >> np.uint64(32)).astype(np.int64) % (end - start)
        counts: np.ndarray = group + ((place < rows) & (group < self._groups))
        return counts


class LatestHoldout:
    """The rows with the highest values of a column. Equal values stay on one side.

    It keeps 2 bits for each row.

    Args:
        share: About how many of the rows to set apart.
        rows: The number of rows.
        column: The column's name, for a message.
        read: Yields the column's values, block by block. It is called twice.
    """

    def __init__(
        self, share: float, rows: int, column: str, read: Callable[[], Iterable[np.ndarray]]
    ) -> None:
        random, chance = np.random.default_rng(0), _MOST_SAMPLED / max(1, rows)
        sample = [values[random.random(len(values)) < chance] for values in read()]
        if len({values.dtype for values in sample}) > 1:
            raise DataError(
                f"The column {column} has dates in some rows and numbers in others, so they have "
                "no order. Write all files' times in one way."
            )
        values, counts = np.unique(np.concatenate(sample), return_counts=True)
        if len(values) < 2:
            raise DataError(f"The column {column} has one value, so no rows are the latest.")
        later_share = 1 - counts.cumsum()[:-1] / counts.sum()
        first_held = values[1 + np.abs(later_share - share).argmin()]
        self._bits, row = np.zeros(rows // 64 + 1, np.uint64), 0
        for block in read():
            held = row + np.flatnonzero(block >= first_held)
            np.bitwise_or.at(self._bits, held // 64, np.uint64(1) << (held % 64).astype(np.uint64))
            row += len(block)
        self._before = np.concatenate([[0], _ones(self._bits).cumsum()])

    def held_before(self, rows: np.ndarray) -> np.ndarray:
        earlier = (np.uint64(1) << (rows % 64).astype(np.uint64)) - np.uint64(1)
        counts: np.ndarray = self._before[rows // 64] + _ones(self._bits[rows // 64] & earlier)
        return counts


_ONES_OF_BYTE = np.array([byte.bit_count() for byte in range(256)], np.uint8)


def _ones(words: np.ndarray) -> Any:
    return _ONES_OF_BYTE[words.view(np.uint8)].reshape(-1, 8).sum(1, dtype=np.int64)

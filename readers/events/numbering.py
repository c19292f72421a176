"""Numbering the users or the items from 0, in the order in which they first appear."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from ..cells.ids import ZERO_BITS

_WITHOUT_ZEROS, _LEAST_TO_MERGE = ~np.uint64(2**ZERO_BITS - 1), 1 << 16


@dataclass(frozen=True)
class Numbering:
    """Each number's id, as first spelled, and its hash. `keeps_zeros` is as in an `Encoding`."""

    ids: Any
    hashes: np.ndarray
    keeps_zeros: bool

    def __len__(self) -> int:
        return len(self.hashes)

    @cached_property
    def _order(self) -> np.ndarray:
        return self.hashes.argsort()

    def numbers(self, hashes: np.ndarray) -> np.ndarray:
        """Return the numbers of ids that have one."""
        wanted = hashes if self.keeps_zeros else hashes & _WITHOUT_ZEROS
        distinct, places = np.unique(wanted, return_inverse=True)  # ascending searches are faster
        return self._order[self.hashes.searchsorted(distinct, sorter=self._order)][places]


class NumberingBuilder:
    """Collects ids block by block. Those of `earlier` keep their numbers."""

    def __init__(self, earlier: Numbering | None) -> None:
        start = earlier or Numbering(pa.array([], pa.large_string()), np.empty(0, np.uint64), False)
        self._earlier, self._parts, self._waiting = earlier, [(start.ids, start.hashes)], 0

    def add(self, texts: Any, hashes: np.ndarray) -> None:
        self._parts.append(_first_of_each(texts.cast(pa.large_string()), hashes))
        self._waiting += len(self._parts[-1][1])
        if self._waiting > max(_LEAST_TO_MERGE, len(self._parts[0][1])):
            self._merge()

    def _merge(self) -> None:
        texts, hashes = zip(*self._parts, strict=True)
        self._parts = [_first_of_each(pa.concat_arrays(texts), np.concatenate(hashes))]
        self._waiting = 0

    def finish(self) -> Numbering:
        self._merge()
        ((texts, hashes),) = self._parts
        plain = _first_of_each(texts, hashes & _WITHOUT_ZEROS)
        keeps_zeros = self._earlier.keeps_zeros if self._earlier else len(plain[1]) < len(hashes)
        return Numbering(texts, hashes, True) if keeps_zeros else Numbering(*plain, False)


def _first_of_each(texts: Any, hashes: np.ndarray) -> tuple[Any, np.ndarray]:
    firsts = np.sort(np.unique(hashes, return_index=True)[1])
    return texts.take(firsts), hashes[firsts]

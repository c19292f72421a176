"""A rank's batches, shuffled within a bounded window, and resumable at any batch.

Note [Batches follow from row numbers]
    The holdout, a rank's share and the shuffle are functions of the rows, the seed and the
    epoch. They never depend on where a file or a block ends. So the same rows give the same
    batches in any format, and an epoch and a batch number are enough to resume.
"""

import bisect
import logging
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from ..models import Batch
from .data import Data
from .features.rows import RowBuffer, Rows
from .holdout import EvenHoldout, Holdout, RandomHoldout

FORMAT_VERSION = 2
"""The version of `state_dict()`. Version 1 stored neither this number nor the data's checksum."""
_UNSHUFFLED_WINDOW, _CACHE_BYTES = 8192, 4 << 30
logger = logging.getLogger("embedline.readers")


class Batches:
    """A loader of one rank's batches.

    Each `iter()` gives the rest of the present epoch, and then the next epoch begins. Each rank
    gets one contiguous range of rows. The ranges differ by one row at most, and all ranks get the
    same number of batches, unless there are too few rows for that.

    Args:
        data: The result of `open_data`.
        batch_size: The most rows in a batch. The rows are spread evenly over the batches.
        holdout: The share of rows to set apart.
        split: Which rows those are. For a share of 0.2, "even" takes every fifth row. "random"
            takes one of every five, so it follows no period in the files. No seed changes either.
        split_by: A column of numbers or ISO dates. If it is given, its latest rows are set apart.
        held_out: Whether to give the rows that are set apart, instead of the others.
        shuffle_rows: Shuffle within windows of up to this many rows, anew in each epoch. Two
            windows are in memory. 0 keeps the files' order.
        seed: The seed of the shuffle.
        rank: This process's rank.
        ranks: The number of ranks that share the rows.
        cache_bytes: The most that this process keeps of the encoded rows in a temporary file, so
            that later epochs parse no text. All loaders of one `data` share that file.

    Attributes:
        rows: The number of rows that all ranks together get in an epoch.

    Raises:
        ValueError: An argument is out of range.
        DataError: The column `split_by` is missing, or has a cell that is no time.

    Example:
        >>> data = open_data("clicks.csv")
        >>> train = Batches(data, 1024, holdout=0.2, shuffle_rows=131_072)
        >>> test = Batches(data, 1024, holdout=0.2, held_out=True)
    """

    def __init__(
        self,
        data: Data,
        batch_size: int,
        *,
        holdout: float = 0,
        split: str = "even",
        split_by: str | None = None,
        held_out: bool = False,
        shuffle_rows: int = 0,
        seed: int = 0,
        rank: int = 0,
        ranks: int = 1,
        cache_bytes: int = _CACHE_BYTES,
    ) -> None:
        if batch_size < 1 or shuffle_rows < 0 or seed < 0:
            raise ValueError("batch_size must be 1 or more, and shuffle_rows and seed 0 or more.")
        if not (0 <= holdout < 1 and 0 <= rank < ranks):
            raise ValueError("holdout must be from 0 to below 1, and rank from 0 to below ranks.")
        if split not in ("even", "random"):
            raise ValueError(f"split is 'even' or 'random', not {split!r}.")
        self._data, self._held_out, self._cache_bytes = data, held_out, cache_bytes
        self._holdout: Holdout = EvenHoldout(holdout)
        self._split: list[Any] = []
        if holdout and split_by is not None:
            self._holdout, self._split = data._latest_rows(split_by, holdout), ["latest", split_by]
        elif holdout and split == "random":
            self._holdout, self._split = RandomHoldout(holdout, data.rows), ["random"]
        self._shuffles, self._seed = shuffle_rows > 0, (seed, rank)
        self.rows = self._selected_before_row(data.rows)
        self._start, end = (self.rows * each // ranks for each in (rank, rank + 1))
        self._mine = end - self._start
        self._count = min(self._mine, math.ceil(math.ceil(self.rows / ranks) / batch_size))
        # The windows are of equal size, since a short last one would hardly be shuffled.
        windows = math.ceil(
            self._count / max(1, (shuffle_rows or _UNSHUFFLED_WINDOW) // batch_size)
        )
        self._window = math.ceil(self._count / max(1, windows)) or 1
        self._epoch = self._next = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not hasattr(self, "_holdout"):  # a pickle of the first release
            self._share: Fraction
            self._holdout = EvenHoldout(float(self._share))
            self._split, self._cache_bytes = [], _CACHE_BYTES

    def __len__(self) -> int:
        """Return the number of this rank's batches in a whole epoch."""
        return self._count

    def state_dict(self) -> dict[str, Any]:
        """Record the loader's position.

        Returns:
            The epoch and the next batch, with what identifies the loader and its data.
        """
        return {
            "format_version": FORMAT_VERSION,
            "epoch": self._epoch,
            "batch": self._next,
            "of": self._identity(),
            "data_checksum": self._data.checksum,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a recorded position.

        Args:
            state: The result of `state_dict()`. If it was taken between two epochs, it may come
                from a loader with other options, or with other data, which logs a warning.

        Raises:
            ValueError: The state is from the middle of an epoch, and of other data or options. Or
                its format is newer than this release.
        """
        if (version := state.get("format_version", 1)) > FORMAT_VERSION:
            raise ValueError(
                f"The loader's state has format version {version}, and this Embedline reads up to "
                f"{FORMAT_VERSION}. Upgrade Embedline."
            )
        if state["batch"] and list(state["of"]) != self._identity():
            raise ValueError(
                "This state is from a loader with other rows, batch size, shuffling, seed or rank. "
                "Make the loader as it was."
            )
        if len({state.get("data_checksum"), self._data.checksum} - {None}) > 1:
            first, *others = self._data.paths
            files = f"{first} and {len(others)} more files" if others else first
            problem = f"This state is from a loader of other data than that in {files}"
            if state["batch"]:
                raise ValueError(
                    f"{problem}: values have changed, or their order. Give it the files as they "
                    "were, or load the checkpoint with position=False."
                )
            logger.warning("%s. The next epoch runs on the new data.", problem)
        self._epoch, self._next = state["epoch"], state["batch"]

    def _identity(self) -> list[Any]:
        """Return the values that decide which rows a batch number stands for. They are stored."""
        sizes = self._start, self._mine, self._count, self._window
        return [*sizes, self._shuffles, *self._seed, *self._split]

    def __iter__(self) -> Iterator[Batch]:
        """Return an iterator over the rest of the present epoch."""
        return self._batches(self._epoch, self._next)

    def _batches(self, epoch: int, start: int) -> Iterator[Batch]:
        features, first = self._data.encoding.features, start - start % self._window
        windows = _ShuffleWindows(
            self._selected_rows(self._first_row_of(first)), self._first_row_of(self._window) + 1
        )
        for window in range(first, self._count, self._window):
            last = min(self._count, window + self._window)
            base = self._first_row_of(window)
            rows = windows.advance(self._first_row_of(last) - base)
            coming = self._first_row_of(last + self._window) - self._first_row_of(last)
            order = np.arange(len(rows))
            if self._shuffles:
                np.random.default_rng([*self._seed, epoch, window]).shuffle(order)
            for batch in range(max(window, start), last):
                low, high = self._first_row_of(batch) - base, self._first_row_of(batch + 1) - base
                windows.fill(min(high, coming))  # bit by bit, so that no step waits long
                self._epoch, self._next = epoch, batch + 1
                yield rows.batch(order[low:high], features)
        self._epoch, self._next = epoch + 1, 0

    def _first_row_of(self, batch: int) -> int:
        """Return where a batch starts among this rank's rows."""
        return min(self._mine, self._mine * batch // max(1, self._count))

    def _selected_before(self, rows: np.ndarray) -> np.ndarray:
        """Count the rows before each of these, on this side of the holdout."""
        held = self._holdout.held_before(rows)
        return held if self._held_out else rows - held

    def _selected_before_row(self, row: int) -> int:
        return int(self._selected_before(np.array([row], np.int64))[0])

    def _selected_rows(self, skipped: int) -> Iterator[Rows]:
        """Yield this rank's rows block by block, without the first `skipped` of them."""
        start, end = (
            bisect.bisect_left(range(self._data.rows + 1), count, key=self._selected_before_row)
            for count in (self._start + skipped, self._start + self._mine)
        )
        self._cache = cache = self._data._row_cache()  # held, so that the next epoch finds it
        for first, rows in self._data._encoded_rows(start, end, cache, self._cache_bytes):
            if self.rows < self._data.rows:
                counts = self._selected_before(np.arange(first, first + len(rows) + 1))
                rows = rows.filter(np.diff(counts) > 0)
            yield rows


class _ShuffleWindows:
    """Two buffers of rows: the next window is filled while the present one gives batches."""

    def __init__(self, parts: Iterator[Rows], rows: int) -> None:
        self._parts, self._rest = parts, list[Rows]()
        self._next, self._present = RowBuffer(rows), RowBuffer(rows)

    def fill(self, count: int) -> None:
        """Read until the next window has `count` rows."""
        while (wanted := count - self._next.count) > 0:
            part = self._rest.pop() if self._rest else next(self._parts)
            if len(part) > wanted:
                self._rest.append(part.slice(wanted, len(part)))
            if len(part):
                self._next.append(part.slice(0, min(wanted, len(part))))

    def advance(self, count: int) -> Rows:
        """Complete the next window with `count` rows, make it the present one, and return it."""
        self.fill(count)
        self._next, self._present = self._present, self._next
        self._next.count = 0
        return self._present.rows()

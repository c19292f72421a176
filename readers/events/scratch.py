"""An array in a temporary file that has no name, so that it goes with its process."""

import contextlib
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import DataError

EVENTS_AT_ONCE = 1 << 20
"""How many events are in memory while a log is sorted or saved, unless one user has more."""


def ranges_of(lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Yield consecutive users who have about `EVENTS_AT_ONCE` events together."""
    part = (lengths.cumsum() - lengths) // EVENTS_AT_ONCE
    yield from np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(part)) + 1)


class ScratchArray:
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.size, self._lock = np.dtype(dtype), 0, threading.Lock()
        with _naming_the_folder():
            self._file = tempfile.TemporaryFile(buffering=0, prefix="embedline-events-")  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)

    def write(self, values: np.ndarray, start: int | None = None) -> int:
        """Write at `start`, or else at the end. Return where."""
        rest = np.ascontiguousarray(values, self.dtype).view(np.uint8)
        with self._lock, _naming_the_folder():
            start = self.size if start is None else start
            self._file.seek(start * self.dtype.itemsize)
            while len(rest):
                rest = rest[self._file.write(rest.data) :]
            self.size = max(self.size, start + len(values))
        return start

    def read(self, starts: Any, lengths: Any) -> np.ndarray:
        """Return these spans, one after the other. Neighbours take one call together."""
        lengths = np.asarray(lengths, np.int64) * self.dtype.itemsize
        starts = (np.asarray(starts, np.int64) * self.dtype.itemsize)[lengths > 0]
        lengths = lengths[lengths > 0]
        is_first = starts != np.concatenate([[-1], starts + lengths])[:-1]
        result = np.empty(lengths.sum(), np.uint8)
        bounds, memory = (
            [*(lengths.cumsum() - lengths)[is_first].tolist(), len(result)],
            result.data,
        )
        with self._lock:
            for start, at, end in zip(starts[is_first].tolist(), bounds, bounds[1:], strict=False):
                self._file.seek(start)
                while at < end:
                    if not (count := self._file.readinto(memory[at:end])):
                        raise OSError("The temporary file of the events has been cut short.")
                    at += count
        return result.view(self.dtype)

    def blocks(self) -> Iterator[np.ndarray]:
        for start in range(0, self.size, EVENTS_AT_ONCE):
            yield self.read([start], [min(EVENTS_AT_ONCE, self.size - start)])


@contextlib.contextmanager
def _naming_the_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"The events cannot be sorted in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR "
            "to a folder with 48 bytes of room for each event."
        ) from None

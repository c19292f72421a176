"""Encoded blocks in a temporary file, so that later epochs parse no text."""

import logging
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Hashable
from typing import IO, Any

import numpy as np

from .rows import Rows

logger = logging.getLogger("embedline.readers")


class RowCache:
    """Keeps the first blocks that fit. Its file has no name, so it goes with its process.

    A copy in another process starts empty.
    """

    def __init__(self) -> None:
        self._lock, self._is_broken = threading.Lock(), False
        self._file: IO[bytes] | None = None
        self._places: dict[Hashable, tuple[int, list[tuple[tuple[int, ...], Any]]]] = {}
        self._size = self._room = 0

    def __reduce__(self) -> Any:
        return RowCache, ()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places

    def get(self, key: Hashable) -> Rows:
        offset, layouts = self._places[key]
        arrays = [np.empty(shape, dtype) for shape, dtype in layouts]
        with self._lock:
            assert self._file is not None
            self._file.seek(offset)
            for array in arrays:
                self._file.readinto(array)  # type: ignore[attr-defined]
        return Rows(*arrays)

    def put(self, key: Hashable, rows: Rows, most_bytes: int) -> None:
        """Keep a block, if the file then has at most `most_bytes` and half of the free disk."""
        arrays = [np.ascontiguousarray(array) for array in vars(rows).values()]
        with self._lock:
            end = self._size + sum(array.nbytes for array in arrays)
            if end > most_bytes or self._is_broken:
                return
            try:
                file = self._file or self._open()
                if end > self._room:
                    return
                for array in arrays:
                    _write_all(file, array)
            except OSError as error:
                self._is_broken = True
                logger.warning(
                    "The rows' cache cannot be written (%s), so later epochs parse the files "
                    "again. Set TMPDIR to a folder with room.",
                    error.strerror,
                )
                return
            self._places[key], self._size = (self._size, [(a.shape, a.dtype) for a in arrays]), end

    def _open(self) -> IO[bytes]:
        self._room = shutil.disk_usage(tempfile.gettempdir()).free // 2
        self._file = tempfile.TemporaryFile(buffering=0, prefix="embedline-rows-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        return self._file


def _write_all(file: IO[bytes], array: np.ndarray) -> None:
    file.seek(0, os.SEEK_END)
    rest = array.reshape(-1).view(np.uint8)
    while len(rest):
        rest = rest[file.write(rest.data) :]

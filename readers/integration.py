"""What Embedline's commands and benchmark may use of the readers, beyond their public names.

This is no interface for users, and it may change in any release. Importing it needs no PyArrow.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .formats.paths import expand

if TYPE_CHECKING:
    from .data import Data

__all__ = ["expand", "read_criteo_rows", "spellings", "unused_time_columns"]


def spellings(data: "Data") -> Iterator[dict[str, Any]]:
    """Yield, for each block and feature, an Arrow table of the distinct ids.

    Its column `id` has the text as in the file, and `key` has the id that a batch holds.
    """
    return data._spellings()


def unused_time_columns(data: "Data") -> list[str]:
    """Return the columns that were left out because they hold a time."""
    ignored = data._roles.ignored if data._roles else {}
    return [name for name, why in ignored.items() if why == "a time"]


def read_criteo_rows(path: str | Path, max_rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Read the first rows of a Criteo click log, with columns taken by position.

    Args:
        path: A text file with a label, 13 counts and 26 hexadecimal ids a line.
        max_rows: The most rows to read. Later lines are not checked.

    Returns:
        The labels and the counts as float32, and the ids as int64, each with one entry a row. An
        empty count is 0, and an empty id is -1.

    Raises:
        DataError: The file cannot be read, has no rows, or has a bad row among those wanted.
    """
    from .formats import criteo  # it imports PyArrow

    return criteo.read_rows(Path(path), max_rows)

"""What Embedline's commands and benchmark may use of the readers, beyond their public names.

This is no interface for users, and it may change in any release. Importing it needs no PyArrow.
"""

from pathlib import Path

import numpy as np

from .formats.paths import expand

__all__ = ["expand", "read_criteo_rows"]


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

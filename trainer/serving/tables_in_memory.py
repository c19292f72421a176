"""The check of a table that a loaded model is given."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np


def require_table(table: Any) -> Any:
    """Refuse what the reader would take for the names of files."""
    if table is None or isinstance(table, Sequence | np.ndarray | os.PathLike):
        raise TypeError(
            f"Pass a pandas or Arrow table or a dict of columns, not a {type(table).__name__}. "
            "pyarrow.Table.from_pylist makes one from a list of rows."
        )
    return table

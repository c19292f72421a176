"""Readers: batches from data files, from a table in memory, or from a random generator.

Start reading at `opening.py`. A row passes through `formats` (bytes to cells), `cells` (text to
numbers and hashes), `features` (columns to a model's inputs) and `batches.py`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ..common.moved import keep_old_modules
from .encoding import Encoding
from .errors import DataError
from .synthetic import synthetic_batches

if TYPE_CHECKING:
    from .batches import Batches
    from .data import Data
    from .events.batches import EventBatches
    from .events.histories import Events
    from .events.opening import open_events
    from .opening import open_data

__all__ = [
    "Batches",
    "Data",
    "DataError",
    "Encoding",
    "EventBatches",
    "Events",
    "open_data",
    "open_events",
    "synthetic_batches",
]

# These are imported on first use, so that random batches need no PyArrow.
_MODULES = {
    "Batches": "batches",
    "Data": "data",
    "open_data": "opening",
    "EventBatches": "events.batches",
    "Events": "events.histories",
    "open_events": "events.opening",
}

# Where the first release had it. A pickled error names that module.
keep_old_modules(__name__, {"limits": [DataError]})


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})

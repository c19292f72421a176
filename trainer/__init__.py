"""Checkpoints, trained models, and the work behind the commands, from `train` to `export`.

The checkpoints and `load_run` are public. `docs/architecture.md` has a map of this package.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ..common.moved import keep_old_modules
from .checkpoint import load_checkpoint, save_checkpoint
from .errors import CheckpointError

if TYPE_CHECKING:
    from .serving.recommender import Recommender
    from .serving.trained import TrainedModel, load_run

__all__ = [
    "CheckpointError",
    "Recommender",
    "TrainedModel",
    "load_checkpoint",
    "load_run",
    "save_checkpoint",
]

# These are imported on first use, so that checkpoints need no PyArrow.
_LAZY = ("Recommender", "TrainedModel", "load_run")

# Where the first release had it. A pickled error names that module.
keep_old_modules(__name__, {"folder": [CheckpointError]})


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.serving.trained"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})

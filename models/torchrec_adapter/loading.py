"""Loading TorchRec, which is optional, only when something needs it."""

import functools
import importlib.util
import sys
from typing import Any

from ..batch import Batch
from ..compat.installation import InstallationError, import_torchrec


@functools.cache
def is_available() -> bool:
    """Return whether TorchRec is installed and can be loaded. This loads it."""
    try:
        return is_installed() and bool(require_torchrec())
    except InstallationError:  # reported by whatever needs it
        return False


def is_installed() -> bool:
    return importlib.util.find_spec("torchrec") is not None


def is_loaded() -> bool:
    """Return whether TorchRec has been imported. If not, no model has a module of it."""
    return sys.modules.get("torchrec") is not None


def require_torchrec() -> Any:
    """Return the module `torchrec`, or raise InstallationError with the command to repair it."""
    torchrec = import_torchrec()
    torchrec.Pipelineable.register(Batch)  # TorchRec's pipelines ask for the type
    return torchrec

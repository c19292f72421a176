"""What the benchmark asks of the operating system."""

import contextlib
import os
import re
import sys
from pathlib import Path

from ..common import launcher
from .settings import BenchError

RESET_PEAK = Path("/proc/self/clear_refs")
_MEMINFO, _CGROUP = Path("/proc/meminfo"), Path("/sys/fs/cgroup")
_LIMITS = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


def under_torchrun() -> bool:
    """Return whether torchrun has started this process, and has a store for workers to meet in."""
    return launcher.under_torchrun() and "MASTER_PORT" in os.environ


def ram_bytes() -> int:
    """Return 0 where the system does not tell."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 0


def free_bytes() -> int:
    """Return the memory that is left, within a container's limit. Return 0 if that is unknown."""
    try:
        free = 1024 * int(re.findall(r"MemAvailable:\s*(\d+)", _MEMINFO.read_text())[0])
    except (OSError, IndexError):
        return 0
    for files in _LIMITS:
        with contextlib.suppress(OSError, ValueError):  # "max" is no limit
            limit, used = (int((_CGROUP / name).read_text()) for name in files)
            free = min(free, limit - used)
    return free


def has_resident_peak() -> bool:
    return RESET_PEAK.exists()


def require_linux(what: str, way_out: str) -> None:
    if sys.platform != "linux":
        raise BenchError(f"{what} needs Linux, and this is {sys.platform}. {way_out}")

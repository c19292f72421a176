"""Letting the ids lane rest while it has nothing to hide.

On one rank, TorchRec's `input_dist` only rearranges its argument. For a small batch that takes less
than handing it to a thread and checking it afterwards.
"""

import itertools
import statistics
import time
from collections.abc import Iterable

from . import torchrec_adapter as torchrec
from .sites import Site

_WORTH_HIDING = 0.002
_TIMED, _RESTED = 8, 1000


class Resting:
    """Times some batches on the lane, and then leaves many to forward if they were cheap."""

    def __init__(self) -> None:
        self._marks: list[float] = []
        self.left = 0

    def note_batch(self) -> None:
        """The lane calls this after each batch. Its thread does nothing else."""
        self._marks.append(time.thread_time())

    def takes_batch(self, sites: Iterable[Site]) -> bool:
        if len(self._marks) > _TIMED:
            marks, self._marks = self._marks, []
            usual = statistics.median(end - start for start, end in itertools.pairwise(marks))
            self.left = _RESTED if usual < _WORTH_HIDING else 0
        is_resting = self.left and all(torchrec.has_own_input_dist(site.module) for site in sites)
        self.left = self.left - 1 if is_resting else 0
        return bool(is_resting)

"""Taking one row's steps on this rank."""

import time
from collections.abc import Iterator
from typing import Any

from ...pipelines import TrainPipeline
from ...pipelines.integration import PipelineAccess
from ..settings import TAIL_BATCHES, BenchError, Settings
from ..training.contenders import Contender
from ..training.subjects import Subject
from . import stored
from .meters import Meter, dense_bytes
from .recording import Recorder


def lead_in(settings: Settings) -> int:
    """Return the untimed steps that start a block, and fill the lanes and the caches again.

    With a slow loader they use up the batches that came in the pause, and the one that repays it.
    """
    return TAIL_BATCHES + settings.prefetch_batches if settings.workload.loader_wait else 2


class SlowLoader:
    """Waits before each batch, and gains nothing from the time in which other rows train."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._owed = seconds, 0.0
        self._paused_at = self._ready_at = 0.0

    def wait(self) -> None:
        if self._seconds:
            owed, self._owed = self._owed, 0.0
            time.sleep(self._seconds + owed)
            self._ready_at = time.perf_counter()

    def pause(self) -> None:
        self._paused_at = time.perf_counter()

    def resume(self) -> None:
        """Add what a lane has waited since `pause` to the next batch's wait."""
        if self._paused_at:
            self._owed = max(0.0, self._ready_at - self._paused_at)


class Stepper:
    """A row's loop or pipeline over its subject, which can stop and go on later."""

    def __init__(
        self,
        contender: Contender,
        subject: Subject,
        loop: Any,
        batch_count: int | None,
        loader_seconds: float,
        link_gbit: float,
    ) -> None:
        self._subject, self._loop, self._is_split = subject, loop, contender.micro_batches > 1
        self._loader, self._recorder = SlowLoader(loader_seconds), Recorder(loop, link_gbit)
        self._batches: Iterator[Any] = subject.feed(batch_count, self._loader.wait)
        self._losses: Any = None
        subject.model.register_forward_hook(self._note_losses)

    def _note_losses(self, module: Any, arguments: Any, result: Any) -> None:
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise BenchError("The model's forward must return (losses, output).")
        self._losses = result[0].detach()

    def advance(self, steps: int) -> None:
        for _ in range(steps):
            if self._is_split:  # the output is the whole batch's losses
                self._losses = self._loop.progress(self._batches).detach()
            else:
                self._loop.progress(self._batches)

    def measure(self, meter: Meter, before: int, steps: int, after: int) -> dict[str, Any]:
        """Measure `steps` steps, between others that are left out. The loss is the last one's."""
        self._loader.resume()
        self.advance(before)
        self._recorder.start()
        meter.mark()
        for _ in range(steps):
            self.advance(1)
            meter.mark()
        self._loader.pause()
        recorded = self._recorder.stop(steps)
        self.advance(after)
        self.pause()
        return {"readings": meter.readings(), "losses": self._losses.sum().item(), **recorded}

    def pause(self) -> None:
        """Leave nothing behind that would slow the next row: no job, and no OpenMP team."""
        if isinstance(self._loop, TrainPipeline):
            PipelineAccess(self._loop).end_lane_threads()

    def facts(self) -> dict[str, Any]:
        subject = self._subject
        found: dict[str, Any] = {"dense_bytes": dense_bytes(subject.model, subject.optimizer)}
        if isinstance(self._loop, TrainPipeline):
            explanation = self._loop.explain()
            found["calls"] = [stored.call_to_json(call) for call in explanation]
            found["lanes"] = explanation.lanes
        return found

"""Where a pipeline's time and memory go."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from . import nests
from .context import TrainPipelineContext
from .schedule import EMBEDDINGS, IDS, LOADER, MAIN, PREFETCH, Row

_WEIGH_EVERY = 64
_WORTH_SAYING = 0.1
"""The share of the time that the caller must wait before a lane counts as the bottleneck."""
_ADVICE = {
    LOADER: "Give the loader more workers, or do less in it and in transform=.",
    "agree": "Another rank's loader is slower than this one's. See its stats().",
    IDS: "Send fewer ids, shard table-wise, or use a pipeline that sends them ahead (SparseDist).",
    PREFETCH: "Raise cache_bytes or prefetch_batches.",
    EMBEDDINGS: "Call accelerate(model), use a smaller dim, or spread the tables over more ranks.",
    "forward": "Nothing waits for a lane. Call accelerate(model), or make the dense part cheaper. "
    "If it waits for embeddings from other ranks, SemiSync hides that.",
    "optimizer": "Nothing waits for a lane. Try accumulate=, a fused optimizer, or Fused.",
}


@dataclass(frozen=True)
class StageStats:
    name: str
    lane: str
    runs: int
    busy_seconds: float
    waiting_seconds: float
    """For the stages whose results it needs."""
    held_bytes: int
    """The most that its results for one batch have taken, in two of 64 batches."""


@dataclass(frozen=True)
class Stats:
    stages: tuple[StageStats, ...]
    seconds: float
    """Spent in `progress`."""
    waiting_seconds: float
    """Of those, spent on waiting for lanes or on working in their place."""
    bottleneck: str
    """A stage's name; empty if no batch has run."""
    advice: str

    def __str__(self) -> str:
        if not self.bottleneck:
            return "No batch has run."
        lines = [f"{'stage':20}{'lane':12}{'busy ms':>10}{'waiting ms':>12}{'MiB':>9}"]
        lines += [
            f"{s.name:20}{s.lane:12}{1000 * s.busy_seconds / s.runs:10.2f}"
            f"{1000 * s.waiting_seconds / s.runs:12.2f}{s.held_bytes / 2**20:9.2f}"
            for s in self.stages
        ]
        share = self.waiting_seconds / self.seconds
        return "\n".join(
            [
                *lines,
                f"bottleneck: {self.bottleneck} ({share:.0%} waiting). {self.advice}",
            ]
        )


class Meter:
    """One stage's sums. Only its lane writes them."""

    def __init__(self, row: Row) -> None:
        self._row, self._label = row, f"embedline.{row.stage.name}"
        self.runs = self.held = 0
        self.busy = self.waiting = 0.0

    def run(self, job: Any, context: TrainPipelineContext) -> None:
        # This flag, unlike the profiler's state, is the same on every thread.
        is_profiled = torch.autograd.profiler._is_profiler_enabled
        start = time.perf_counter()
        try:
            with torch.profiler.record_function(self._label) if is_profiled else _NO_LABEL:
                job()
        finally:
            self.busy += time.perf_counter() - start
            self.runs += 1
        if self.runs % _WEIGH_EVERY in (2, 3):  # the first runs unpipelined
            results = [getattr(context, name) for name in self._row.stage.writes]
            self.held = max(self.held, _bytes_of(results))

    def reading(self) -> StageStats:
        row = self._row
        return StageStats(row.stage.name, row.lane, self.runs, self.busy, self.waiting, self.held)


_NO_LABEL = contextlib.nullcontext()


def _bytes_of(results: Any) -> int:
    parts = (node for _, node in nests.walk(results))
    plain = (t for t in parts if type(t) is torch.Tensor and t.layout == torch.strided)
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in plain}.values())


class Meters:
    def __init__(self) -> None:
        self._by_stage: dict[str, Meter] = {}
        self._seconds = 0.0

    def reset(self) -> None:
        self._by_stage, self._seconds = {}, 0.0

    def of(self, row: Row) -> Meter:
        if row.stage.name not in self._by_stage:
            self._by_stage[row.stage.name] = Meter(row)
        return self._by_stage[row.stage.name]

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._seconds += time.perf_counter() - start

    def reading(self) -> Stats:
        stages = tuple(meter.reading() for meter in self._by_stage.values() if meter.runs)
        own = [stage for stage in stages if stage.lane == MAIN]
        waiting = max(0.0, self._seconds - _busy(own))
        if not own:
            return Stats(stages, self._seconds, waiting, "", "")
        lanes = [
            [s for s in stages if s.lane == lane] for lane in {s.lane for s in stages} - {MAIN}
        ]
        busiest = max(lanes, key=_busy, default=[])
        # The engine's own work counts as waiting too, but it is no lane's fault.
        is_lane = min(waiting, _busy(busiest)) > _WORTH_SAYING * self._seconds
        worst = max(busiest if is_lane else own, key=lambda stage: stage.busy_seconds)
        advice = _ADVICE.get(worst.name) or _ADVICE.get(worst.lane) or _ADVICE["forward"]
        return Stats(stages, self._seconds, waiting, worst.name, advice)


def _busy(stages: Iterable[StageStats]) -> float:
    return sum(stage.busy_seconds for stage in stages)

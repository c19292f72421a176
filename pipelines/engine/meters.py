"""Measuring the time and the memory of each stage."""

import time
from typing import Any, NamedTuple

import torch

from ...common import tree
from ...common.compat.dispatch import is_profiling
from ..core.context import TrainPipelineContext, read_field
from ..core.schedule import ScheduleEntry
from ..execution.lanes import Job

_MEASURE_BYTES_EVERY = 64


class Span(NamedTuple):
    """One run of a stage, in `time.perf_counter`'s seconds."""

    stage: str
    lane: str
    batch: int
    start: float
    end: float


class StageMeter:
    """One stage's sums, in seconds and bytes. Only its lane writes them."""

    def __init__(self, entry: ScheduleEntry, timeline: list[Span] | None) -> None:
        self.name, self.lane = entry.stage.name, entry.lane
        self._label, self._timeline = f"embedline.{self.name}", timeline
        self.runs = self.held_bytes = 0
        self.busy = self.waiting = self.on_processor = 0.0

    def run(self, job: Job, context: TrainPipelineContext, writes: tuple[str, ...]) -> None:
        """Run a job, which writes these fields of the context."""
        start, thread_start = time.perf_counter(), time.thread_time()
        try:
            if is_profiling():
                with torch.profiler.record_function(self._label):
                    job()
            else:
                job()
        finally:
            self.on_processor += time.thread_time() - thread_start
            end = time.perf_counter()
            self.busy += end - start
            self.runs += 1
        if self._timeline is not None:
            self._timeline.append(Span(self.name, self.lane, context.index, start, end))
        if self.runs % _MEASURE_BYTES_EVERY in (2, 3):  # the first run is unpipelined
            results = [read_field(context, field) for field in writes]
            self.held_bytes = max(self.held_bytes, _bytes_of(results))


def _bytes_of(results: Any) -> int:
    # Such an object leads to whole tables.
    found = tree.walk(results, lambda node: hasattr(type(node), "records_all_streams"))
    nodes = (node for _, node in found)
    plain = (t for t in nodes if type(t) is torch.Tensor and t.layout == torch.strided)
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in plain}.values())


class Meters:
    """The meters of a pipeline. As a context manager it times one call of `progress`."""

    def __init__(self) -> None:
        self.reset()

    def reset(self, timeline: list[Span] | None = None) -> None:
        """Start from zero. If a `timeline` is given, every run of a stage is appended to it."""
        self.by_stage: dict[str, StageMeter] = {}
        self.seconds, self.batches, self._timeline = 0.0, 0, timeline

    def of(self, entry: ScheduleEntry) -> StageMeter:
        """Stages with one name, such as the forwards of micro-batches, share a meter."""
        if entry.stage.name not in self.by_stage:
            self.by_stage[entry.stage.name] = StageMeter(entry, self._timeline)
        return self.by_stage[entry.stage.name]

    def __enter__(self) -> None:
        self._entered = time.perf_counter()

    def __exit__(self, failure: object, *details: object) -> None:
        self.seconds += time.perf_counter() - self._entered
        self.batches += failure is not StopIteration

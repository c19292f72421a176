"""What the stages of one of our pipelines did during the timed steps."""

import time
from pathlib import Path
from typing import Any

from ...pipelines import TrainPipeline
from ...pipelines.integration import PipelineAccess, Span

_TIMELINE_STEPS = 20


def _loopback_bytes() -> int:
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[0]) for line in lines if line.strip()[:3] == "lo:")


class Recorder:
    """Records a pipeline's stages between `start` and `stop`. For other loops it does nothing."""

    def __init__(self, loop: Any, link_gbit: float) -> None:
        self._pipeline = loop if isinstance(loop, TrainPipeline) else None
        self._link_gbit = link_gbit
        self._spans: list[Span] = []

    def _link_ms(self) -> float:
        return 8 * _loopback_bytes() / self._link_gbit / 1e6 if self._link_gbit else 0

    def start(self) -> None:
        if self._pipeline:
            self._spans = []
            self._link_before = self._link_ms()
            PipelineAccess(self._pipeline).record_timeline(self._spans)

    def stop(self, steps: int) -> dict[str, Any]:
        """Return each stage's cost a step, and the last steps' spans on the wall clock."""
        if not self._pipeline:
            return {}
        stats, spans = self._pipeline.stats(reset=True), list(self._spans)
        stages = [
            {
                "name": stage.name,
                "lane": stage.lane,
                "busy_ms": 1000 * stage.busy_seconds / steps,
                "blocked_ms": 1000 * stage.blocked_seconds / steps,
                "waiting_ms": 1000 * stage.waiting_seconds / steps,
                "held_bytes": stage.held_bytes,
            }
            for stage in stats.stages
        ]
        # A step starts with the first stage of its batch on the caller's thread.
        starts = {span.batch: span.start for span in reversed(spans) if span.lane == "main"}
        first, offset = (
            sorted(starts.values())[-_TIMELINE_STEPS:][0],
            time.time() - time.perf_counter(),
        )
        return {
            "stages": stages,
            "bottleneck": stats.bottleneck,
            "advice": stats.advice,
            "link_ms": (self._link_ms() - self._link_before) / steps,
            "timeline": [
                [s.stage, s.lane, s.batch, s.start + offset, s.end + offset]
                for s in spans
                if s.end > first
            ],
        }

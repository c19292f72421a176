"""What Embedline's trainer and benchmark may use of the engine, beyond its public names.

This is no interface for users, and it may change in any release.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .base import TrainPipeline
from .distributed.coordinator import ModelGroups, MultiRankCoordinator, RankCoordinator
from .distributed.failures import is_broken_link
from .engine.meters import Span
from .engine.state_lock import state_lock_of
from .execution.lanes import SPARSE_LANES
from .execution.watchdog import Watchdog
from .sparse.modules import find_model_groups, find_sharded_modules

__all__ = [
    "PipelineAccess",
    "RankCoordinator",
    "Span",
    "Watchdog",
    "coordinator_for",
    "find_sharded_modules",
    "is_broken_link",
    "state_lock_of",
    "widest_group",
]


def widest_group(model: nn.Module) -> dist.ProcessGroup | None:
    """Return the group of all ranks that train `model` together, or None if this one is alone."""
    return find_model_groups(model).widest()


class PipelineAccess:
    """The inner parts of a pipeline that a checkpoint or a benchmark needs."""

    def __init__(self, pipeline: TrainPipeline[Any, Any]) -> None:
        self._pipeline = pipeline
        self.model, self.optimizer = pipeline._model, pipeline._optimizer
        self.device, self.timeout = pipeline._device, pipeline._options["timeout"]

    def check_state(self, state: Mapping[str, Any]) -> None:
        """Raise what `load_state_dict` would raise for this state, and change nothing."""
        self._pipeline._read_state(state)

    def wait_for_sparse_lanes(self) -> None:
        """Wait until no lane is calling a sharded module."""
        if resources := self._pipeline._resources:
            resources.lanes.join(*SPARSE_LANES)

    def end_lane_threads(self) -> None:
        """Wait for all lanes, and end their threads until their next jobs."""
        if resources := self._pipeline._resources:
            for name in resources.lanes:
                resources.lanes[name].end_thread()

    def reset_ddp_buckets(self) -> None:
        """Make DDP round as in a run that starts here. Every rank must call this."""
        self._pipeline._step.ddp.reset_buckets()

    def mark_partly_loaded(self) -> None:
        """Refuse to save until a load has succeeded."""
        self._pipeline._is_partly_loaded = True

    def mark_broken(self, cause: BaseException) -> None:
        """Refuse every further step, since the ranks are out of step."""
        self._pipeline._health.mark_broken(cause)

    def record_timeline(self, spans: list[Span]) -> None:
        """Reset `stats()`, and append every run of a stage to `spans` until the next reset."""
        self._pipeline._meters.reset(spans)


def coordinator_for(
    pipeline: TrainPipeline[Any, Any] | None, group: dist.ProcessGroup, device: torch.device
) -> RankCoordinator:
    """Return a running pipeline's way to report failures to other ranks, or one for `group`."""
    resources = pipeline._open_resources() if pipeline else None
    if resources and resources.coordinator.size > 1:
        return resources.coordinator
    return MultiRankCoordinator(ModelGroups([group], []), device, None)

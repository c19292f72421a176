"""What a running pipeline holds and must give back: threads, process groups and patches."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence

import torch.distributed as dist
from torch import nn

from ...common.compat import c10d, fsdp1
from ...common.threads import on_worker_thread
from ..core.options import Options
from ..core.schedule import Schedule
from ..data.iterator import TrackedIterator
from ..distributed.coordinator import make_coordinator
from ..errors import PipelineError, logger
from ..execution import streams
from ..execution.lane_pool import LanePool
from ..execution.lanes import EMBEDDINGS, LOADER, PREFETCH, SPARSE_LANES, is_exiting
from ..execution.watchdog import Watchdog
from ..sparse.attachment import ForwardPatch, ModuleAttachment
from ..sparse.inline_policy import InlinePolicy
from ..sparse.modules import ShardedModuleInfo, find_model_groups, find_sharded_modules
from .compile import Setting, compile_schedule

# Seconds that a closing pipeline gives a lane. Other ranks may be waiting for its loader.
_SHORT_GRACE, _LONG_GRACE = 1.0, 10.0


class PipelineResources:
    """Builds the parts of a running pipeline, and closes them in order. See Note [Ownership].

    Args:
        model: The model.
        schedule: The pipeline's own schedule.
        patch_type: Stands in for the sharded modules' `forward`, if the pipeline drives them.
        options: The pipeline's options.

    Attributes:
        model: A weak reference to the model.
        compiled: The schedule that runs.
        lanes: Its lanes.
        coordinator: The way to the other ranks.
        attachment: The hold on the sharded modules.
        watchdog: Enforces the `timeout` option, if that is set.
    """

    def __init__(
        self,
        model: nn.Module,
        schedule: Schedule,
        patch_type: type[ForwardPatch] | None,
        options: Options,
    ) -> None:
        self.model, self.options = weakref.ref(model), options
        found, device = find_sharded_modules(model), options["device"]
        driven = found if patch_type else []
        _check_model(model, driven, schedule, options)
        device_streams = streams.streams_of(device)
        self._modules_group = next((sharded.group for sharded in driven if sharded.group), None)
        self.coordinator = make_coordinator(find_model_groups(model), device, options["timeout"])
        setting = Setting(
            has_streams=device_streams is not None,
            has_other_ranks=self.coordinator.size > 1,
            modules_communicate=self._modules_group is not None,
            prefetch_is_exclusive=any(sharded.prefetch_is_exclusive for sharded in driven),
            works_on_host=any(getattr(each.module, "works_on_host", False) for each in driven),
            why_no_threads=next(filter(None, (each.why_no_threads() for each in driven)), ""),
        )
        self.compiled = compiled = compile_schedule(schedule, options, setting)
        self.lanes = LanePool(
            compiled.schedule.lanes,
            compiled.threaded_lanes,
            device_streams,
            compiled.trailing_lanes,
        )
        policy = InlinePolicy(self.lanes, compiled.may_rest, compiled.may_inline_ids, driven)
        self.attachment = ModuleAttachment(found, patch_type, self.lanes, options, policy)
        if self._modules_group:
            self.coordinator.create_lane_groups(compiled.lanes_with_groups, self._modules_group)
        self._create_custom_groups()
        self._source: weakref.ref[TrackedIterator] | None = None
        self.watchdog = Watchdog(options["timeout"], self._give_up) if options["timeout"] else None
        self._before_shutdown = None
        if EMBEDDINGS in compiled.lanes_with_groups:
            # TorchRec's users destroy the process groups and close nothing.
            lanes = self.lanes
            self._before_shutdown = c10d.BeforeShutdown(lambda: lanes.wait_for_tracked(_LONG_GRACE))

    def _create_custom_groups(self) -> None:
        lanes, world = self.compiled.custom_lanes_with_groups, dist.group.WORLD
        if not (lanes and c10d.is_initialized() and world and world.size() > 1):
            return
        if self.coordinator.size < world.size():
            raise PipelineError(
                f"A stage on the lane {lanes[0]} issues collectives, but that lane can have no "
                "process group, since the model does not span all ranks. Put the stage on the lane "
                "'main', or let it use a group of your own, without communicates=True."
            )
        self.coordinator.create_lane_groups(lanes, world)

    def refuse_call_from_stage(self) -> None:
        """A user's stage on a lane of its own would wait for itself."""
        for lane in self.compiled.schedule.custom_lanes:
            if self.lanes[lane].is_current_thread():
                raise PipelineError(
                    f"A stage on the lane {lane} cannot save, reset or synchronize its own "
                    "pipeline. Set a flag there, and do it in your loop, after progress()."
                )

    def note_source(self, source: TrackedIterator) -> None:
        """Remember the present iterator, so that a timeout can tell whether the loader is stuck."""
        self._source = weakref.ref(source)

    def within_timeout(self) -> contextlib.AbstractContextManager[None]:
        return self.watchdog.watching() if self.watchdog else contextlib.nullcontext()

    @property
    def has_timed_out(self) -> bool:
        return bool(self.watchdog and self.watchdog.has_fired)

    def _give_up(self) -> None:
        source = self._source and self._source()
        stuck = ": the loader gave no batch" if source and source.is_loading else ""
        error = PipelineError(f"No progress in timeout={self.options['timeout']:g} seconds{stuck}.")
        if stuck:
            self.coordinator.fail_alone(error)
        self.coordinator.cut_off()
        self.lanes.fail_unfinished(error)

    @contextlib.contextmanager
    def checking_loader_for_collectives(self) -> Iterator[None]:
        """Wrap an iterator's first batch. A loader that communicates cannot have a thread."""
        before = c10d.count_collectives(self._modules_group)
        yield
        if self.lanes[LOADER].threaded and c10d.count_collectives(self._modules_group) != before:
            self.lanes[LOADER].threaded = False
            logger.warning(
                "The loader issues collectives on the model's process group, so it runs on the "
                "caller's thread from now on. To overlap it, give it a group of its own."
            )

    def close(self, finish_updates: bool = False) -> None:
        """Give everything back, in bounded time unless `finish_updates`.

        The garbage collector may call this on any thread.
        """
        if on_worker_thread():  # it cannot wait for itself
            threading.Thread(target=self.close, name="embedline-close", daemon=True).start()
            return
        if self._before_shutdown:
            self._before_shutdown.cancel()
        is_awaited = self.coordinator.size > 1 and not is_exiting()
        is_cut_off = self.coordinator.is_cut_off
        try:
            with self.within_timeout():
                for name in (LOADER, *self.compiled.schedule.custom_lanes, *SPARSE_LANES):
                    if finish_updates and name in (EMBEDDINGS, *self.lanes.trailing):
                        self.lanes.join(name)  # only the timeout ends this wait
                    is_late = is_cut_off or self.has_timed_out
                    is_short = is_late or (name == LOADER and not is_awaited)
                    self._stop_lane(name, _SHORT_GRACE if is_short else _LONG_GRACE)
        finally:
            if self.watchdog:
                self.watchdog.stop()
        self.coordinator.close()
        self.attachment.detach()
        if not is_cut_off:  # then the cause has been raised, and these are its symptoms
            self.lanes.raise_tracked_failure()

    def _stop_lane(self, name: str, grace: float) -> None:
        if name not in self.lanes:
            return
        has_ended = self.lanes[name].stop(grace)
        if not has_ended and self.coordinator.size > 1:  # it may wait for a rank that will not come
            self.coordinator.abort_own_groups()
            has_ended = self.lanes[name].stop(_SHORT_GRACE)
        if has_ended:
            self.coordinator.destroy_lane_group(name)


def _check_model(
    model: nn.Module, driven: Sequence[ShardedModuleInfo], schedule: Schedule, options: Options
) -> None:
    for sharded in driven if PREFETCH in schedule.lanes else ():
        sharded.check_prefetch(options["device"])
    if max(options["accumulate"], options["micro_batches"]) > 1 and fsdp1.offloads_gradients(model):
        raise PipelineError(
            "accumulate and micro_batches add gradients up, but FullyShardedDataParallel with "
            "CPUOffload keeps only the last. Leave out one of them, or use FSDP2."
        )

"""The order of things from a batch's losses to an optimizer step."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ...common.compat import fsdp2
from ...common.compat.ddp import DdpWrappers
from ..core.context import TrainPipelineContext
from ..core.options import Options
from ..distributed.coordinator import RankCoordinator
from ..distributed.failures import on_every_rank
from ..errors import PipelineError, logger
from ..execution.lane_pool import LanePool
from ..execution.lanes import EMBEDDINGS
from ..sparse.modules import find_sharded_modules
from ..utils.thread_state import UNCHANGED
from .accumulation import GradAccumulationState, GradientAccumulator
from .clipping import GradientProcessor
from .deferred_updates import DeferredTableUpdates
from .dense_gradients import DenseGradients
from .device_checks import DeviceChecks, Finding, Verdict
from .device_support import checks_on_gpu, why_model_needs_host, why_step_needs_host
from .freezing import Freezing
from .table_support import why_options_miss_tables


class OptimizerStep:
    """Runs backward and the optimizer step with the options of the step, alike on every rank.

    For each training batch the engine calls `prepare`, `begin_batch`, `sync_context` round the
    forward, and `backward`. It calls `step` if the batch closes its window. Between two batches it
    calls `settle`. See Note [A step is called off on the device].

    Attributes:
        accumulator: Weighs the batches of a window.
        processor: Unscales, measures and clips the gradients.
        tables: Holds or freezes the tables' updates.
        ddp: The model's DDP wrappers.
        holds_table_updates: Whether the tables' updates wait for the optimizer step.
        steps: Optimizer steps taken.
        skipped: Optimizer steps left out.
        why_host_checks: Why the last batch's checks made the host wait for a GPU, if they did.
        late_error: What the last batch would have raised, had the host checked it.
    """

    def __init__(self, model: nn.Module, optimizer: Any, options: Options) -> None:
        self.model, self._optimizer, self._options = model, optimizer, options
        fsdp2.reshard(model)
        self._modules = find_sharded_modules(model)
        self._freezing = Freezing(model, self._modules, options["freeze"] or {})
        self._rescales = bool(
            options["clip_norm"] or options["grad_scaler"] or options["accumulate"] > 1
        )
        self.holds_table_updates = self._rescales and not options["dense_only"]
        self.ddp = DdpWrappers(model)
        self.accumulator = GradientAccumulator(options)
        self.tables = DeferredTableUpdates(self._modules)
        measured = self._modules if self._rescales else ()
        self._dense = DenseGradients(model, optimizer, measured, self.ddp)
        self.processor = GradientProcessor(options, self._dense, self.tables)
        self.steps = self.skipped = 0
        self._on_device = DeviceChecks(options, optimizer, self._dense, self.tables)
        self._is_on_gpu, self.why_host_checks = checks_on_gpu(options), ""
        self._why_model_needs_host: str | None = None
        self.late_error: BaseException | None = None
        self._lanes, self._coordinator = LanePool(), RankCoordinator()
        self._has_checked_tables = self._has_loaded_window = self._has_counted_batch = False

    def connect(self, lanes: LanePool, coordinator: RankCoordinator) -> None:
        """Give it the lanes and ranks of a pipeline that has started."""
        self._lanes, self._coordinator = lanes, coordinator

    def prepare(self, has_stale_lookups: bool, own_step: str = "") -> None:
        """Put the tables in the state that the next training batch needs.

        Args:
            has_stale_lookups: Whether a lookup may precede the update before it.
            own_step: Names what runs backward or the optimizer in the engine's place, if any does.
        """
        if not self._has_checked_tables:
            self._check_tables(has_stale_lookups)
            self._has_checked_tables = True
        self.tables.release_other_pipelines()
        if self._has_loaded_window:  # so no zero_grad is due
            self._has_loaded_window = False
            self.tables.push_learning_rates()
        if self._freezing.move_to(self.steps):
            self.tables.release()
        if self._is_on_gpu:
            self.why_host_checks = own_step or self._why_host_checks()
        controls = self.holds_table_updates or self._freezing.tables or self._checks_on_device
        if controls and not self.tables.is_engaged:
            lanes, on_device = self._lanes, self._on_device

            def finish_updates() -> None:
                lanes.join(EMBEDDINGS)
                on_device.finish()  # whoever gets the tables next must not be under our flag

            self.tables.engage(self.holds_table_updates, self._freezing.tables, finish_updates)

    @property
    def _checks_on_device(self) -> bool:
        return self._is_on_gpu and not self.why_host_checks

    def _why_host_checks(self) -> str:
        if self._coordinator.size > 1:
            return "the ranks must agree"
        if self._why_model_needs_host is None:
            self._why_model_needs_host = why_model_needs_host(self.model, self._modules)
        return (
            self._why_model_needs_host
            or self.tables.why_no_veto()
            or why_step_needs_host(self._optimizer, self._options)
        )

    def settle(self) -> None:
        """Learn what the GPU has found in the last batch, and count as the host's checks would."""
        if (verdict := self._on_device.take_verdict()) is None:
            return
        if verdict.grad_norm is not None:
            self.processor.grad_norm = verdict.grad_norm
        if verdict.finding is Finding.FINITE:
            return
        self.steps -= verdict.is_counted
        try:
            if verdict.finding is Finding.BAD_LOSS:
                verdict.window.found_non_finite = True
                self._skip(f"The loss of batch {verdict.batch} is not finite")
            else:
                self._skip_bad_gradient()
        except PipelineError as error:
            self.late_error = error.with_traceback(None)

    def finish_table_checks(self) -> None:
        """Raise what the GPU has found in the ids of batches that were trained on."""
        for sharded in self._modules:
            if finish := getattr(sharded.module, "finish_checks", None):
                finish()

    def _check_tables(self, has_stale_lookups: bool) -> None:
        options = self._options
        if not (self._rescales or options["scheduler"] or options["freeze"]):
            return
        if not (self.accumulator.window.batches or self.tables.is_engaged):
            self.tables.renew_handles()  # accelerate() may have come after the constructor
        own = why_options_miss_tables(
            self.model, self._modules, self.tables.handles, options, has_stale_lookups
        )
        if problem := next(filter(None, self._coordinator.step_messages().all_gather(own)), ""):
            raise on_every_rank(PipelineError(problem))

    def begin_batch(self, is_last_of_epoch: bool) -> None:
        self.accumulator.begin_batch(is_last_of_epoch)
        self._has_counted_batch = False

    def sync_context(self, is_last_backward: bool = True) -> contextlib.AbstractContextManager[Any]:
        """Enter and return the scope of a forward. DDP averages in a window's last backward only.

        Args:
            is_last_backward: False if another backward follows for the same batch.
        """
        if not self._has_counted_batch:
            self._has_counted_batch = True
            self.ddp.count_batch()
        averages = is_last_backward and self.accumulator.is_last_accumulation_step
        return self.ddp.sync_if_needed() if averages else self.ddp.no_sync()

    def add_batch(self, context: TrainPipelineContext, rows: int | None) -> float:
        """Count a batch of `rows` into the window, and return the weight of its losses."""
        is_alone = self._options["accumulate"] == 1  # then no message is needed
        ranks = (RankCoordinator() if is_alone else self._coordinator).step_messages()
        return self.accumulator.add_batch(context.losses, context._rows, rows, ranks)

    def backward(
        self,
        context: TrainPipelineContext,
        weight: float,
        also_reach: Sequence[torch.Tensor] = (),
        hook: Callable[[torch.Tensor], None] | None = None,
    ) -> None:
        """Add the gradient of the context's losses to the window.

        Args:
            context: Holds the losses.
            weight: Their factor.
            also_reach: Parameters that get a gradient of zero, so that DDP averages them.
            hook: Runs backward in the engine's place. No option weighs the losses then.
        """
        options, losses = self._options, context.losses
        loss = losses.sum(dim=0) if losses.dim() else losses
        if (window := self.accumulator.window).found_non_finite:
            return
        if self._checks_on_device:
            self._on_device.verdict = self._on_device.verdict or Verdict(context.index, window)
            if options["non_finite"]:
                self._on_device.check_loss(loss)
        elif options["non_finite"]:
            self._check_loss(context, loss)
            if window.found_non_finite:
                return
        if (weight := weight * (not context.is_padding)) != 1:
            loss = loss * weight
        if scaler := options["grad_scaler"]:
            loss = scaler.scale(loss)
        try:
            if hook:
                hook(context.losses)
            elif also_reach:
                zeros = map(torch.zeros_like, also_reach)
                torch.autograd.backward([loss, *also_reach], [torch.ones_like(loss), *zeros])
            else:
                loss.backward()
        except BaseException:
            self.drop_window("its backward failed")
            raise

    def _check_loss(self, context: TrainPipelineContext, loss: torch.Tensor) -> None:
        is_bad = not (context.is_padding or torch.isfinite(loss).all())
        ranks = self._coordinator.step_messages()
        (culprit,) = ranks.all_reduce_max([ranks.rank if is_bad else -1])
        if culprit >= 0:
            self.accumulator.window.found_non_finite = True
            where = f" on rank {culprit}" if ranks.size > 1 else ""
            self._skip(f"The loss of batch {context.index} is not finite{where}")

    def _skip(self, why: str) -> None:
        self.skipped += 1
        if self._options["non_finite"] == "skip":
            logger.warning("%s, so the step is skipped (%d so far).", why, self.skipped)
            return
        self.drop_window()
        raise on_every_rank(
            PipelineError(
                f"{why}. No weight was changed by it, and progress() can go on with the next "
                "batch. Check the data and the learning rate, or pass non_finite='skip'."
            )
        )

    def step(self, step_dense: Callable[[], None]) -> None:
        """Close the window: update the tables that were held, and call `step_dense`."""
        verdict = self._on_device.verdict
        try:
            if self.accumulator.window.found_non_finite:
                return
            if self.holds_table_updates:
                self._lanes.join(EMBEDDINGS)
                self._lanes.raise_tracked_failure()
            with self._freezing.hidden_from(self._optimizer):
                if self._rescales and verdict:
                    correction = self.accumulator.correction(self.accumulator.window.weight, 1)
                    self._on_device.process_gradients(correction, self.holds_table_updates)
                elif self._rescales and not self._process_gradients():
                    return
                if self.holds_table_updates:
                    self.tables.apply()
                    self._lanes.sparse_lanes_wait_current_stream()
                with self._on_device.dense_step() if verdict else UNCHANGED:
                    step_dense()
        finally:
            self.drop_window()
        self.steps += 1
        if verdict:
            verdict.is_counted = True
        for scheduler in self._options["scheduler"]:
            self._on_device.step_scheduler(scheduler) if verdict else scheduler.step()

    def _process_gradients(self) -> bool:
        if self.processor.process(self.accumulator, self._coordinator.step_messages()):
            return True
        self._skip_bad_gradient()
        return False

    def _skip_bad_gradient(self) -> None:
        if self._options["grad_scaler"]:  # an overflow, by which a scaler finds its range
            self.skipped += 1
        else:
            self._skip(f"The gradient of step {self.steps} is not finite")

    def finish_epoch(self, step_dense: Callable[[], None]) -> None:
        """Take the step of a window whose last batch was not known to be the last."""
        if self.accumulator.window.batches:
            if not self.accumulator.window.found_non_finite:
                self.ddp.average_gradients()
            self.step(step_dense)

    def drop_window(self, why: str = "", *, wait: bool = True) -> None:
        """Forget the gradients that were not applied.

        Args:
            why: If given, a warning says so when batches are lost.
            wait: False if a lane may be stuck, as after a failure.
        """
        batches = self.accumulator.window.batches
        if why and batches and self._options["accumulate"] > 1:
            logger.warning("The gradients of %d batches are dropped: %s.", batches, why)
        self.accumulator.window = GradAccumulationState()
        if self.holds_table_updates:
            if wait:
                self._lanes.join(EMBEDDINGS)
            self.tables.drop()

    def window_state(self) -> dict[str, Any] | None:
        """Return the open window with its gradients, or None between two steps."""
        if not (window := self.accumulator.window).batches:
            return None
        dense, tables = self._dense.state_dict(), self.tables.state_dict()
        return {"window": window.to_state(), "dense": dense, "tables": tables}

    def load_window_state(self, state: dict[str, Any] | None) -> None:
        self.drop_window(wait=False)
        if state is not None:
            self.accumulator.window = GradAccumulationState.from_state(state["window"])
            self._dense.load_state_dict(state["dense"])
            self.tables.load_state_dict(state["tables"])
            self._has_loaded_window = True

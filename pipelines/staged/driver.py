"""Running the engine's sparse stages around a forward that the user's own loop calls.

All of this runs on the caller's thread, which binds each stage and submits its job to the engine's
lanes, as the executor does. See Note [Collective order].
"""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from ...common.patches import Intercept
from ...common.threads import on_worker_thread
from .. import schedules
from ..core.context import TrainPipelineContext, read_field
from ..core.options import Options
from ..core.schedule import Stage
from ..distributed.coordinator import RankCoordinator
from ..distributed.failures import is_broken_link
from ..engine.resources import PipelineResources
from ..errors import PipelineError, logger
from ..execution.lane_pool import LanePool
from ..execution.lanes import IDS, PREFETCH, StageFuture
from ..sparse.attachment import ModuleAttachment
from ..sparse.call_trace import CallTrace
from ..sparse.forward_pass import ForwardPass
from ..sparse.pipelined_forward import PipelinedForward, PrefetchPipelinedForward
from ..stages import sparse
from ..utils.thread_state import ThreadState

_EXCHANGE = (sparse.start_input_dist, sparse.wait_input_dist_splits, sparse.wait_input_dist_tensors)


class _SparseEnv(NamedTuple):
    """The fields of `StageEnv` that the stages of the ids and prefetch lanes read."""

    options: Options
    lanes: LanePool
    coordinator: RankCoordinator
    attachment: ModuleAttachment
    trace: CallTrace
    thread_state: ThreadState
    training: bool


@dataclass(eq=False)
class _WaitingBatch:
    """A batch that has passed `start_sparse_data_dist`, and has not been given to the model."""

    context: TrainPipelineContext
    launched: list[Stage] = field(default_factory=list)
    future: StageFuture | None = None
    """That of its last job. It holds the failure of any earlier one too."""
    wants_prefetch: bool = False


class SparseDriver:
    """Sends the ids of waiting batches ahead, and hands them over when the model gets the batch.

    It does not refer strongly to the model, which refers to it. See Note [Ownership].

    Args:
        model: The model.
        options: The engine's options.
        prefetches: Whether there is a prefetch lane.

    Attributes:
        resources: The lanes, the groups and the patches of the sharded modules.
        traces: That of training, and that of evaluation.
    """

    def __init__(self, model: nn.Module, options: Options, prefetches: bool) -> None:
        schedule = schedules.prefetch() if prefetches else schedules.sparse_dist()
        patch_type = PrefetchPipelinedForward if prefetches else PipelinedForward
        self.resources = PipelineResources(model, schedule, patch_type, options)
        self.traces = {True: CallTrace(), False: CallTrace()}
        self._lanes, self._attachment = self.resources.lanes, self.resources.attachment
        self._attachment.on_detach = self._unpatch_model  # another pipeline may take the model
        self._patch: weakref.ref[Intercept] | None = None
        self._waiting: deque[_WaitingBatch] = deque()
        self._next_index, self._has_warned = 0, False

    def add(self, model: nn.Module, batch: Any, capacity: int) -> None:
        """Start a batch's exchange of ids. Beyond `capacity` batches, the oldest is dropped."""
        if not self._attachment.modules:
            return
        self._attachment.attach(model, None)
        if self._patch is None:
            patch = Intercept(model, "forward", self._forward)
            patch.install()
            self._patch = weakref.ref(patch)
        self._waiting.append(_WaitingBatch(TrainPipelineContext(self._next_index, batch=batch)))
        self._next_index += 1
        if PREFETCH not in self._lanes:
            self._attachment.inline_policy.begin_step()
        if len(self._waiting) > capacity:
            self._warn_of_unused_batch()
            self._drop_oldest(len(self._waiting) - capacity)
        # Until a forward has run, nothing is known to send. The batches of that time follow now.
        if self.traces[model.training].has_seen_forward:
            # A thread can go straight on to the waits. The caller leaves them until later.
            stages = _EXCHANGE if self._lanes[IDS].threaded else _EXCHANGE[:1]
            for waiting in self._waiting:
                for stage in stages:
                    self._launch(waiting, stage, IDS)

    def request_prefetch(self, batch: Any) -> None:
        """Have a batch prefetched once the forward of the batch before it has run."""
        for waiting in self._waiting:
            waiting.wants_prefetch |= waiting.context.batch is batch

    def wait_for_sizes(self) -> None:
        """Wait for the numbers of ids of all batches, which launches the exchange of the ids."""
        for waiting in self._waiting:
            if waiting.launched:
                self._launch(waiting, sparse.wait_input_dist_splits, IDS)

    def detach(self) -> None:
        """Give the model its own methods back. The waiting batches are kept."""
        self._unpatch_model()
        self._attachment.detach()

    def close(self) -> None:
        self._unpatch_model()
        self.resources.close()
        self._waiting.clear()

    def _unpatch_model(self) -> None:
        if patch := self._patch and self._patch():
            patch.remove()
        self._patch = None

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the model's `forward`. Any batch but a waiting one runs unpipelined."""
        waiting = None if on_worker_thread() else self._take((*args, *kwargs.values()))
        if waiting is None:
            return forward(*args, **kwargs)
        self._attachment.unlock_caches()
        self._finish_launching(waiting)
        self._wait(waiting)
        training = self._is_training()
        trace = self.traces[training]
        current = ForwardPass(waiting.context, trace, None, training, not trace.has_seen_forward)
        with self._attachment.running(current):
            result = forward(*args, **kwargs)
        self.wait_for_sizes()
        # fbgemm's cache needs the order forward(i), prefetch(i + 1), backward(i).
        if self._waiting and self._waiting[0].wants_prefetch:
            self._finish_launching(self._waiting[0])
        return result

    def _take(self, arguments: tuple[Any, ...]) -> _WaitingBatch | None:
        """Remove the waiting batch that is among the arguments, and those that the loop skipped."""
        given = set(map(id, arguments))
        found = next((each for each in self._waiting if id(each.context.batch) in given), None)
        self._require_same_batch_on_all_ranks(found.context.index if found else -1)
        if found:
            self._drop_oldest(self._waiting.index(found))
            self._waiting.popleft()
        return found

    def _require_same_batch_on_all_ranks(self, index: int) -> None:
        """Otherwise a rank would look up the ids of a batch that their sender is not running."""
        if not any(sharded.group for sharded in self._attachment.modules.values()):
            return
        messages = self.resources.coordinator.step_messages()
        highest, negated_lowest = messages.all_reduce_max([index, -index])
        if highest != -negated_lowest:
            other = f"batch {-negated_lowest}" if negated_lowest <= 0 else "one from elsewhere"
            raise PipelineError(
                f"One rank gave the model the pipeline's batch {highest}, and another {other}. "
                "Their ids were exchanged in the pipeline's order, so all ranks must run or skip "
                "the same batches. Filter batches in the loader instead."
            )

    def _drop_oldest(self, count: int) -> None:
        for _ in range(count):
            dropped = self._waiting.popleft()
            if dropped.launched:  # the other ranks finish this exchange too
                for stage in _EXCHANGE:
                    self._launch(dropped, stage, IDS)
            if sparse.prefetch in dropped.launched:
                self._attachment.forget_prefetches()

    def _warn_of_unused_batch(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The model was not called with batch %d as start_sparse_data_dist returned it. "
                "Only such a call is pipelined, so change batches in an earlier stage, and pass "
                "each one whole to the model that SparseDataDistUtil was given.",
                self._waiting[0].context.index,
            )

    def _finish_launching(self, waiting: _WaitingBatch) -> None:
        if waiting.launched:
            for stage in _EXCHANGE:
                self._launch(waiting, stage, IDS)
            if PREFETCH in self._lanes:
                self._launch(waiting, sparse.prefetch, PREFETCH)

    def _launch(self, waiting: _WaitingBatch, stage: Stage, lane: str) -> None:
        """Submit a stage's job after the batch's last one, unless the batch has had that stage."""
        if stage in waiting.launched:
            return
        resources, training, context = self.resources, self._is_training(), waiting.context
        thread_state = ThreadState.current(resources.options["device"].type)
        env = _SparseEnv(
            resources.options, self._lanes, resources.coordinator, self._attachment,
            self.traces[training], thread_state, training,
        )  # fmt: skip
        waiting.launched.append(stage)
        if (job := stage.bind(env, context)) is None:
            return
        guarded = resources.coordinator.guard_job(job, lane, training, is_custom=False)
        previous, streams = waiting.future, self._lanes.streams

        def after_previous() -> None:
            if previous:
                previous.result()
            if streams:  # see Note [Tensor lifetime]
                streams.record_stream([read_field(context, name) for name in stage.reads])
            guarded()

        if stage not in _EXCHANGE[1:]:  # the waits must not queue behind the dense step
            self._lanes[lane].wait_current_stream()
        waiting.future = StageFuture()
        is_ready = previous is None or previous.done
        self._lanes[lane].submit(after_previous, waiting.future, is_ready=is_ready)

    def _wait(self, waiting: _WaitingBatch) -> None:
        if waiting.future is None:
            return
        waiting.future.wait()
        if (error := waiting.future.error) is not None:
            self._attachment.forget_prefetches()
            coordinator = self.resources.coordinator
            if coordinator.size > 1 and is_broken_link(error):
                raise coordinator.explain_lost_contact("The exchange of ids failed")
            raise error
        if streams := self._lanes.streams:
            streams.record_stream((waiting.context.module_contexts, waiting.context.dist_inputs))

    def _is_training(self) -> bool:
        model = self.resources.model()
        return model is not None and model.training

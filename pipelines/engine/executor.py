"""The one loop that runs every schedule.

A step goes through the schedule's entries in order. It launches each entry's stage for every batch
up to the entry's offset that has not had it yet. In a steady step that is one batch. In the first
step it is several, which fills the pipeline with no start-up code.
"""

import functools
import itertools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from ..core.context import read_field
from ..core.schedule import Schedule, ScheduleEntry
from ..data import random_state
from ..data.batch_queue import BatchQueue, InFlightBatch
from ..data.progress import TrainProgress
from ..data.queue_selector import QueueSelector
from ..errors import PipelineError, logger
from ..execution.lane_pool import LanePool
from ..execution.lanes import LOADER, MAIN, NOTHING_TO_DO, SUCCEEDED, Job, StageFuture
from ..sparse.inline_policy import TURN_SECONDS
from ..stages.env import StageEnv
from .compile import HELD_BACK_BATCHES
from .meters import Meters, StageMeter
from .resources import PipelineResources


class StepResult(NamedTuple):
    output: Any
    is_padding: bool
    """The batch was another rank's, so its output is of no use."""


def _pass_on() -> None:
    pass


class _Plan:
    """What follows from a stage's entry, worked out once."""

    def __init__(self, entry: ScheduleEntry, schedule: Schedule, lanes: LanePool) -> None:
        self.stage = stage = entry.stage
        self.lane, self.needs, self._streams = (
            lanes[entry.lane],
            schedule.needs[stage],
            lanes.streams,
        )
        self.rewrites = not set(stage.reads).isdisjoint(stage.writes)
        self.needs_no_future = entry.lane == MAIN and not lanes.streams
        # With custom lanes, a field may have writers on several lanes.
        self._from_other_lanes = [
            field
            for field in stage.reads
            if schedule.custom_lanes or schedule.writers[field].lane != entry.lane
        ]

    def run(
        self,
        job: Job,
        batch: InFlightBatch,
        meter: StageMeter,
        needs: Sequence[StageFuture],
        after: Sequence[StageFuture],
    ) -> None:
        """Run a job between its waits and its frees. See Note [Tensor lifetime]."""
        stage, context = self.stage, batch.context
        try:
            if needs or after:
                start = time.perf_counter()
                for future in after:
                    future.wait()  # its failure belongs to a later batch, and is raised there
                for future in needs:
                    if stage.always:
                        future.wait()
                        context._upstream_error = future.error
                    else:
                        future.result()
                meter.waiting += time.perf_counter() - start
            if context.past_end and not stage.always:
                return
            if self._streams:
                for field in self._from_other_lanes:
                    self._streams.record_stream(read_field(context, field))
            meter.run(job, context, stage.writes)
        finally:
            batch.finish(stage)


def _chains(entries: Sequence[ScheduleEntry]) -> list[tuple[int, list[ScheduleEntry]]]:
    """Group the entries that follow each other on one lane for one batch, with their offset."""
    groups = itertools.groupby(entries, lambda entry: (entry.lane, entry.offset))
    return [(offset, list(chain)) for (_, offset), chain in groups]


class ScheduleExecutor:
    """Launches stages on their lanes. It owns the batches in flight, so a new one has none.

    Attributes:
        queues: The batches in flight, by iterator.
        pinned_fields: The fields that stay until the step of their batch is over.
    """

    def __init__(
        self, resources: PipelineResources, progress: TrainProgress, meters: Meters
    ) -> None:
        self._resources, self._progress, self._meters = resources, progress, meters
        self._options, self._lanes = resources.options, resources.lanes
        self.pinned_fields: tuple[str, ...] = ("output",)
        self._schedule = schedule = resources.compiled.schedule
        self._last_loading, self._forward = schedule.writers["batch"], schedule.forward
        awaited = [offset for entry in schedule.entries for _, offset in entry.after]
        self._furthest_awaited = max(awaited, default=0)
        """How far ahead the batches lie that the main lane waits for within a step."""
        self._plans = {each.stage: _Plan(each, schedule, self._lanes) for each in schedule.entries}
        self._loader = self._lanes[LOADER]
        self._steady_chains = _chains(schedule.entries)
        # In a first step nothing is known to send ahead until the forward has run.
        self._first_chains = _chains(schedule.first_step((MAIN, LOADER, *schedule.custom_lanes)))
        own = [entry for entry in schedule.entries if entry.stage.is_custom and entry.lane != MAIN]
        self._awaited_at_end = [entry.stage for entry in own if "output" in entry.stage.writes]
        unawaited = [
            entry
            for entry in schedule.entries
            if (entry in own or not entry.stage.writes) and entry.lane != MAIN
            if not (schedule.is_awaited(entry.stage) or entry.stage in self._awaited_at_end)
        ]
        self._awaited_at_start = [entry for entry in unawaited if entry.offset]
        self._tracked = {entry.stage for entry in unawaited if not entry.offset}
        """The stages that a step does not wait for, such as a table update. They fail later."""
        self._trailing = [entry.stage for entry in own if entry.stage in self._tracked]
        self._last_trailing_jobs: list[StageFuture] = []
        lanes = self._lanes
        self.queues = QueueSelector(
            self._options,
            progress,
            self._lanes[LOADER],
            self._last_loading.stage,
            resources.compiled.batches_in_flight,
            on_switch=resources.attachment.forget_prefetches,
            wait_for_custom_stages=lambda: lanes.join(*schedule.custom_lanes),
        )

    def fill(self, env: StageEnv, queue: BatchQueue) -> None:
        """Load the batches that lie in flight between two steps. A failure waits for its turn."""
        self._start_source(env, queue)
        self._wait_for_batch(env, queue, max(self._last_loading.offset - 1, 0))

    def run_step(self, env: StageEnv, queue: BatchQueue) -> StepResult:
        """Run a queue's next batch. Raise StopIteration if there is none."""
        self._lanes.raise_tracked_failure()
        env.attachment.unlock_caches()
        env.attachment.inline_policy.begin_step()
        has_ended = self._has_ended(env, queue)
        if env.training and self._progress.random_state:
            random_state.restore(self._progress.random_state, self._options["device"])
            self._progress.random_state = None
        if has_ended:
            self._end_epoch(env, queue)
        batch = queue.in_flight[0]
        try:
            self._run_stages(env, queue)
        except BaseException as error:
            self._clean_up(env, queue, batch, error)
            if isinstance(error, StopIteration):
                raise PipelineError(
                    f"StopIteration was raised in the step for batch {batch.context.index}, but "
                    "not by the loader. It would have ended the epoch early; see its traceback."
                ) from error
            raise
        self.queues.finish_batch(queue)
        if queue.in_flight[0].context.past_end:
            self._lanes.synchronize_tables()  # the last call of an epoch leaves complete weights
            env.optimizer_step.settle()
        return StepResult(batch.finish_step(), batch.context.is_padding)

    def _run_stages(self, env: StageEnv, queue: BatchQueue) -> None:
        self._raise_if_overwritten(queue)
        futures = queue.in_flight[0].futures
        futures[self._last_loading.stage].result()
        for entry in self._awaited_at_start:  # no later stage would raise its failure
            self._launch_up_to(env, queue, [entry], 0)
            futures[entry.stage].result()
        if (assumed := queue.in_flight[0].context._mode_assumed) and assumed[1] != env.training:
            raise PipelineError(
                f"The stage {assumed[0]} has prepared batch {queue.in_flight[0].context.index} "
                f"with training={assumed[1]}, but the model's mode has changed since. Give "
                "training and evaluation an iterator each."
            )
        if env.training:
            sees_next = self._options["accumulate"] > 1 and self._options["execute_all_batches"]
            env.optimizer_step.begin_batch(sees_next and queue.in_flight[1].context.past_end)
        for offset, chain in self._first_chains if env.is_first else self._steady_chains:
            self._launch_up_to(env, queue, chain, offset)
            if queue.source.overwrite_check.problem:
                self._raise_if_overwritten(queue)
        for stage in self._awaited_at_end:
            futures[stage].result()
        if self._trailing:  # they may lag by one step, so that their batches do not pile up
            for future in self._last_trailing_jobs:
                future.wait_on_host()
            self._last_trailing_jobs = [futures[stage] for stage in self._trailing]

    def _clean_up(
        self, env: StageEnv, queue: BatchQueue, batch: InFlightBatch, error: BaseException
    ) -> None:
        """A batch that failed is over, as in a plain loop. One that was only awaited is not."""
        started = [stage for stage, future in batch.futures.items() if future is not NOTHING_TO_DO]
        for stage in started:
            if stage.on_failure:
                stage.on_failure(env, batch.context)
        is_over = isinstance(error, Exception) or any(stage.consumes_batch for stage in started)
        if is_over and queue is self.queues.current:
            self.queues.finish_batch(queue)
            env.attachment.forget_prefetches()

    def _end_epoch(self, env: StageEnv, queue: BatchQueue) -> NoReturn:
        if env.training and self._options["execute_all_batches"]:
            env.optimizer_step.finish_epoch(env.step_dense)
        self._lanes.synchronize_tables()
        env.optimizer_step.finish_table_checks()
        is_resumed = env.training and self._progress.is_resuming
        self.queues.end_epoch(queue)
        if env.training and queue.source.leftover and env.coordinator.rank == 0:
            logger.warning("%s. All ranks stop; uneven='pad' would go on.", queue.source.leftover)
        if is_resumed:
            raise StopIteration("The state was saved after this epoch's last batch.")
        raise StopIteration

    def _raise_if_overwritten(self, queue: BatchQueue) -> None:
        if problem := queue.source.overwrite_check.problem:
            self._lanes.join(LOADER)
            self.queues.drop(queue)
            self._resources.attachment.forget_prefetches()
            raise PipelineError(problem)

    def _start_source(self, env: StageEnv, queue: BatchQueue) -> None:
        if queue.has_new_source:
            queue.has_new_source = False
            self._lanes.join(*self._lanes)
            with self._resources.checking_loader_for_collectives():
                self._wait_for_batch(env, queue, len(queue.in_flight))

    def _has_ended(self, env: StageEnv, queue: BatchQueue) -> bool:
        """Wait for the batches without which the step would stop half-way, open to Ctrl-C."""
        self._start_source(env, queue)
        held_back = 0 if self._options["execute_all_batches"] else HELD_BACK_BATCHES
        needs_next = env.training and self._options["accumulate"] > 1
        if (furthest := max(held_back, self._furthest_awaited, needs_next)) > 0:
            # One more is loaded meanwhile, so that the loader is never idle.
            self._launch_up_to(env, queue, [self._last_loading], furthest + 1)
            self._wait_for_batch(env, queue, furthest)
        self._wait_for_batch(env, queue, held_back)
        return queue.in_flight[held_back].context.past_end

    def _wait_for_batch(self, env: StageEnv, queue: BatchQueue, offset: int) -> None:
        self._launch_up_to(env, queue, [self._last_loading], offset)
        if not (future := queue.in_flight[offset].futures[self._last_loading.stage]).done:
            self._wait(future, self._forward)

    def _wait(self, future: StageFuture, waiter: ScheduleEntry) -> None:
        start = time.perf_counter()
        future.wait_on_host()
        self._meters.of(waiter).waiting += time.perf_counter() - start

    def _launch_up_to(
        self, env: StageEnv, queue: BatchQueue, entries: list[ScheduleEntry], offset: int
    ) -> None:
        """Launch these entries for each batch up to `offset` that has not had them."""
        in_flight, loader = queue.in_flight, self._loader
        has_turn = entries[0].lane == LOADER and loader.rests and loader.is_idle
        last = None
        for place in range(offset + 1):
            if place == len(in_flight):
                context = self._options["context_type"](index=queue.next_index)
                batch = InFlightBatch(
                    context, self._schedule, self._options["free_tensors"], self.pinned_fields
                )
                in_flight.append(batch)
                queue.next_index += 1
            batch = in_flight[place]
            for entry in entries:
                if entry.stage not in batch.futures:
                    last = self._launch(env, queue, entry, batch)
        if has_turn and last:
            last.wait_on_host(TURN_SECONDS)  # see Note [A lane rests]

    def _launch(
        self, env: StageEnv, queue: BatchQueue, entry: ScheduleEntry, batch: InFlightBatch
    ) -> StageFuture:
        """Bind a stage to a batch and submit its job, after the stages that it needs."""
        stage, futures, context = entry.stage, batch.futures, batch.context
        plan, needs = self._plans[stage], []
        for need in plan.needs:
            future = futures.get(need.stage) or self._launch(env, queue, need, batch)
            if stage.always or not future.needs_no_wait:
                needs.append(future)
        context._is_current = batch is queue.in_flight[0]
        job = stage.bind(env, context)
        if job is None:
            if not plan.rewrites:
                futures[stage] = NOTHING_TO_DO
                batch.finish(stage)
                return NOTHING_TO_DO
            job = _pass_on  # its readers wait for it, and so for the field's earlier writer
        after = []
        for other, offset in entry.after:
            after.append(queue.in_flight[offset].futures[other])
        lane, is_ready = plan.lane, entry.lane != LOADER
        for earlier in needs + after:
            if not earlier.done:
                if lane.threaded:
                    is_ready = False
                else:
                    self._wait(earlier, entry)  # Ctrl-C here leaves the stage to a later call
        if entry.after_main:
            lane.wait_current_stream()
        job = env.coordinator.guard_job(job, entry.lane, env.training, stage.is_custom)
        meter = self._meters.of(entry)
        if plan.needs_no_future:
            try:
                futures[stage] = SUCCEEDED
                plan.run(job, batch, meter, needs, after)
            except BaseException as error:
                futures[stage] = StageFuture()
                futures[stage].finish(error)
                raise
            return SUCCEEDED
        future = futures[stage] = StageFuture()
        job = functools.partial(plan.run, job, batch, meter, needs, after)
        lane.submit(job, future, is_ready=is_ready)
        if entry.lane == MAIN:
            if future.error is not None:
                raise future.error
        elif stage in self._tracked:
            self._lanes.track(future)  # no later stage would report its failure
        return future

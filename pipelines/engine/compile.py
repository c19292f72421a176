"""From a pipeline's schedule to the one that runs. It needs no model and no process group."""

from dataclasses import dataclass

from ..core.options import Options
from ..core.schedule import Schedule
from ..custom.binding import to_stage
from ..custom.stage import CustomStage
from ..execution.lanes import (
    COMMUNICATING_LANES,
    EMBEDDINGS,
    EXCHANGE,
    IDS,
    LOADER,
    PREFETCH,
    SPARSE_LANES,
)
from ..microbatch.schedule_pass import with_microbatches
from ..stages.agreement import agree_on_batch

HELD_BACK_BATCHES = 2
"""The batches that `execute_all_batches=False` keeps for the next iterator, as TorchRec does."""


@dataclass(frozen=True)
class Setting:
    """All that compiling needs to know of the model, the ranks and the device."""

    has_streams: bool = False
    has_other_ranks: bool = False
    modules_communicate: bool = False
    """Whether a sharded module that the pipeline drives spans several ranks."""
    prefetch_is_exclusive: bool = False
    """Whether a module's prefetch must not overlap its update."""
    works_on_host: bool = False
    """Whether the calls of a module keep the CPU busy, though the model is on a GPU."""
    why_no_threads: str = ""
    """Why a module's collectives cannot move to a worker thread."""


@dataclass(frozen=True)
class CompiledSchedule:
    """A schedule with the stages that the options add, and where each of its lanes runs."""

    schedule: Schedule
    threaded_lanes: frozenset[str]
    lanes_with_groups: tuple[str, ...]
    """The lanes that need a process group of their own. See Note [Collective order]."""
    custom_lanes_with_groups: tuple[str, ...]
    trailing_lanes: tuple[str, ...]
    """The users' lanes whose jobs may outlast the step of their batch."""
    why_no_threads: str
    batches_in_flight: int
    """How many batches may be in use while the loader produces the next."""
    may_rest: tuple[str, ...]
    """The lanes that may turn out to have nothing to hide. See Note [A lane rests]."""
    may_inline_ids: bool
    """Whether `input_dist` may then be left to forward, since no lookup depends on its place."""
    first_step_differs: bool
    """Whether a trace's first step rounds differently, so a resumed run must repeat that."""


def compile_schedule(schedule: Schedule, options: Options, setting: Setting) -> CompiledSchedule:
    """Apply the passes that the options ask for, and place the lanes."""
    if function := options["transform"]:
        transform = CustomStage("transform", function, reads="batch", writes="batch")
        schedule = schedule.with_loading_stage(to_stage(transform, LOADER, is_loading=True))
    if setting.has_other_ranks:
        schedule = schedule.with_loading_stage(agree_on_batch)
    if has_microbatches := options["micro_batches"] > 1:
        schedule = with_microbatches(schedule, options["micro_batches"])
    threaded = _threaded_lanes(options, setting).intersection(schedule.lanes)
    threaded |= set(schedule.custom_lanes)
    own = [entry for entry in schedule.entries if entry.lane in schedule.custom_lanes]
    trailing = tuple(dict.fromkeys(entry.lane for entry in own if not entry.offset))
    may_rest = tuple(lane for lane in _lanes_that_may_rest(schedule, setting) if lane in threaded)
    communicating = COMMUNICATING_LANES if setting.modules_communicate else ()
    return CompiledSchedule(
        schedule=schedule.with_chained_entries(threaded & {IDS}),
        threaded_lanes=threaded,
        lanes_with_groups=tuple(lane for lane in communicating if lane in threaded),
        custom_lanes_with_groups=tuple(dict.fromkeys(e.lane for e in own if e.stage.communicates)),
        trailing_lanes=trailing,
        why_no_threads="" if setting.has_streams else setting.why_no_threads,
        batches_in_flight=max(
            # A table update, or a job of a trailing lane, still uses its batch in the next step.
            schedule.in_batch_order()[0].offset + (EMBEDDINGS in schedule.lanes or bool(trailing)),
            2 if options["accumulate"] > 1 else 0,
            0 if options["execute_all_batches"] else HELD_BACK_BATCHES + 1,
        ),
        may_rest=may_rest,
        may_inline_ids=IDS in may_rest and {EMBEDDINGS, EXCHANGE}.isdisjoint(schedule.lanes),
        first_step_differs=has_microbatches,
    )


def _lanes_that_may_rest(schedule: Schedule, setting: Setting) -> tuple[str, ...]:
    if setting.has_streams:
        return ()
    loader = () if setting.has_other_ranks else (LOADER,)
    sparse = [entry.stage for entry in schedule.entries if entry.lane in SPARSE_LANES]
    written = {field for stage in sparse for field in stage.writes}
    users = (entry.stage for entry in schedule.entries if entry.stage.is_custom)
    is_shared = any(stage in sparse or written.intersection(stage.reads) for stage in users)
    has_work_to_hide = setting.modules_communicate or setting.works_on_host
    return loader if is_shared or has_work_to_hide else (*loader, IDS, PREFETCH, EMBEDDINGS)


def _threaded_lanes(options: Options, setting: Setting) -> frozenset[str]:
    lanes = {LOADER} if options["loader_thread"] else set()
    if setting.has_streams:
        if not setting.prefetch_is_exclusive:
            lanes.add(PREFETCH)  # it reads files, and issues no collective
        if setting.works_on_host and not setting.modules_communicate:
            lanes.update((IDS, EMBEDDINGS))  # the caller must be free to feed the GPU
    elif not setting.why_no_threads:
        lanes.update(lane for lane in SPARSE_LANES if lane != EXCHANGE)
        if setting.modules_communicate:
            lanes.add(EXCHANGE)
    return frozenset(lanes)

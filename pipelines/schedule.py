"""Schedules as data. Waits and frees are derived from what each stage reads and writes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from .context import TrainPipelineContext
from .lanes import Job

if TYPE_CHECKING:
    from .step import Step

MAIN, LOADER, IDS, PREFETCH, EMBEDDINGS = "main", "loader", "ids", "prefetch", "embeddings"


@dataclass(frozen=True, eq=False)
class Stage:
    name: str
    bind: Callable[["Step", TrainPipelineContext], Job | None]
    """Runs on the caller's thread and returns the lane's job, or None if there is nothing to do.

    Every decision that ranks must share is taken here, where the order of events is fixed.
    """
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Row:
    """In the step for batch i, run `stage` for batch i + `offset` on `lane`."""

    stage: Stage
    offset: int
    lane: str
    after: tuple[tuple[Stage, int], ...] = ()
    """(stage, offset) pairs that touch the same weights, which no field of the context shows."""
    after_main: bool = False
    """The stage touches weights that the main lane's rows above it have used."""


class Schedule:
    """A checked table of rows, in the order in which one step submits them."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = tuple(rows)
        self.lanes = tuple(dict.fromkeys(row.lane for row in rows))
        self.writers: dict[str, Row] = {}
        for row in rows:
            for name in row.stage.writes:
                if self.writers.setdefault(name, row) is not row:
                    raise ValueError(f"Two stages write {name}.")
        self._check()
        self.needs = {
            row.stage: tuple(dict.fromkeys(self.writers[name] for name in row.stage.reads))
            for row in rows
        }
        """The rows that must be done, for the same batch, before a stage starts."""
        self.users = {
            name: frozenset([writer.stage, *readers])
            for name, writer in self.writers.items()
            if (readers := [row.stage for row in rows if name in row.stage.reads])
        }
        """The stages that must be done before a field is released."""

    def _check(self) -> None:
        # For one batch, a row with a larger offset comes in an earlier step.
        moment = {row.stage: (-row.offset, at) for at, row in enumerate(self.rows)}
        if len(moment) < len(self.rows):
            raise ValueError("A stage has two rows.")
        for at, row in enumerate(self.rows):
            name = row.stage.name
            if row.offset < 0 or (row.lane == MAIN and row.offset):
                raise ValueError(f"{name} cannot run at offset {row.offset} on {row.lane}.")
            for field in (*row.stage.reads, *row.stage.writes):
                if field not in TrainPipelineContext.__dataclass_fields__:
                    raise ValueError(f"{name} uses {field}, which is no field of the context.")
            for field in row.stage.reads:
                writer = self.writers.get(field)
                if writer is None or moment[writer.stage] >= moment[row.stage]:
                    raise ValueError(f"{name} reads {field} before any stage writes it.")
            for stage, offset in row.after:
                if stage not in moment or moment[stage] >= (-offset, at):
                    raise ValueError(f"{name} waits for {stage.name}, which comes later.")

    def on_threads(self, lanes: Collection[str]) -> "Schedule":
        """Move each row of these lanes up to the row of the same lane that feeds it.

        A table spreads such rows over the step so that the caller does not block in them.
        A worker thread can block, and is done sooner if it goes straight on.
        """
        rows = list(self.rows)
        for row in sorted(self.rows, key=lambda row: -row.offset):
            fed_by = {need.stage for need in self.needs[row.stage]}
            feeders = [other for other in rows if other.stage in fed_by]
            movable = row.lane in lanes and not (row.after or row.after_main)
            if movable and {feeder.lane for feeder in feeders} == {row.lane}:
                rows.remove(row)
                rows.insert(rows.index(feeders[-1]) + 1, replace(row, offset=feeders[-1].offset))
        return Schedule(rows)

    def first_step(self) -> tuple[Row, ...]:
        """Return the rows of a step that starts with no plan: sparse work follows the forward."""
        cut = self.rows.index(self.writers["output"]) + 1
        early = [row for row in self.rows[:cut] if row.lane in (MAIN, LOADER)]
        return (*early, *(row for row in self.rows if row not in early))

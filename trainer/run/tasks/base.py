"""`Task`: all that the trainer needs to know about what it trains."""

import abc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from torch import nn

from ....pipelines import TrainPipeline
from ..run_folder import Run

Metrics = dict[str, float | None]
Say = Callable[[object], None]
Vote = Callable[[], bool]
"""Returns whether to stop. All ranks must call it equally often. See Note [Stopping on SIGTERM]."""


class Task(abc.ABC):
    """Each rank makes one from the options, its `Rank` and a `Say`. That reads the files.

    Attributes:
        run: What `run.json` gets. Its settings have the defaults that follow from the data.
        train: This rank's loader, with `len()`, `rows` and a state.
        valid: What `evaluate` takes after each epoch, or None.
        test: What it takes at the end, or None.
        loss_limit: A larger loss means that the run has diverged.
    """

    run: Run
    train: Any
    valid: Any
    test: Any
    loss_limit: float

    @abc.abstractmethod
    def network(self) -> AbstractContextManager[nn.Module]:
        """Build the model that the task trains and evaluates. The trainer shards it in place."""

    @abc.abstractmethod
    def pipeline_options(self) -> dict[str, Any]:
        """Return the pipeline's keywords that follow from the batches and the loss."""

    @abc.abstractmethod
    def weight_of(self, output: Any) -> int:
        """Return how much a batch's loss counts in the epoch's mean."""

    @abc.abstractmethod
    def evaluate(self, data: Any, pipeline: TrainPipeline[Any, Any], stops: Vote) -> Metrics | None:
        """Return the metrics over all ranks, or None once `stops()` is true."""

    @abc.abstractmethod
    def write_ids(self, folder: Path) -> None:
        """On the first rank, write the ids as the files spell them, unless the folder has them."""

    @abc.abstractmethod
    def facts(self) -> dict[str, Any]:
        """Return the result's entries about the data."""


def outputs(pipeline: TrainPipeline[Any, Any], batches: Any) -> Iterator[Any]:
    iterator = iter(batches)
    while True:
        try:
            yield pipeline.progress(iterator)
        except StopIteration:
            return

"""The epochs of a run on one rank: training, validating and saving.

Note [Stopping on SIGTERM]
    The signal may reach only one rank, or each rank at another batch. So during training it only
    sets a flag, and the ranks vote on the flag after each optimizer step and validation batch.
    All then save `last` at the same batch, and raise `Terminated`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ...common.launcher import sigterm
from ...models import Head
from ...pipelines import TrainPipeline
from ...readers import Batches
from ..checkpoint import load_checkpoint, save_checkpoint
from ..options.settings import Settings
from . import run_folder, vocabulary
from .divergence import DivergenceCheck
from .history import History
from .launch import Rank
from .progress import Progress
from .rates import PlateauSchedule
from .run_folder import BEST, LAST, Run
from .running_loss import RunningLoss


def _outputs(pipeline: TrainPipeline[Any, Any], batches: Batches) -> Iterator[Any]:
    iterator = iter(batches)
    while True:
        try:
            yield pipeline.progress(iterator)
        except StopIteration:
            return


@dataclass
class EpochLoop:
    """Trains, validates and saves epoch after epoch, until `--epochs`, `--patience` or SIGTERM."""

    description: Run
    rank: Rank
    progress: Progress
    model: torch.nn.Module
    head: Head
    optimizer: torch.optim.Optimizer
    pipeline: TrainPipeline[Any, Any]
    divergence: DivergenceCheck
    folder: Path | None
    """Where the checkpoints go: `--out`, or a temporary folder that gets only the best."""
    spellings: dict[str, Any]
    """The vocabulary that the first save writes, if it is new."""
    is_stopped: bool = False
    """Whether SIGTERM has stopped the run. All ranks set it at the same batch."""
    _is_described: bool = False

    @property
    def settings(self) -> Settings:
        return self.description.settings

    def run(self, train_batches: Batches, valid_batches: Batches | None) -> History:
        sigterm.defer()
        settings, schedule = self.settings, PlateauSchedule(self.optimizer, self.settings.plateau)
        history = self._resume() or self._start()
        while len(history.epochs) < settings.epochs:
            if 0 < settings.patience <= len(history.epochs) - history.best:
                break
            schedule.begin_epoch(history)
            speed = self._train_epoch(train_batches, history)
            if not self.is_stopped:
                self._agree_to_stop()  # the epoch's end has closed an accumulation window too
            valid = None
            if valid_batches is not None and not self.is_stopped:
                valid = self._evaluate(valid_batches)
            if self.is_stopped:
                self._save(LAST, history)
                break
            record: dict[str, Any] = {
                "train_loss": self._mean(history.loss_sum, history.rows),
                "valid": valid,
            }
            self.divergence.check(record["train_loss"], valid)
            history.epochs.append(record)
            history.loss_sum = history.rows = 0
            self.progress.end_epoch(record, speed, self.pipeline.status().batches)
            if history.is_last_epoch_best():
                history.best = len(history.epochs)
                self._save(BEST, history)
            self._save(LAST, history)
        return history

    def test(self, batches: Batches) -> dict[str, float | None] | None:
        """Score the best epoch's model, unless SIGTERM has stopped the run."""
        if self.is_stopped:
            return None
        assert self.folder is not None
        self.pipeline.synchronize()
        load_checkpoint(self.folder / BEST, self.model)
        return self._evaluate(batches)

    def _start(self) -> History:
        """Take the weights and the optimizer's state of `--from`, and count from 0."""
        if self.settings.start_from:
            checkpoint = run_folder.find(Path(self.settings.start_from))[1]
            fresh = self.pipeline.state_dict()
            load_checkpoint(checkpoint, self.pipeline, position=False)
            self.pipeline.load_state_dict(fresh)
            self.progress.say(f"going on from {checkpoint}")
        return History()

    def _resume(self) -> History | None:
        if not self.settings.resume:
            return None
        folder, say = Path(self.settings.out or ""), self.progress.say
        newest = self.rank.run_on_first(lambda: run_folder.newest_checkpoint(folder, say))
        if newest is None:
            return None
        history = History.from_dict(load_checkpoint(newest, self.pipeline))
        done = self.pipeline.status().position
        if self._awaits_validation(history):
            say(f"resumed at the validation of epoch {len(history.epochs) + 1}")
            return history
        say(f"resumed after {len(history.epochs)} epochs and {done} batches")
        return history if done else replace(history, loss_sum=0, rows=0)

    def _awaits_validation(self, history: History) -> bool:
        return self.pipeline.status().epochs > len(history.epochs)

    def _agree_to_stop(self) -> bool:
        """Vote on stopping. See Note [Stopping on SIGTERM]."""
        self.is_stopped = self.rank.is_true_on_any(sigterm.was_received)
        return self.is_stopped

    def _train_epoch(self, batches: Batches, history: History) -> float:
        """Train on the rest of the epoch, and return its samples a second."""
        is_trained, count = self._awaits_validation(history), max(1, len(batches))
        done = count if is_trained else self.pipeline.status().position
        self.progress.start_epoch(len(history.epochs) + 1, count, done, batches.rows)
        # Counted here, since status() would wait for the GPU.
        number, running = self.pipeline.status().batches, RunningLoss(history, self.rank.device)
        for output in () if is_trained else _outputs(self.pipeline, batches):
            if output is not None:  # None: this rank only pads
                running.add(output.loss, len(output.labels))
            number, done = number + 1, done + 1
            self.progress.step(number, None if output is None else output.loss)
            if done % self.settings.accumulate == 0 and self._agree_to_stop():
                break
            if number % self.settings.checkpoint_every == 0:
                running.write_back()
                self._save(LAST, history)
        running.write_back()
        return self.progress.end_training()

    @torch.no_grad()
    def _evaluate(self, batches: Batches) -> dict[str, float | None] | None:
        """Return the metrics, or None if SIGTERM stops the run meanwhile."""
        metrics, loss_sum, rows = self.head.metrics(), 0.0, 0
        # A rank that has run out waits inside progress(), and cannot vote.
        on_every_rank = min(len(batches), batches.rows // self.rank.count)
        self.model.eval()
        for done, output in enumerate(_outputs(self.pipeline, batches), 1):
            metrics.update(output.logits, output.labels)
            loss_sum += float(output.loss) * len(output.labels)
            rows += len(output.labels)
            if done <= on_every_rank and self._agree_to_stop():
                break
        self.model.train()
        if self.is_stopped:
            return None
        labels = [each.name for each in self.description.encoding.labels]
        values = metrics.compute(self.rank.group, labels)
        defined = {key: value if math.isfinite(value) else None for key, value in values.items()}
        return {**defined, "loss": self._mean(loss_sum, rows)}

    def _mean(self, total: float, rows: int) -> float | None:
        """Return the mean loss over all ranks' rows, or None if it is not finite."""
        sums = torch.tensor([total, rows], dtype=torch.float64)
        if self.rank.group is not None:
            dist.all_reduce(sums, group=self.rank.group)
        mean = float(sums[0] / sums[1])
        return mean if math.isfinite(mean) else None

    def _save(self, name: str, history: History) -> None:
        if self.folder is None or not (self.settings.out or name == BEST):
            return
        # This late, so that a run that fails early replaces nothing.
        if self.settings.out and not self._is_described:
            self._is_described = True
            self.rank.run_on_first(self._describe, has_timeout=True)
        save_checkpoint(self.folder / name, self.pipeline, extra=history.to_dict())

    def _describe(self) -> None:
        assert self.folder is not None
        run_folder.describe(self.folder, self.description)
        if self.spellings:
            vocabulary.write(self.folder, self.spellings)
            self.spellings.clear()

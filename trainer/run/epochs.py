"""The epochs of a run on one rank: training, validating and saving.

Note [Stopping on SIGTERM]
    The signal may reach only one rank, or each rank at another batch. So during training it only
    sets a flag, and the ranks vote on the flag after each optimizer step and validation batch.
    All then save `last` at the same batch, and raise `Terminated`.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ...common.launcher import sigterm
from ...pipelines import TrainPipeline
from ..checkpoint import load_checkpoint, save_checkpoint
from ..options.settings import Settings
from . import run_folder
from .divergence import check_loss
from .history import History
from .launch import Rank
from .progress import Progress
from .rates import PlateauSchedule
from .run_folder import BEST, LAST
from .running_loss import RunningLoss, mean_over_ranks
from .tasks.base import Metrics, Task, outputs


@dataclass
class EpochLoop:
    """Trains, validates and saves epoch after epoch, until `--epochs`, `--patience` or SIGTERM."""

    task: Task
    rank: Rank
    progress: Progress
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    pipeline: TrainPipeline[Any, Any]
    folder: Path | None
    """Where the checkpoints go: `--out`, or a temporary folder that gets only the best."""
    is_stopped: bool = False
    """Whether SIGTERM has stopped the run. All ranks set it at the same batch."""
    _is_described: bool = False

    @property
    def settings(self) -> Settings:
        return self.task.run.settings

    def run(self) -> History:
        sigterm.defer()
        settings, schedule = self.settings, PlateauSchedule(self.optimizer, self.settings.plateau)
        history = self._resume() or self._start()
        while len(history.epochs) < settings.epochs:
            if 0 < settings.patience <= len(history.epochs) - history.best:
                break
            schedule.begin_epoch(history)
            speed = self._train_epoch(self.task.train, history)
            if not self.is_stopped:
                self._agree_to_stop()  # the epoch's end has closed an accumulation window too
            valid = self._evaluate(self.task.valid)
            if self.is_stopped:
                self._save(LAST, history)
                break
            record: dict[str, Any] = {
                "train_loss": mean_over_ranks(history.loss_sum, history.rows, self.rank),
                "valid": valid,
            }
            check_loss(record["train_loss"], valid, self.task.loss_limit)
            history.epochs.append(record)
            history.loss_sum = history.rows = 0
            self.progress.end_epoch(record, speed, self.pipeline.status().batches)
            if history.is_last_epoch_best():
                history.best = len(history.epochs)
                self._save(BEST, history)
            self._save(LAST, history)
        return history

    def test(self) -> Metrics | None:
        """Score the best epoch's model, unless SIGTERM has stopped the run."""
        if self.is_stopped or self.task.test is None:
            return None
        assert self.folder is not None
        self.pipeline.synchronize()
        load_checkpoint(self.folder / BEST, self.model)
        return self._evaluate(self.task.test)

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

    def _train_epoch(self, batches: Any, history: History) -> float:
        """Train on the rest of the epoch, and return its samples a second."""
        is_trained, count = self._awaits_validation(history), max(1, len(batches))
        done = count if is_trained else self.pipeline.status().position
        self.progress.start_epoch(len(history.epochs) + 1, count, done, batches.rows)
        # Counted here, since status() would wait for the GPU.
        number, running = self.pipeline.status().batches, RunningLoss(history, self.rank.device)
        for output in () if is_trained else outputs(self.pipeline, batches):
            if output is not None:  # None: this rank only pads
                running.add(output.loss, self.task.weight_of(output))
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
    def _evaluate(self, data: Any) -> Metrics | None:
        """Return the metrics, or None if there are no data or SIGTERM stops the run."""
        if data is None or self.is_stopped:
            return None
        self.model.eval()
        metrics = self.task.evaluate(data, self.pipeline, self._agree_to_stop)
        self.model.train()
        return metrics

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
        run_folder.describe(self.folder, self.task.run)
        self.task.write_ids(self.folder)

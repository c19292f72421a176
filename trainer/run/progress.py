"""What a run shows while it trains: a bar or log lines, each epoch's metrics, and TensorBoard."""

import sys
import time
from collections import deque
from typing import Any

import torch

from ...common.devices import Download
from ..errors import UserError
from ..files.writing import STANDARD_OUTPUT, naming_file

_LINE_EVERY = 10.0
_LOG_EVERY = 20
_TITLES = {
    "auc": "AUC", "logloss": "log loss", "normalized_entropy": "normalised entropy",
    "hr@10": "HR@10", "ndcg@10": "NDCG@10", "recall@20": "Recall@20", "ndcg@20": "NDCG@20",
}  # fmt: skip


def open_tensorboard(folder: str) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise UserError("--tensorboard needs its package: pip install tensorboard") from None
    with naming_file(folder):
        return SummaryWriter(folder)


def metrics_line(metrics: dict[str, float | None]) -> str:
    def shown(key: str, value: float | None) -> str:
        task, _, name = key.rpartition("/")
        number = "not defined" if value is None else f"{value:.4{'f' if abs(value) < 1e6 else 'g'}}"
        return f"{task} {_TITLES.get(name, name)} {number}".strip()

    return ", ".join(shown(key, value) for key, value in metrics.items() if key != "loss")


class Progress:
    """Prints and logs a run's progress. `is_shown` is true only on the first rank."""

    def __init__(self, is_shown: bool, to_stderr: bool, tensorboard: str | None) -> None:
        self._is_shown, self._stream = is_shown, sys.stderr if to_stderr else sys.stdout
        self._board = open_tensorboard(tensorboard) if is_shown and tensorboard else None
        self._board_folder = tensorboard or ""
        self._bar: Any = None
        self._losses: deque[tuple[int, Download[torch.Tensor]]] = deque()
        self.samples, self.seconds = 0.0, 0.0

    def say(self, text: object) -> None:
        if self._is_shown:
            with naming_file(STANDARD_OUTPUT if self._stream is sys.stdout else "standard error"):
                print(text, file=self._stream, flush=True)

    def start_epoch(self, epoch: int, batches: int, done: int, rows: int) -> None:
        self._title, self._batches, self._done = f"epoch {epoch}", batches, done
        self._rows_a_batch, self._first = rows / batches, done
        self._started = self._last_line = time.monotonic()
        if self._is_shown and sys.stderr.isatty():
            from tqdm import tqdm  # the benchmark imports this package, and can do without

            layout = "{desc}: {percentage:3.0f}%|{bar}| {remaining} left{postfix}"
            self._bar = tqdm(
                desc=self._title, total=batches, initial=done, leave=False, bar_format=layout
            )

    def _speed(self) -> float:
        samples = (self._done - self._first) * self._rows_a_batch
        return samples / max(time.monotonic() - self._started, 1e-9)

    def step(self, number: int, loss: torch.Tensor | None) -> None:
        self._done += 1
        if self._bar is not None:
            self._bar.set_postfix_str(f"{self._speed():,.0f} samples/s", refresh=False)
            self._bar.update()
        elif self._is_shown and time.monotonic() - self._last_line > _LINE_EVERY:
            self._last_line, share = time.monotonic(), self._done / self._batches
            print(f"{self._title}: {share:.0%}, {self._speed():,.0f} samples/s", file=sys.stderr)
        if self._board and loss is not None and number % _LOG_EVERY == 0:
            self._losses.append((number, Download(loss.detach(), loss.device)))
        while self._losses and self._losses[0][1].is_ready():
            self._log_oldest_loss()

    def _log_oldest_loss(self) -> None:
        number, loss = self._losses.popleft()
        self._log("train/batch_loss", float(loss.wait()), number)

    def _log(self, name: str, value: float | None, batches: int) -> None:
        if self._board and value is not None:
            with naming_file(self._board_folder):
                self._board.add_scalar(name, value, batches)

    def end_training(self) -> float:
        """Return the epoch's samples a second, over all ranks."""
        while self._losses:
            self._log_oldest_loss()
        self.samples += (self._done - self._first) * self._rows_a_batch
        self.seconds += time.monotonic() - self._started
        self._close_bar()
        return self._speed()

    def end_epoch(self, record: dict[str, Any], speed: float, batches: int) -> None:
        valid = record["valid"] or {}
        parts = [f"{speed:,.0f} samples/s", f"train loss {record['train_loss']:.4f}"]
        parts += [f"valid {metrics_line(valid)}"] if valid else []
        self.say(f"{self._title}: {', '.join(parts)}")
        scalars = {"train/loss": record["train_loss"], "train/samples_per_second": speed}
        scalars.update({f"valid/{key}": value for key, value in valid.items()})
        for name, value in scalars.items():
            self._log(name, value, batches)

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def close(self) -> None:
        self._close_bar()
        if self._board:
            with naming_file(self._board_folder):
                self._board.close()

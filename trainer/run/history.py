"""What a run has reached so far. It is the `extra` of the run's checkpoints."""

from dataclasses import dataclass, field
from typing import Any

_DECIDING = ("auc", "ndcg@10", "ndcg@20")


@dataclass
class History:
    """The metrics of a run's epochs.

    Attributes:
        epochs: Each finished epoch's `train_loss` and `valid` metrics.
        best: From 1, the epoch with the best validation AUC, NDCG or loss; with none, the last.
        loss_sum: The summed loss of this rank's rows in the epoch that is under way.
        rows: The number of those rows.
    """

    epochs: list[dict[str, Any]] = field(default_factory=list)
    best: int = 0
    loss_sum: float = 0
    rows: int = 0

    def to_dict(self) -> dict[str, Any]:
        return {
            "epochs": self.epochs,
            "best": self.best,
            "loss_sum": self.loss_sum,
            "rows": self.rows,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "History":
        return cls(
            epochs=stored["epochs"],
            best=stored["best"],
            loss_sum=stored["loss_sum"],
            rows=stored["rows"],
        )

    def is_last_epoch_best(self) -> bool:
        return not self.best or _is_better(self.epochs[-1], self.epochs[self.best - 1])

    def plateaus(self) -> int:
        """Count the epochs that were no better than an earlier one."""
        count, best = 0, None
        for epoch in self.epochs:
            if best is None or _is_better(epoch, best):
                best = epoch
            else:
                count += 1
        return count


def _is_better(epoch: dict[str, Any], other: dict[str, Any]) -> bool:
    now, best = epoch["valid"], other["valid"]
    if not (now and best):
        return True
    for metric in _DECIDING:
        if None not in (now.get(metric), best.get(metric)) and now[metric] != best[metric]:
            return bool(now[metric] > best[metric])
    return "loss" in now and bool(now["loss"] < best["loss"])

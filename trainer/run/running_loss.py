"""An epoch's training loss, summed where it is computed. See Note [The host stays ahead]."""

import math

import torch

from .history import History
from .launch import Rank


def mean_over_ranks(total: float, rows: int, rank: Rank) -> float | None:
    """Return the mean loss over all ranks' rows, or None if it is not finite."""
    sums = rank.sum(torch.tensor([total, rows], dtype=torch.float64))
    mean = float(sums[0] / sums[1])
    return mean if math.isfinite(mean) else None


class RunningLoss:
    """Goes on from a history's sums, in float64. It leaves out losses that are not finite."""

    def __init__(self, history: History, device: torch.device) -> None:
        self._history = history
        self._sum = torch.full((), history.loss_sum, dtype=torch.float64, device=device)
        self._rows = torch.full((), history.rows, dtype=torch.int64, device=device)

    def add(self, mean_loss: torch.Tensor, rows: int) -> None:
        loss = mean_loss.detach().reshape(())
        self._sum.add_(loss.nan_to_num(0, 0, 0), alpha=rows)
        self._rows.add_(loss.isfinite(), alpha=rows)

    def write_back(self) -> None:
        """Bring the history up to date. This waits for the device."""
        self._history.loss_sum, self._history.rows = float(self._sum), int(self._rows)

"""Lowering the learning rates on a plateau."""

from typing import Any

from .history import History


class PlateauSchedule:
    """Multiplies all rates by `factor` after each epoch that is not the best so far.

    The rates follow from the history, so a checkpoint needs no state of this. Make it before a
    checkpoint is loaded: a run that starts from another has its own rates and decay.
    """

    def __init__(self, optimizer: Any, factor: float) -> None:
        self._optimizer, self._factor = optimizer, factor
        self._first = [(group["lr"], group.get("weight_decay")) for group in optimizer.param_groups]

    def begin_epoch(self, history: History) -> None:
        share = self._factor ** history.plateaus()
        for group, (rate, decay) in zip(self._optimizer.param_groups, self._first, strict=True):
            group.update(lr=rate * share, **({} if decay is None else {"weight_decay": decay}))

"""Telling a run that has diverged from one that is only poor."""

import torch

from ...models import Head
from ..errors import UserError

_MOST_FOR_BINARY, _MOST_FOR_OTHERS = 20, 1e6
"""Times the loss of a constant prediction. A regression's few large labels can raise it a lot."""


def loss_limit(head: Head, labels: torch.Tensor) -> float:
    """Return the largest loss of a sound run, from that of predicting the mean of some labels."""
    is_binary = torch.tensor([task == "binary" for task in head.tasks])
    mean = labels.reshape(len(labels), -1).double().mean(0).float()
    constant = torch.where(is_binary, mean.logit(1e-6), mean).expand(len(labels), -1)
    with torch.no_grad():
        loss = float(head.loss(constant.squeeze(1), labels))
    return max(1.0, loss) * (_MOST_FOR_BINARY if is_binary.all() else _MOST_FOR_OTHERS)


def check_loss(
    train_loss: float | None, valid: dict[str, float | None] | None, limit: float
) -> None:
    """Raise if an epoch's loss is far too large. None stands for one that is not finite."""
    loss = (valid or {}).get("loss", train_loss)
    if train_loss is None or loss is None or loss > limit:
        size = "not finite" if None in (train_loss, loss) else f"{loss:.3g}"
        raise UserError(f"Training has diverged: the loss is {size}. Lower --lr and --table-lr.")

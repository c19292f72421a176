"""The binary, regression and multi-task heads."""

from collections.abc import Sequence

import torch
from torch import nn

from .base import TASKS, Head
from .registry import register_head


def _log_odds(labels: torch.Tensor) -> torch.Tensor:
    return torch.logit((labels.sum(0) + 1) / (len(labels) + 2))


@register_head("binary")
class BinaryHead(nn.Linear, Head):
    """One logit, for the probability of a click."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1)

    def loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return self.losses(logits, labels)[0]

    @torch.no_grad()
    def calibrate(self, labels: torch.Tensor) -> None:
        self.bias.fill_(_log_odds(labels))


class _Scaled(Head):
    """Learns in units of each label's spread, so that one learning rate serves any label."""

    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, tasks: Sequence[str]) -> None:
        super().__init__()
        self.tasks = tuple(tasks)
        self.register_buffer("mean", torch.zeros(len(tasks)))
        self.register_buffer("scale", torch.ones(len(tasks)))

    def loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        # In float64, since the square of a large label is not finite in float32.
        losses = torch.stack(self.losses(logits.double(), labels))
        return (losses / self.scale.double().square()).sum().float()

    def _unit(self) -> torch.Tensor:
        return self.scale

    def calibrate(self, labels: torch.Tensor) -> None:
        for at, (task, values) in enumerate(zip(self.tasks, self._by_task(labels), strict=True)):
            is_binary = task == "binary"
            self.mean[at] = _log_odds(values) if is_binary else values.double().mean()
            self.scale[at] = 1 if is_binary else float(values.double().std(correction=0)) or 1


@register_head("regression")
class RegressionHead(_Scaled):
    """One value, trained on the squared error."""

    def __init__(self, width: int) -> None:
        super().__init__(["regression"])
        self.output = nn.Linear(width, 1)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return torch.addcmul(self.mean, self.scale, self.output(hidden).float())


@register_head("mmoe")
class MultiTaskHead(_Scaled):
    """Multi-gate mixture of experts (Ma et al., 2018): each task weighs shared experts its way."""

    def __init__(
        self, width: int, tasks: Sequence[str] | int = 2, experts: int = 4, hidden: int = 32
    ) -> None:
        kinds = ["binary"] * tasks if isinstance(tasks, int) else tasks
        if not kinds or isinstance(kinds, str) or not set(kinds) <= set(TASKS):
            raise ValueError(f"tasks is a count, or a list of 'binary' and 'regression': {tasks!r}")
        if not all(isinstance(size, int) and size > 0 for size in (experts, hidden)):
            raise ValueError("experts and hidden must be whole numbers, 1 or more")
        super().__init__(kinds)
        self.experts = nn.Linear(width, experts * hidden)
        self.gates = nn.Linear(width, len(kinds) * experts)
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 1)) for _ in kinds
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        gates = self.gates(hidden).unflatten(1, (len(self.tasks), -1)).softmax(2)
        mixed = gates @ self.experts(hidden).relu().unflatten(1, (gates.shape[2], -1))
        outputs = [tower(mine) for tower, mine in zip(self.towers, mixed.unbind(1), strict=True)]
        return torch.addcmul(self.mean, self.scale, torch.cat(outputs, dim=1).float())

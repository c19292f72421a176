"""The optimizers that update a table inside backward.

To add one, write an `UpdateRule` and list it in `UPDATE_RULES`. Then write the same arithmetic in
`_apply` of `kernels/cpu/backward.py`, and in `kernels/triton/rules.py`. The tests of the kernels
run every listed rule.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch


@dataclass(frozen=True)
class TableOptimizer:
    """The optimizer that updates a table inside backward.

    A step touches only the rows of its batch. That holds for weight decay and Adam's moments too.

    Attributes:
        name: "sgd", "adagrad", "rowwise_adagrad", "adam" or "sc_adagrad". The last is Adagrad with
            no square root (Mukkamala and Hein, 2017), which suits a linear model.
        lr: The learning rate. After `make_optimizer`, a scheduler can change it.
        eps: What Adagrad and Adam add to their denominator.
        weight_decay: The share of a row that is added to its gradient.
        betas: Adam's decay rates for the mean and the mean square.

    Raises:
        ValueError: If the name is unknown, or a number is out of range.

    Example:
        >>> EmbeddingTables(tables, TableOptimizer("adam", 0.001))
    """

    name: str = "rowwise_adagrad"
    lr: float = 0.05
    _: KW_ONLY
    eps: float = 1e-8
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)

    def __post_init__(self) -> None:
        if self.name not in UPDATE_RULES:
            raise ValueError(
                f"A table's optimizer is one of {', '.join(UPDATE_RULES)}, not {self.name!r}."
            )
        if not (self.lr >= 0 and self.weight_decay >= 0 and self.eps > 0):
            raise ValueError(f"lr and weight_decay must be 0 or more, and eps above 0: {self}.")
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {self.betas}.")

    def state_width(self, dim: int) -> int:
        """Count the optimizer state of one row.

        Args:
            dim: The floats in a row.

        Returns:
            The floats of state. Adam's are the mean, then the mean square.
        """
        return UPDATE_RULES[self.name].state_width(dim)

    def step_size(self, step: int) -> float:
        """Compute the factor of one update.

        Args:
            step: The number of the table's update, counted from 1.

        Returns:
            The learning rate, with Adam's bias correction.
        """
        return UPDATE_RULES[self.name].step_size(self, step)


class UpdateRule(NamedTuple):
    """One optimizer's arithmetic: `row -= step_size * direction`.

    Attributes:
        state_width: Maps a table's `dim` to the floats of state for each row.
        direction: Takes the optimizer, some rows' gradients and their state. It updates the
            state in place, and returns the direction.
        step_size: Takes the optimizer and the table's step, counted from 1.
    """

    state_width: Callable[[int], int]
    direction: Callable[[TableOptimizer, torch.Tensor, torch.Tensor], torch.Tensor]
    step_size: Callable[[TableOptimizer, int], float] = lambda optimizer, step: optimizer.lr


def _sgd(optimizer: TableOptimizer, grad: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
    return grad


def _adagrad(optimizer: TableOptimizer, grad: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
    state += grad.square()
    return grad / (state.sqrt() + optimizer.eps)


def _sc_adagrad(optimizer: TableOptimizer, grad: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
    state += grad.square()
    return grad / (state + optimizer.eps)


def _rowwise_adagrad(
    optimizer: TableOptimizer, grad: torch.Tensor, state: torch.Tensor
) -> torch.Tensor:
    state += grad.square().mean(1, keepdim=True)
    return grad / (state.sqrt() + optimizer.eps)


def _adam(optimizer: TableOptimizer, grad: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
    mean, square = state.chunk(2, dim=1)
    mean.lerp_(grad, 1 - optimizer.betas[0])
    square.lerp_(grad.square(), 1 - optimizer.betas[1])
    return mean / (square.sqrt() + optimizer.eps)


def _bias_corrected_rate(optimizer: TableOptimizer, step: int) -> float:
    betas = optimizer.betas
    return optimizer.lr * math.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step)


UPDATE_RULES = {
    "sgd": UpdateRule(lambda dim: 0, _sgd),
    "adagrad": UpdateRule(lambda dim: dim, _adagrad),
    "rowwise_adagrad": UpdateRule(lambda dim: 1, _rowwise_adagrad),
    "adam": UpdateRule(lambda dim: 2 * dim, _adam, _bias_corrected_rate),
    "sc_adagrad": UpdateRule(lambda dim: dim, _sc_adagrad),
}
"""The optimizers by name. Table files and checkpoints hold these names."""

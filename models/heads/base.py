"""The base class of heads."""

from collections.abc import Sequence

import torch
from torch import nn

from .metrics import Metrics

TASKS = ("binary", "regression")


class Head(nn.Module):
    """The base class of heads, which turn the last hidden layer into predictions and a loss.

    A subclass takes `(width, **arguments)`, and its `forward` maps (rows, width) to (rows, tasks).
    The other methods follow from `tasks`. They get logits and labels shaped (rows,) for one task.
    They must not use parameters, since FSDP has resharded those by then.

    Attributes:
        tasks: For each label, "binary" or "regression".
    """

    tasks: Sequence[str] = ("binary",)

    def loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Compute the loss to train on.

        Args:
            logits: The output of `forward`.
            labels: The labels, in the same shape.

        Returns:
            The mean over the rows, summed over the tasks.
        """
        return torch.stack(self.losses(logits, labels)).sum()

    def losses(self, logits: torch.Tensor, labels: torch.Tensor) -> list[torch.Tensor]:
        """Compute each task's loss: cross-entropy for a binary task, else the squared error.

        Args:
            logits: The output of `forward`.
            labels: The labels, in the same shape.

        Returns:
            For each task, the mean over the rows.

        Raises:
            ValueError: If the shapes differ.
        """
        # Not for a proxy: TorchRec's own pipelines trace the model.
        if isinstance(logits, torch.Tensor) and logits.shape != labels.shape:
            raise ValueError(
                f"The head gives the shape {tuple(logits.shape)}, but the labels have "
                f"{tuple(labels.shape)}. Give it one task for each label."
            )
        functions = {
            "binary": nn.functional.binary_cross_entropy_with_logits,
            "regression": nn.functional.mse_loss,
        }
        truths = labels.double() if logits.dtype is torch.float64 else labels.float()
        parts = zip(self.tasks, self._by_task(logits), self._by_task(truths), strict=True)
        return [functions[task](mine, truth) for task, mine, truth in parts]  # type: ignore[operator]

    def predict(self, logits: torch.Tensor) -> torch.Tensor:
        """Turn logits into predictions.

        Args:
            logits: The output of `forward`.

        Returns:
            A probability for each binary task and the value for a regression, in the same shape.
        """
        parts = zip(self.tasks, self._by_task(logits.float()), strict=True)
        scores = [each.sigmoid() if task == "binary" else each for task, each in parts]
        return torch.stack(scores, dim=1).reshape(logits.shape)

    def metrics(self) -> Metrics:
        """Return empty `Metrics` for the head's tasks."""
        return Metrics(self.tasks)

    def calibrate(self, labels: torch.Tensor) -> None:
        """Start the head near the labels' mean and scale. By default this does nothing.

        Args:
            labels: A sample of the training labels.
        """

    def _unit(self) -> torch.Tensor | float:
        """Return the factor of a term that is added to `forward`'s result, by task."""
        return 1.0

    def _by_task(self, values: torch.Tensor) -> Sequence[torch.Tensor]:
        count = len(self.tasks)
        return [values] if count == 1 else [values[:, task] for task in range(count)]

"""The batches of one optimizer step, and the weight of each one's loss."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from . import nests
from .protocol import PipelineError


@dataclass
class Window:
    batches: int = 0
    first_rows: int = 0
    weight: float = 0
    """Its rows so far, in units of its first batch."""
    is_spoiled: bool = False
    """One of its losses was not finite."""

    def add(self, rows: int | None, is_mean: bool, accumulate: int) -> float:
        """Count a batch in, and return its loss's factor, on the guess that the window fills."""
        self.batches += 1
        if not is_mean:
            return 1
        if rows is None:
            raise PipelineError(
                "accumulate weighs each batch's mean loss by its rows, and this batch does not "
                "show how many it has. Pass count_rows=lambda batch: ..., or loss_reduction='sum' "
                "if the loss is a sum."
            )
        self.first_rows = self.first_rows or rows
        share = rows / max(1, self.first_rows)
        self.weight += share
        return share / accumulate


BY_ROW = "by row"


def loss_kind(losses: torch.Tensor, rows: int | None, so_far: str | None) -> str:
    """Tell a loss for each row from means. The first batch decides: a short one may be either."""
    is_by_row, shape = losses.dim() > 0 and len(losses) == rows, str(tuple(losses.shape))
    if so_far is None:
        return BY_ROW if is_by_row else shape
    if so_far != shape and not (so_far == BY_ROW and is_by_row):
        raise PipelineError(
            f"It is not clear whether the losses are sums or means: they were {so_far}, and "
            f"now have the shape {shape} for {rows} rows. Pass loss_reduction='sum' or 'mean'."
        )
    return so_far


def count_rows(batch: Any) -> int | None:
    """Return the bags of each feature, or else the first dimension that most tensors have."""
    bags, lengths = Counter[int](), Counter[int]()
    for _, node in nests.walk(batch, has_bags):
        if has_bags(node) and not getattr(node, "variable_stride_per_key", bool)():
            bags[node.stride()] += 1
        elif isinstance(node, torch.Tensor) and node.dim():
            lengths[len(node)] += 1
    ranked = (bags if len(bags) == 1 else bags + lengths).most_common(2)
    is_clear = len(ranked) == 1 or (ranked and ranked[0][1] > ranked[1][1])
    return ranked[0][0] if is_clear else None


def has_bags(node: Any) -> bool:
    return nests.has_method(node, "weights_or_none") and nests.has_method(node, "stride")

"""The state of the running backward pass, and of torch's function transforms."""

from typing import Any

import torch

current_backward_id = torch._C._current_graph_task_id
"""Return a number that is the same throughout one backward pass, and differs in the next."""

keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
"""Return whether the running backward pass has `retain_graph=True`."""


def release_saved_tensors(ctx: Any) -> None:
    """Drop a running backward's saved tensors now, unless it has `retain_graph=True`."""
    ctx.maybe_clear_saved_tensors()


def with_memory(grad: torch.Tensor) -> torch.Tensor:
    """Return a gradient that has memory. The zeros from the backward of `sgn` have none."""
    return grad.new_zeros(grad.shape) if grad._is_zerotensor() else grad


def is_transforming() -> bool:
    """Return whether a `torch.func` transform or forward-mode differentiation is active."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )

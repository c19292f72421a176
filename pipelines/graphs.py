"""What the autograd graph of a micro-batch's loss tells about it."""

import math
from typing import Any

import torch

_MEAN = 1
"""As torch's loss functions record `reduction="mean"`."""
_JOINING = ("AddB", "SubB", "StackB", "CatB")
_KEEPING = (
    "MulB", "DivB", "NegB", "SumB", "MeanB", "ViewB", "SqueezeB", "UnsqueezeB", "SelectB",
    "ToCopyB", "CloneB", "AliasB",
)  # fmt: skip


def is_mean_over_rows(losses: torch.Tensor, rows: int) -> bool:
    """Whether each term is plainly a mean over all rows, times a constant."""
    pending: list[Any] = [(losses.grad_fn, losses.output_nr)] if losses.grad_fn else []
    while pending:
        node, output = pending.pop()
        name, inputs = node.name(), [edge for edge in node.next_functions if edge[0]]
        if _averages(node, inputs, rows):
            continue
        if name == "_DDPSinkBackward":
            inputs = [node.next_functions[output]]
        elif not (name.startswith(_JOINING) or (name.startswith(_KEEPING) and len(inputs) == 1)):
            return False
        pending += inputs
    return True


def _averages(node: Any, inputs: list[Any], rows: int) -> bool:
    name, source = node.name(), inputs[0][0].name() if inputs else ""
    if name.startswith("DivB") and source.startswith("SumB") and len(inputs) == 1:
        return bool((torch.as_tensor(node._saved_other) % rows == 0).all())
    if name.startswith("MeanB") and not source.startswith("StackB"):
        sizes = node._saved_self_sym_sizes
        axes = getattr(node, "_saved_dim", None) or range(len(sizes))
        # A negative axis comes back as an unsigned number.
        axes = [axis - 2**64 if axis >= 2**63 else axis for axis in axes]
        return bool(sizes) and math.prod(sizes[axis] for axis in axes) % rows == 0
    return getattr(node, "_saved_reduction", None) == _MEAN


def leaves(loss: torch.Tensor) -> set[torch.Tensor]:
    """Return the tensors that its backward gives a gradient."""
    seen: set[Any] = {loss.grad_fn, None}
    pending = [loss.grad_fn] if loss.grad_fn else []
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                pending.append(node)
    return {node.variable for node in seen if type(node).__name__ == "AccumulateGrad"}

"""A linear layer, with its ReLU or without, on a CPU, in float32 or under bfloat16 autocast."""

from typing import Any

import numpy as np
import torch
from torch import nn

from ...common.jit import has_jit, kernel, run, take_turn, threads_for
from ..compat.autograd import release_saved_tensors, with_memory
from ..compat.modules import only_runs_forward
from .eligibility import product_dtype
from .product import product

_CHUNK = 128
_LEAST_WORK = 1 << 21
"""Multiplications below which a call's fixed cost outweighs the gain."""


def is_large(values: torch.Tensor, weight: torch.Tensor) -> bool:
    """Return whether a fast path beats torch's operators for these sizes."""
    return len(values) * weight.numel() >= _LEAST_WORK


def linear_relu_quickly(
    values: Any, layer: Any, activation: Any, is_chained: bool = False
) -> torch.Tensor | None:
    """Return `activation(layer(values))`, or None if the fast path does not apply.

    `activation` may be None. `is_chained` says that `values` came from this function, and that no
    one else has them.
    """
    is_relu = activation is torch.relu or only_runs_forward(activation, nn.ReLU)
    if not ((is_relu or activation is None) and only_runs_forward(layer, nn.Linear) and has_jit()):
        return None
    weight, bias = layer.weight, layer.bias
    dtype = product_dtype(values, weight, *([] if bias is None else [bias]))
    if not (dtype and values.shape[1:] == weight.shape[1:] and is_large(values, weight)):
        return None
    operands = (each if each is None else each.to(dtype) for each in (values, weight, bias))
    result: torch.Tensor = LinearReLU.apply(*operands, is_relu)
    if is_chained and values.grad_fn is not None:
        values.grad_fn.owns_grad = True
    return result


class LinearReLU(torch.autograd.Function):
    """`relu(linear(values, weight, bias))`. Its backward gates the gradient and sums it at once."""

    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, weight: torch.Tensor, bias: Any, relu: bool
    ) -> torch.Tensor:
        result = product(values, weight.T, bias, relu)
        ctx.owns_grad = False
        ctx.save_for_backward(values, weight, result if relu else None)
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        values, weight, result = ctx.saved_tensors
        release_saved_tensors(ctx)
        grad = with_memory(grad)
        grad, of_bias = (
            (grad, grad.sum(0)) if result is None else _gated(grad, result, ctx.owns_grad)
        )
        for_values, for_weight, for_bias, _ = ctx.needs_input_grad
        del result  # each large tensor goes before the next is made
        of_weight = product(grad.T, values) if for_weight else None
        del values
        return (
            product(grad, weight) if for_values else None,
            of_weight,
            of_bias if for_bias else None,
            None,
        )


def _gated(
    grad: torch.Tensor, result: torch.Tensor, in_place: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the gradient before the ReLU, and the sum of its rows."""
    if torch.is_grad_enabled():  # create_graph=True
        return (gated := torch.ops.aten.threshold_backward(grad, result, 0)), gated.sum(0)
    gated = grad if in_place and grad.is_contiguous() else result.new_empty(result.shape)
    # A sum for each chunk, so that the number of threads changes no bit.
    sums = result.new_zeros(-(-len(result) // _CHUNK), result.shape[1], dtype=torch.float32)
    kind = torch.uint32 if result.dtype == torch.float32 else torch.uint16
    bits = (each.detach().contiguous().view(kind).numpy() for each in (grad, result, gated))
    run(_gate, threads_for(2 * result.numel()), *bits, sums.numpy(), gated is grad)
    return gated, sums.sum(0).to(result.dtype)


@kernel
def _gate(counter: Any, grad: Any, result: Any, gated: Any, sums: Any, in_place: bool) -> None:
    """It works on bits, and with no branch, so that one vectorised loop serves both types."""
    shift = np.uint32(32 - 8 * grad.itemsize)
    while True:
        chunk = take_turn(counter)
        if chunk >= len(sums):
            break
        total = sums[chunk]
        for row in range(chunk * _CHUNK, min((chunk + 1) * _CHUNK, len(grad))):
            gate, target = result[row], gated[row]
            if not in_place:  # a loop that may read and write the same memory is not vectorised
                for d in range(len(total)):
                    target[d] = grad[row, d]
            for d in range(len(total)):
                magnitude = np.uint32(np.uint32(gate[d]) << np.uint32(shift + np.uint32(1)))
                target[d] *= np.uint32(magnitude != 0)
            for d in range(len(total)):
                total[d] += np.uint32(np.uint32(target[d]) << shift).view(np.float32)

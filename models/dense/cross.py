"""The low-rank cross layers of DCN-v2 on a CPU, as one node of the graph.

Its tensors are as wide as all embeddings together, so passes over them cost as much as the
products. Autograd would make a tensor for each gradient, and then add them. This works in place.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ..compat.autograd import with_memory
from .eligibility import product_dtype
from .linear import is_large
from .product import product

Layer = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""V, U and b of x <- x0 * (U V x + b) + x."""


def cross_quickly(joined: Any, layers: Sequence[Layer]) -> torch.Tensor | None:
    """Return the result of all layers, or None if the fast path does not apply."""
    parameters = [each for layer in layers for each in layer]
    dtype = product_dtype(joined, *parameters)
    if not (dtype and layers and joined.dim() == 2 and is_large(joined, parameters[0])):
        return None
    if any(down.shape[1:] != joined.shape[1:] for down, _, _ in layers):
        return None  # torch has the message
    result: torch.Tensor = _Cross.apply(dtype, joined.float(), *parameters)
    return result


def _by_layer(parameters: Sequence[torch.Tensor]) -> list[Layer]:
    return list(zip(parameters[::3], parameters[1::3], parameters[2::3], strict=True))


class _Cross(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, dtype: torch.dtype, joined: torch.Tensor, *parameters: torch.Tensor
    ) -> torch.Tensor:
        crossed, kept = joined, list[torch.Tensor]()
        for down, up, bias in _by_layer([each.to(dtype) for each in parameters]):
            operand = crossed.to(dtype)
            low = product(operand, down.T)
            factor = product(low, up.T, bias)
            crossed = torch.addcmul(crossed, joined, factor)
            kept += operand, low, factor
        ctx.save_for_backward(joined, *parameters, *kept)
        ctx.dtype, ctx.count = dtype, len(parameters)
        return crossed

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        joined, *saved = ctx.saved_tensors
        parameters, kept = saved[: ctx.count], saved[ctx.count :]
        if torch.is_grad_enabled():  # create_graph=True
            return None, *_differentiable_gradients(ctx.dtype, joined, parameters, grad)
        grad, of_factor = with_memory(grad), torch.empty_like(joined, dtype=ctx.dtype)
        of_joined, found = None, list[torch.Tensor]()
        layers = zip(_by_layer([p.to(ctx.dtype) for p in parameters]), _by_layer(kept), strict=True)
        for (down, up, _), (operand, low, factor) in reversed(list(layers)):
            torch.mul(grad, joined, out=of_factor)
            of_joined = grad * factor if of_joined is None else of_joined.addcmul_(grad, factor)
            of_low = product(of_factor, up)
            of_down, of_up = product(of_low.T, operand), product(low.T, of_factor).T
            found[:0] = of_down, of_up, of_factor.sum(0)
            grad = product(of_low, down).float().add_(grad)
        assert of_joined is not None
        return None, of_joined.add_(grad), *found


def _differentiable_gradients(
    dtype: torch.dtype, joined: torch.Tensor, parameters: list[torch.Tensor], grad: torch.Tensor
) -> Sequence[torch.Tensor]:
    inputs = [each.clone().requires_grad_() for each in (joined, *parameters)]
    crossed, linear = inputs[0], torch.nn.functional.linear
    for down, up, bias in _by_layer([each.to(dtype) for each in inputs[1:]]):
        crossed = torch.addcmul(
            crossed, inputs[0], linear(linear(crossed.to(dtype), down), up, bias)
        )
    return torch.autograd.grad(crossed, inputs, grad, create_graph=True)

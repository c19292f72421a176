"""DLRM's pairwise dot products on a CPU, without the copies that plain torch makes of them.

Rows go in chunks that stay in the processor's cache. Backward needs one product, not two, since the
gradient of a symmetric matrix can be made symmetric first.
"""

from typing import Any

import numpy as np
import torch

from .native import kernel

_CHUNK_BYTES = 1 << 20


def can_fuse(joined: Any) -> bool:
    """Tracers, compilers, autocast and function transforms need plain operators."""
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and type(joined) is torch.Tensor
        and (joined.is_cpu and joined.dtype == torch.float32 and joined.is_contiguous())
        and not (torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active())
        and torch.autograd.forward_ad._current_level < 0
    )


def plain(joined: torch.Tensor, pairs: torch.Tensor, vectors: int, dim: int) -> torch.Tensor:
    stacked = joined.view(-1, vectors, dim)
    products = torch.bmm(stacked, stacked.transpose(1, 2)).flatten(1)
    return torch.cat([joined[:, :dim], products.index_select(1, pairs)], dim=1)


def _chunks(stacked: torch.Tensor) -> tuple[int, torch.Tensor]:
    rows, vectors, dim = stacked.shape
    size = max(1, torch.get_num_threads() * _CHUNK_BYTES // (4 * vectors * (vectors + dim)))
    return size, stacked.new_empty(min(size, rows), vectors, vectors)


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joined: torch.Tensor, vectors: int, dim: int) -> torch.Tensor:
        ctx.save_for_backward(joined)
        ctx.sizes, stacked = (vectors, dim), joined.detach().view(-1, vectors, dim)
        result = stacked.new_empty(len(stacked), dim + vectors * (vectors - 1) // 2)
        size, scratch = _chunks(stacked)
        for part, target in zip(stacked.split(size), result.split(size), strict=True):
            products = torch.bmm(part, part.transpose(1, 2), out=scratch[: len(part)])
            _pack(part.numpy(), products.numpy(), target.numpy())
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (joined,), (vectors, dim) = ctx.saved_tensors, ctx.sizes
        if torch.is_grad_enabled():  # create_graph=True
            first, second = torch.triu_indices(vectors, vectors, offset=1)
            again = plain(joined, first * vectors + second, vectors, dim)
            return torch.autograd.grad(again, joined, grad, create_graph=True)[0], None, None
        stacked, grad = joined.detach().view(-1, vectors, dim), grad.detach().contiguous()
        result, (size, scratch) = torch.empty_like(stacked), _chunks(stacked)
        for part, mine, target in zip(
            *(t.split(size) for t in (stacked, grad, result)), strict=True
        ):
            _unpack(mine.numpy(), (symmetric := scratch[: len(part)]).numpy())
            torch.bmm(symmetric, part, out=target)
        result[:, 0] += grad[:, :dim]
        return result.view_as(joined), None, None


@kernel
def _pack(stacked: Any, products: Any, result: Any) -> None:
    rows, vectors, dim = stacked.shape
    for row in range(rows):
        for d in range(dim):
            result[row, d] = stacked[row, 0, d]
        at = np.uint64(dim)
        for first in range(np.uint64(vectors)):
            for second in range(first + np.uint64(1), np.uint64(vectors)):
                result[row, at] = products[row, first, second]
                at += np.uint64(1)


@kernel
def _unpack(grad: Any, symmetric: Any) -> None:
    rows, vectors, _ = symmetric.shape
    for row in range(rows):
        at = np.uint64(grad.shape[1] - vectors * (vectors - 1) // 2)
        for first in range(np.uint64(vectors)):
            symmetric[row, first, first] = 0
            for second in range(first + np.uint64(1), np.uint64(vectors)):
                symmetric[row, first, second] = symmetric[row, second, first] = grad[row, at]
                at += np.uint64(1)

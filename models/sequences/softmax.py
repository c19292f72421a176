"""The denominator of a sampled softmax, which is most of a step's work."""

from typing import Any

import torch

from ..dense.product import product

_LEFT_OUT = -1e9
"""Finite, so that a query with no negative left gets a loss of 0, and no NaN."""


def find_among(negatives: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the places of the ids that are negatives too, and their places among those."""
    ascending, order = negatives.sort()
    if not len(negatives):
        return order, order
    places = torch.searchsorted(ascending, ids).clamp(max=len(negatives) - 1)
    (hits,) = (ascending[places] == ids).nonzero().T
    return hits, order[places[hits]]


def log_sum_of_negatives(
    queries: torch.Tensor,
    negatives: torch.Tensor,
    corrections: torch.Tensor,
    left_out: tuple[torch.Tensor, torch.Tensor],
) -> torch.Tensor:
    """Return each query's log Σ exp(score + correction), without the (query, negative) pairs."""
    if not (len(queries) and len(negatives)):  # both must still get a gradient
        return queries.sum(1) * 0 + negatives.sum() * 0 + _LEFT_OUT
    sums: torch.Tensor = _LogSum.apply(queries, negatives, corrections, *left_out)
    return sums


def scores_of(left: torch.Tensor, right: torch.Tensor, bias: Any = None) -> torch.Tensor:
    """Return `left @ right + bias`, with no gradient and no autocast."""
    if left.is_cpu:
        return product(left.detach(), right.detach(), bias)
    with torch.autocast(left.device.type, enabled=False):
        return left @ right if bias is None else torch.addmm(bias, left, right)


class _LogSum(torch.autograd.Function):
    """It makes one matrix of queries by negatives, where torch's operators would make five."""

    @staticmethod
    def forward(ctx: Any, queries: Any, negatives: Any, corrections: Any, *left_out: Any) -> Any:
        terms = scores_of(queries, negatives.T, corrections)
        terms[left_out] = _LEFT_OUT
        highest = terms.amax(1, keepdim=True)
        totals = terms.sub_(highest).exp_().sum(1)
        ctx.save_for_backward(queries, negatives, terms, totals)
        return totals.log() + highest.squeeze(1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        queries, negatives, terms, totals = ctx.saved_tensors
        factors = (grad / totals)[:, None]
        of_queries = scores_of(terms, negatives).mul_(factors)
        return of_queries, scores_of(terms.T, queries * factors), None, None, None

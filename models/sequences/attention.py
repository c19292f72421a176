"""Causal attention over sequences that lie one after the other, with no padding.

`qkv` has the shape (tokens, 3, heads, width). `bias[head, n]` is added to the score of the token
that is n places back. On a CPU, one thread does a whole sequence, so the threads change no bit.
"""

from typing import Any

import numpy as np
import torch
from torch import nn

from ...common.jit import has_jit, inline, run, summing_kernel, take_turn, threads_for
from ..dense.eligibility import are_plain
from .batch import owners


def attend(qkv: torch.Tensor, bias: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Return each token's mix of values, shaped (tokens, heads * width)."""
    if qkv.is_cpu and are_plain(qkv, bias) and has_jit() and bias.dtype == torch.float32:
        mixed: torch.Tensor = _JaggedAttention.apply(qkv.float(), bias, lengths.long())
        return mixed.flatten(1)
    # Elsewhere this one operator is padded, on the right, where no real token looks.
    longest = int(lengths.max()) if len(lengths) else 0
    sequence, starts = owners(lengths, len(qkv)), lengths.cumsum(0) - lengths
    places = sequence * longest + torch.arange(len(qkv), device=qkv.device) - starts[sequence]
    padded = qkv.new_zeros(len(lengths) * longest, *qkv.shape[1:]).index_copy(0, places, qkv)
    mixed = attend_padded(padded.unflatten(0, (len(lengths), longest)), bias)
    return mixed.flatten(0, 1).index_select(0, places)


def attend_padded(qkv: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """The same in torch's own operators, for `qkv` of the shape (sequences, length, 3, ...)."""
    places = torch.arange(qkv.shape[1], device=qkv.device)
    back = places[:, None] - places
    mask = bias[:, back.clamp(min=0)].masked_fill(back < 0, -torch.inf)
    queries, keys, values = qkv.permute(2, 0, 3, 1, 4).unbind()
    mixed = nn.functional.scaled_dot_product_attention(queries, keys, values, mask.to(qkv.dtype))
    return mixed.transpose(1, 2).flatten(2)


class _JaggedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: torch.Tensor, bias: torch.Tensor, lengths: torch.Tensor) -> Any:
        sizes, (tokens, _, heads, width) = lengths.numpy(), qkv.shape
        # The kernels check no bounds.
        if sizes.sum() != tokens or ((sizes < 0) | (sizes > bias.shape[1])).any():
            raise ValueError(f"The lengths must be 0 to {bias.shape[1]}, and add up to {tokens}.")
        pairs = np.concatenate([[0], (sizes * (sizes + 1) // 2).cumsum()])
        ctx.layout = np.argsort(-sizes), np.concatenate([[0], sizes.cumsum()]), pairs
        ctx.threads = threads_for(4 * int(pairs[-1]) * heads * width)
        shares, mixed = qkv.new_empty(heads, pairs[-1]), qkv.new_empty(tokens, heads, width)
        arrays = (each.detach().numpy() for each in (qkv, bias, shares, mixed))
        run(_forward, ctx.threads, *ctx.layout, *arrays)
        ctx.save_for_backward(qkv, shares)
        ctx.bias_shape = bias.shape
        return mixed

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        qkv, shares = ctx.saved_tensors
        of_qkv, of_bias = torch.zeros_like(qkv), qkv.new_zeros(len(ctx.layout[0]), *ctx.bias_shape)
        arrays = (each.detach().numpy() for each in (qkv, shares, grad.contiguous()))
        run(_backward, ctx.threads, *ctx.layout, *arrays, of_qkv.numpy(), of_bias.numpy())
        return of_qkv, of_bias.sum(0), None


@inline
def _dot(left: Any, right: Any) -> Any:
    total = np.float32(0)
    for at in range(len(left)):
        total += left[at] * right[at]
    return total


@inline
def _add(target: Any, factor: Any, source: Any) -> None:
    for at in range(len(target)):
        target[at] += factor * source[at]


@summing_kernel
def _forward(
    counter: Any, order: Any, offsets: Any, pairs: Any, qkv: Any, bias: Any, shares: Any, mixed: Any
) -> None:
    """`shares` gets each token's softmax over the tokens up to it, as a triangle a sequence."""
    scale = np.float32(qkv.shape[3] ** -0.5)
    while True:
        turn = take_turn(counter)
        if turn >= len(order):
            break
        first, end = offsets[order[turn]], offsets[order[turn] + 1]
        for head in range(qkv.shape[2]):
            start = pairs[order[turn]]
            for token in range(first, end):
                own, start = shares[head, start:], start + token - first + 1
                count, highest, total = token - first + 1, np.float32(-np.inf), np.float32(0)
                for back in range(count):
                    score = _dot(qkv[token, 0, head], qkv[token - back, 1, head])
                    own[back] = scale * score + bias[head, back]
                    highest = max(highest, own[back])
                for back in range(count):
                    own[back] = np.exp(own[back] - highest)
                    total += own[back]
                mixed[token, head] = 0
                for back in range(count):
                    own[back] /= total
                    _add(mixed[token, head], own[back], qkv[token - back, 2, head])


@summing_kernel
def _backward(
    counter: Any, order: Any, offsets: Any, pairs: Any, qkv: Any, shares: Any, grad: Any,
    of_qkv: Any, of_bias: Any,
) -> None:  # fmt: skip
    scale, of_shares = np.float32(qkv.shape[3] ** -0.5), np.empty(of_bias.shape[2], np.float32)
    while True:
        turn = take_turn(counter)
        if turn >= len(order):
            break
        first, end = offsets[order[turn]], offsets[order[turn] + 1]
        for head in range(qkv.shape[2]):
            start = pairs[order[turn]]
            for token in range(first, end):
                own, start = shares[head, start:], start + token - first + 1
                count, mean = token - first + 1, np.float32(0)
                for back in range(count):
                    of_shares[back] = _dot(grad[token, head], qkv[token - back, 2, head])
                    mean += own[back] * of_shares[back]
                for back in range(count):
                    other, of_score = token - back, own[back] * (of_shares[back] - mean)
                    of_bias[order[turn], head, back] += of_score
                    _add(of_qkv[token, 0, head], scale * of_score, qkv[other, 1, head])
                    _add(of_qkv[other, 1, head], scale * of_score, qkv[token, 0, head])
                    _add(of_qkv[other, 2, head], own[back], grad[token, head])

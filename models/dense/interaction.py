"""DLRM's pairwise dot products on a CPU, without joining the vectors first.

A row's vectors are gathered in the processor's cache. Backward writes each gradient to its vector's
place, and needs one product since the matrix is symmetric.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...common.buffers import empty, take_over
from ...common.jit import floats, inline, kernel, prefetch, run, take_turn, threads_for
from ..compat.autograd import release_saved_tensors, with_memory
from ..simd import WIDTH, load, multiply_add, repeat, scratch, store, total

_CHUNK, _ROWS_AHEAD = 64, 2
_FOUR_SUMS_FIT = torch.backends.cpu.get_cpu_capability() == "AVX512"
"""Whether four sums fit in the registers. Either way they are added in the same order."""


class VectorLayout(NamedTuple):
    """Where the vectors are in some contiguous tensors, which they fill together."""

    rows: int
    dim: int
    places: Sequence[tuple[int, int, int]]
    """For each vector: its tensor, its first float there, and the floats from row to row."""


def interact_in_torch(
    joined: torch.Tensor, pairs: torch.Tensor, vectors: int, dim: int
) -> torch.Tensor:
    """Return the first vector and the dot products of `pairs`, from torch's own operators."""
    stacked = joined.view(-1, vectors, dim)
    products = torch.bmm(stacked, stacked.transpose(1, 2)).flatten(1)
    return torch.cat([joined[:, :dim], products.index_select(1, pairs)], dim=1)


def pairs_of(vectors: int) -> torch.Tensor:
    """Return the index of each pair in the flattened matrix of all dot products."""
    first, second = torch.triu_indices(vectors, vectors, offset=1, device="cpu")
    return first * vectors + second


def _addresses(layout: VectorLayout, tensors: Sequence[torch.Tensor]) -> np.ndarray:
    starts = [tensor.data_ptr() for tensor in tensors]
    return np.array([(starts[at] + 4 * first, step) for at, first, step in layout.places], np.int64)


class FusedDotInteraction(torch.autograd.Function):
    """Computes `interact_in_torch` with the kernels below."""

    @staticmethod
    def forward(ctx: Any, layout: VectorLayout, *sources: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*sources)
        ctx.layout, (rows, dim, places) = layout, layout
        assert sum(source.numel() for source in sources) == rows * dim * len(places)
        result = sources[0].new_empty(rows, dim + len(places) * (len(places) - 1) // 2)
        threads = threads_for(rows * dim * len(places))
        run(_forward, threads, _addresses(layout, sources), dim, result.numpy())
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        layout, sources = ctx.layout, [source.contiguous() for source in ctx.saved_tensors]
        if torch.is_grad_enabled():  # create_graph=True
            return None, *differentiable_gradients(layout, sources, grad)
        # The embeddings are a step's largest tensor. If no one else has them, their gradient takes
        # their place: the kernel gathers a row before it writes that row.
        release_saved_tensors(ctx)
        owned = take_over(sources)
        grads = [s if is_own else empty(s.shape) for s, is_own in zip(sources, owned, strict=True)]
        addresses = _addresses(layout, sources), _addresses(layout, grads)
        threads = threads_for(layout.rows * layout.dim * len(layout.places))
        values = with_memory(grad).detach().contiguous().numpy()
        run(_backward, threads, *addresses, layout.dim, values, _FOUR_SUMS_FIT)
        return None, *grads


def differentiable_gradients(
    layout: VectorLayout, sources: list[torch.Tensor], grad: torch.Tensor
) -> Sequence[torch.Tensor]:
    """Return the sources' gradients from torch's operators, so that they have gradients too."""
    rows, dim, places = layout
    pairs = pairs_of(len(places)).to(grad.device)
    flat = [source.view(-1).clone().requires_grad_() for source in sources]
    parts = [flat[at].as_strided((rows, dim), (step, 1), first) for at, first, step in places]
    again = interact_in_torch(torch.cat(parts, dim=1), pairs, len(places), dim)
    grads = torch.autograd.grad(again, flat, grad, create_graph=True)
    return [each.view_as(source) for each, source in zip(grads, sources, strict=True)]


@inline
def _copy(source: int, target: int, count: int) -> None:
    whole = count // WIDTH * WIDTH
    for first in range(0, whole, WIDTH):
        store(target, first, load(source, first))
    rest, place = floats(source, whole, count - whole), floats(target, whole, count - whole)
    for d in range(count - whole):
        place[d] = rest[d]


@inline
def _gather(places: Any, row: int, dim: int, target: int, padded: int) -> None:
    for vector in range(len(places)):
        address, step = places[vector, 0], places[vector, 1]
        prefetch(address, (row + _ROWS_AHEAD) * step, dim)
        _copy(address + 4 * row * step, target + 4 * vector * padded, dim)


@kernel
def _forward(counter: Any, places: Any, dim: int, result: Any) -> None:
    vectors, padded = len(places), (dim + WIDTH - 1) // WIDTH * WIDTH
    memory, gathered = scratch(vectors * padded)
    while True:
        start = take_turn(counter) * _CHUNK
        if start >= len(result):
            break
        for row in range(start, min(start + _CHUNK, len(result))):
            _gather(places, row, dim, gathered, padded)
            target = np.int64(result.ctypes.data) + 4 * row * result.shape[1]
            _copy(gathered, target, dim)
            for part in range(0, padded, WIDTH):
                dots, at = floats(target, dim, result.shape[1] - dim), np.uint64(0)
                for first in range(vectors):
                    left, zero = load(gathered, first * padded + part), repeat(np.float32(-0.0))
                    for second in range(first + 1, vectors):
                        dot = total(
                            multiply_add(left, load(gathered, second * padded + part), zero)
                        )
                        dots[at] = dots[at] + dot if part else dot
                        at += np.uint64(1)
    memory[0] = 0  # keeps it alive while `gathered` points into it


@kernel
def _backward(counter: Any, places: Any, targets: Any, dim: int, grad: Any, in_fours: bool) -> None:
    vectors, padded = len(places), (dim + WIDTH - 1) // WIDTH * WIDTH
    blocked = (vectors + 3) // 4 * 4
    memory, gathered = scratch((vectors + blocked) * padded)
    sums, factors = gathered + 4 * vectors * padded, np.zeros((vectors, blocked), np.float32)
    while True:
        start = take_turn(counter) * _CHUNK
        if start >= len(grad):
            break
        for row in range(start, min(start + _CHUNK, len(grad))):
            _gather(places, row, dim, gathered, padded)
            at = np.uint64(dim)
            for first in range(np.uint64(vectors)):
                for second in range(first + np.uint64(1), np.uint64(vectors)):
                    factors[first, second] = factors[second, first] = grad[row, at]
                    at += np.uint64(1)
            for part in range(0, padded, WIDTH):
                columns, results = gathered + 4 * part, sums + 4 * part
                if in_fours:
                    for block in range(0, blocked, 4):
                        _four_sums(factors, block, columns, padded, results)
                else:
                    for vector in range(vectors):
                        _one_sum(factors, vector, columns, padded, results)
            of_dense = floats(sums, 0, dim)
            for d in range(dim):
                of_dense[d] += grad[row, d]
            for vector in range(vectors):
                address, step = targets[vector, 0], targets[vector, 1]
                prefetch(address, (row + _ROWS_AHEAD) * step, dim)
                _copy(sums + 4 * vector * padded, address + 4 * row * step, dim)
    memory[0] = 0  # keeps it alive while `gathered` points into it


@inline
def _one_sum(factors: Any, vector: int, gathered: int, padded: int, sums: int) -> None:
    result = repeat(np.float32(0))
    for other in range(len(factors)):
        factor = repeat(factors[vector, other])
        result = multiply_add(factor, load(gathered, other * padded), result)
    store(sums, vector * padded, result)


@inline
def _four_sums(factors: Any, block: int, gathered: int, padded: int, sums: int) -> None:
    """Four vectors' gradients at once share each load, and keep the multipliers busy."""
    a = b = c = d = repeat(np.float32(0))
    for other in range(len(factors)):
        vector = load(gathered, other * padded)
        mine = floats(np.int64(factors.ctypes.data), other * factors.shape[1] + block, 4)
        a, b = multiply_add(repeat(mine[0]), vector, a), multiply_add(repeat(mine[1]), vector, b)
        c, d = multiply_add(repeat(mine[2]), vector, c), multiply_add(repeat(mine[3]), vector, d)
    store(sums, block * padded, a)
    store(sums, (block + 1) * padded, b)
    store(sums, (block + 2) * padded, c)
    store(sums, (block + 3) * padded, d)

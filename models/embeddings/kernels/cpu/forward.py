"""The pooled lookup, and its gradient for per-id weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .....common.buffers import empty
from .....common.jit import (
    floats,
    halves,
    inline,
    kernel,
    prefetch,
    prefetch_bytes,
    run,
    take_turn,
    threads_for,
)
from ....simd import WIDTH, add, load, load_bfloat16, repeat, store
from ...bfloat16 import widen
from ...config import DTYPES
from ..layout import BAGS, FIRST_BAG, OUTPUT, TABLE, Bags

_AHEAD = 48
"""How many ids ahead a row is asked for, to hide the latency of memory."""
_CHUNK = 512


def addresses(tensors: Sequence[torch.Tensor]) -> np.ndarray:
    """Return each table's address, width and bytes per value. The caller keeps them alive."""
    assert all(t.is_cpu and t.dtype in DTYPES and t.is_contiguous() for t in tensors)
    facts = [(t.data_ptr(), t.shape[1], t.itemsize) for t in tensors]
    return np.array(facts, np.int64).reshape(-1, 3)


def lookup(
    bags: Bags,
    slots: np.ndarray,
    scales: np.ndarray,
    weights: Sequence[torch.Tensor],
    output: torch.Tensor | None = None,
) -> torch.Tensor:
    """Pool the bags, in chunks that the threads share out."""
    output = empty(bags.output_shape) if output is None else output
    arguments = bags.features, bags.offsets, slots, scales, addresses(weights)
    threads = threads_for(bags.work + output.numel())
    run(_lookup, threads, *arguments, output.data_ptr(), bags.stride)
    return output


@inline
def _pool_in_registers(
    table: int, size: int, dim: int, slots: Any, start: int, stop: int, end: int, target: int
) -> None:
    """Sum a bag with no scales. Each caller passes a constant `size`, which is compiled in."""
    for part in range(0, dim, WIDTH):
        vector = repeat(np.float32(0))
        for position in range(start, stop):
            coming = slots[min(position + _AHEAD, end - 1)] * dim + part
            prefetch_bytes(table + size * coming, size * WIDTH)
            first = slots[position] * dim + part
            vector = add(vector, load(table, first) if size == 4 else load_bfloat16(table, first))
        store(target, part, vector)


@kernel
def _lookup(
    counter: Any, features: Any, offsets: Any, slots: Any, scales: Any, tables: Any,
    output: int, stride: int,
) -> None:  # fmt: skip
    # A thread stays with one feature, whose hot rows then stay in its cache, if there are enough.
    per_chunk = _CHUNK * (4 if len(features) >= 16 else 1)
    chunks = (features[:, BAGS].max() + per_chunk - 1) // per_chunk if len(features) else 0
    while True:
        turn = take_turn(counter)
        if turn >= len(features) * chunks:
            break
        feature, chunk = features[turn // chunks], turn % chunks
        table, dim, size = tables[feature[TABLE]]
        first, column = feature[FIRST_BAG], feature[OUTPUT]
        end = offsets[first + feature[BAGS]]
        for bag in range(chunk * per_chunk, min((chunk + 1) * per_chunk, feature[BAGS])):
            start, stop = offsets[first + bag], offsets[first + bag + 1]
            target = output + 4 * (column + bag * stride)
            if stop - start < 4:  # a long bag hides its store by itself
                prefetch(target, 4 * stride, dim)
            if dim % WIDTH == 0 and not len(scales):  # the same sums as below
                if size == 4:
                    _pool_in_registers(table, 4, dim, slots, start, stop, end, target)
                else:
                    _pool_in_registers(table, 2, dim, slots, start, stop, end, target)
                continue
            total = floats(target, 0, dim)
            for d in range(dim):
                total[d] = 0
            for position in range(start, stop):
                if position + _AHEAD < end:
                    prefetch_bytes(table + size * dim * slots[position + _AHEAD], size * dim)
                scale = scales[position] if len(scales) else np.float32(1)
                if size == 4:
                    row = floats(table, slots[position] * dim, dim)
                    for d in range(dim):
                        total[d] += scale * row[d]
                else:
                    narrow_row = halves(table, slots[position] * dim, dim)
                    for d in range(dim):
                        total[d] += scale * widen(narrow_row[d])


def per_id_weight_gradients(
    bags: Bags, slots: np.ndarray, weights: Sequence[torch.Tensor], grad: torch.Tensor
) -> np.ndarray:
    """Return the gradient of each id's factor: its row times its bag's gradient."""
    result = np.zeros(len(slots), np.float32)
    tables = addresses(weights)
    _per_id_weight_gradients(
        bags.features, bags.offsets, slots, tables, grad.data_ptr(), bags.stride, result
    )
    return result


@kernel
def _per_id_weight_gradients(
    features: Any, offsets: Any, slots: Any, tables: Any, grad: int, stride: int, result: Any
) -> None:
    for feature in features:
        (table, dim, size), first = tables[feature[TABLE]], feature[FIRST_BAG]
        for bag in range(feature[BAGS]):
            of_bag = floats(grad, feature[OUTPUT] + bag * stride, dim)
            for position in range(offsets[first + bag], offsets[first + bag + 1]):
                row, dot = floats(table, slots[position] * dim, dim), np.float32(0)
                narrow_row = halves(table, slots[position] * dim, dim)
                for d in range(dim):
                    dot += (row[d] if size == 4 else widen(narrow_row[d])) * of_bag[d]
                result[position] += dot

"""The fused update: sum each row's gradient and apply the optimizer, in one pass."""

from collections.abc import Sequence
from typing import Any

import numba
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
from ....simd import WIDTH, add, load, multiply_add, repeat, store
from ....simd import total as sum_of_lanes
from ...bfloat16 import RoundingKey, key_of_row, narrow, noise_of, widen
from ...optimizers import TableOptimizer
from ..sort import SortedSegments
from .forward import addresses

_SGD, _ADAGRAD, _ROWWISE_ADAGRAD, _ADAM, _SC_ADAGRAD, _STORE = range(6)
_KINDS = {
    "sgd": _SGD, "adagrad": _ADAGRAD, "rowwise_adagrad": _ROWWISE_ADAGRAD, "adam": _ADAM,
    "sc_adagrad": _SC_ADAGRAD,
}  # fmt: skip
"""The branch of `_apply` for each of `UPDATE_RULES`. `_STORE` keeps the gradient instead."""
_ROWS_AHEAD, _ENTRIES_AHEAD = 16, 24
_CHUNK = 2048


def update(
    segments: SortedSegments,
    slots: np.ndarray,
    scales: np.ndarray,
    grad: torch.Tensor,
    weights: Sequence[torch.Tensor],
    states: Sequence[torch.Tensor],
    optimizer: TableOptimizer,
    steps: Sequence[int],
    rounding: Sequence[RoundingKey] = (),
) -> None:
    """Update the rows of all tables in one launch."""
    shared = optimizer.eps, optimizer.weight_decay, *(1 - beta for beta in optimizer.betas)
    rates = np.array([(optimizer.step_size(step), *shared) for step in steps], np.float32)
    keys = np.zeros((len(weights), 4), np.int64)
    for table, key in enumerate(rounding):
        keys[table] = key.seed, steps[table], *key.shard
    _launch(segments, slots, scales, grad, weights, states, _KINDS[optimizer.name], rates, keys)


def row_gradients(
    segments: SortedSegments, scales: np.ndarray, grad: torch.Tensor, dims: Sequence[int]
) -> list[torch.Tensor]:
    """Run the update kernel with new tensors as its tables, and store each sum there."""
    sums = [empty((count, dim)) for count, dim in zip(segments.counts, dims, strict=True)]
    rates, keys = np.zeros((len(dims), 5), np.float32), np.zeros((len(dims), 4), np.int64)
    _launch(segments, segments.numbers(), scales, grad, sums, sums, _STORE, rates, keys)
    return sums


def _launch(
    segments: SortedSegments, slots: np.ndarray, scales: np.ndarray, grad: torch.Tensor,
    weights: Sequence[torch.Tensor], states: Sequence[torch.Tensor], kind: int, rates: np.ndarray,
    keys: np.ndarray,
) -> None:  # fmt: skip
    ((grad_address, _, _),) = addresses([grad])
    tables = addresses(weights)
    assert len(segments.positions) == len(segments.sources) or not len(scales)
    run(
        _update, threads_for(int(np.diff(segments.first_entry) @ tables[:, 1])),
        segments.first_entry, segments.first_segment, segments.counts, segments.rows, segments.ends,
        segments.positions, segments.sources, slots, scales, grad_address, tables,
        addresses(states), kind, rates, keys,
    )  # fmt: skip


@numba.njit(fastmath={"reassoc"}, error_model="numpy")  # lets the sum use vector lanes
def _sum_of_squares(address: int, dim: int) -> Any:
    values, total = floats(address, 0, dim), np.float32(0)
    for d in range(dim):
        total += values[d] * values[d]
    return total


@inline
def _rowwise_adagrad_in_registers(row: int, state: Any, total: int, dim: int, rates: Any) -> None:
    """The usual case of `_apply`, on addresses: no weight decay, and a width of whole vectors."""
    squares = repeat(np.float32(0))
    for column in range(0, dim, WIDTH):
        squares = multiply_add(load(total, column), load(total, column), squares)
    state[0] += sum_of_lanes(squares) / np.float32(dim)
    step = repeat(-rates[0] / (np.sqrt(state[0]) + rates[1]))
    for column in range(0, dim, WIDTH):
        store(row, column, multiply_add(step, load(total, column), load(row, column)))


@inline
def _apply(kind: int, row: Any, state: Any, total: Any, rates: Any) -> None:
    """Update one row and its state from its summed gradient, `total`."""
    dim, lr, eps, decay = len(row), rates[0], rates[1], rates[2]
    if decay != 0:
        for d in range(dim):
            total[d] += decay * row[d]
    if kind == _STORE:
        for d in range(dim):
            row[d] = total[d]
    elif kind == _ADAGRAD:
        for d in range(dim):
            state[d] += total[d] * total[d]
            row[d] -= lr * total[d] / (np.sqrt(state[d]) + eps)
    elif kind == _SC_ADAGRAD:
        for d in range(dim):
            state[d] += total[d] * total[d]
            row[d] -= lr * total[d] / (state[d] + eps)
    elif kind == _ADAM:
        mean, square, mean_rate, square_rate = state[:dim], state[dim:], rates[3], rates[4]
        for d in range(dim):
            mean[d] += mean_rate * (total[d] - mean[d])
            square[d] += square_rate * (total[d] * total[d] - square[d])
            row[d] -= lr * mean[d] / (np.sqrt(square[d]) + eps)
    else:
        if kind == _ROWWISE_ADAGRAD:
            state[0] += _sum_of_squares(np.int64(total.ctypes.data), dim) / np.float32(dim)
            lr /= np.sqrt(state[0]) + eps
        for d in range(dim):
            row[d] -= lr * total[d]


@kernel
def _update(
    counter: Any, first: Any, first_segment: Any, counts: Any, rows: Any, ends: Any,
    positions: Any, sources: Any, slots: Any, scales: Any, grad: int, weights: Any, states: Any,
    kind: int, rates: Any, keys: Any,
) -> None:  # fmt: skip
    if not len(counts):
        return
    chunks = (counts.max() + _CHUNK - 1) // _CHUNK
    # A thread stays with one table, whose gradient then stays in its cache, if there are enough.
    chunks = 1 if len(counts) >= 16 else chunks
    scratch = np.empty(2 * weights[:, 1].max(), np.float32)
    sums = np.int64(scratch.ctypes.data)
    while True:
        turn = take_turn(counter)
        if turn >= len(counts) * chunks:
            break
        # Backwards, since the rows that the lookup has read last may still be in the cache.
        table, chunk = len(counts) - 1 - turn // chunks, turn % chunks
        weight, dim, size = weights[table]
        seed, step, first_id, id_stride = keys[table]
        state, width = states[table, 0], states[table, 1]
        begin = first_segment[table] + counts[table] * chunk // chunks
        end = first_segment[table] + counts[table] * (chunk + 1) // chunks
        entry = np.int64(ends[begin - 1]) if begin > first_segment[table] else first[table]
        total, last_entry = floats(sums, 0, dim), first[table + 1] - 1
        own_rates = floats(np.int64(rates.ctypes.data), table * rates.shape[1], rates.shape[1])
        is_usual = kind == _ROWWISE_ADAGRAD and own_rates[2] == 0 and dim % WIDTH == 0
        for at in range(begin, end):
            coming = slots[min(at + _ROWS_AHEAD, end - 1)]
            prefetch_bytes(weight + size * dim * coming, size * dim)
            prefetch(state, coming * width, width)
            if dim % WIDTH == 0 and not len(scales):  # the same sums, but in registers
                for column in range(0, dim, WIDTH):
                    vector = repeat(np.float32(0))
                    for each in range(entry, np.int64(ends[at])):
                        later = np.int64(sources[min(each + _ENTRIES_AHEAD, last_entry)])
                        prefetch(grad, later + column, WIDTH)
                        vector = add(vector, load(grad, np.int64(sources[each]) + column))
                    store(sums, column, vector)
                entry = np.int64(ends[at])
            else:
                for d in range(dim):
                    total[d] = 0
            while entry < ends[at]:
                prefetch(grad, np.int64(sources[min(entry + _ENTRIES_AHEAD, last_entry)]), dim)
                part = floats(grad, np.int64(sources[entry]), dim)
                scale = scales[positions[entry]] if len(scales) else np.float32(1)
                for d in range(dim):
                    total[d] += scale * part[d]
                entry += 1
            if slots[at] < 0:
                continue
            narrow_row = halves(weight, slots[at] * dim, dim)
            address = weight + 4 * dim * slots[at] if size == 4 else sums + 4 * dim
            row, own_state = floats(address, 0, dim), floats(state, slots[at] * width, width)
            if size == 2:
                for d in range(dim):
                    row[d] = widen(narrow_row[d])
            if is_usual:
                _rowwise_adagrad_in_registers(address, own_state, sums, dim, own_rates)
            else:
                _apply(kind, row, own_state, total, own_rates)
            if size == 2:
                key = key_of_row(seed, step, first_id + rows[at] * id_stride)
                for d in range(dim):
                    narrow_row[d] = narrow(row[d], noise_of(key, d))
    scratch[0] = 0  # keeps it alive while `total` points into it

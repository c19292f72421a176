"""The optimizers' arithmetic, on a tile of rows that may be of several tables.

A row of `tables` has eight int64: the width, the addresses of the weights and of the state, the
bits of the step size, whether the weights are bfloat16, and then what their rounding needs: the
key of the step, and the shard's number and total.
"""

import triton
import triton.language as tl

from .tiles import floats_at, halves_at, widen

STORE, NORM = "store", "norm"
"""Two more rules beside those of `UPDATE_RULES`. They keep the gradient, or its norm."""


@triton.jit
def is_served(
    key: tl.tensor, tables: tl.tensor, veto: tl.tensor, has_veto: tl.tensor,
    ROW_BITS: tl.constexpr, DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return whether this launch updates the key's row."""
    # In the shape of the keys, since the interpreter mistypes a scalar truth that is broadcast.
    has_row = (key >= 0) & (tl.load(veto + 0 * key, has_veto + 0 * key != 0, 0.0) == 0)
    return tl.load(tables + 8 * (key >> ROW_BITS), has_row, 0) == DIM


@triton.jit
def apply_rule(
    total: tl.tensor, at: tl.tensor, key: tl.tensor, is_active: tl.tensor, tables: tl.tensor,
    ids: tl.tensor, norms: tl.tensor, has_ids: tl.tensor, has_narrow: tl.tensor,
    eps: tl.tensor, decay: tl.tensor, mean_rate: tl.tensor, square_rate: tl.tensor,
    RULE: tl.constexpr, ROW_BITS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Update the active rows from their gradients, `total`. `at` is an entry of each."""
    index = key >> ROW_BITS
    table, slot = tables + 8 * index, key - (index << ROW_BITS)
    columns = tl.arange(0, BLOCK)[None, :]
    mask = is_active[:, None] & (columns < DIM)
    weights = tl.load(table + 1, is_active, 0)
    wide_rows = (floats_at(weights) + slot * DIM)[:, None] + columns
    if RULE == "norm":
        tl.store(norms + at, tl.sqrt(tl.sum(total * total, 1)), is_active)
    elif RULE == "store":
        tl.store(wide_rows, total, mask)
    else:
        is_narrow = tl.load(table + 4, is_active, 0) != 0
        narrow_rows = (halves_at(weights) + slot * DIM)[:, None] + columns
        is_wide = mask & (is_narrow == 0)[:, None]
        rows = tl.load(wide_rows, is_wide, 0.0)
        if has_narrow:
            halves = tl.load(narrow_rows, mask & is_narrow[:, None], 0)
            rows = tl.where(is_narrow[:, None], widen(halves), rows)
        if decay != 0:
            total += decay * rows
        step_size = tl.load(table + 3, is_active, 0).to(tl.int32).to(tl.float32, bitcast=True)
        states = floats_at(tl.load(table + 2, is_active, 0))
        if RULE == "rowwise_adagrad":
            square = tl.load(states + slot, is_active, 0.0) + tl.sum(total * total, 1) / DIM
            _store_after_all_have_read(states + slot, square, is_active)
            step_size /= tl.sqrt(square) + eps
        elif RULE == "adagrad" or RULE == "sc_adagrad":
            state = (states + slot * DIM)[:, None] + columns
            square = tl.load(state, mask, 0.0) + total * total
            _store_after_all_have_read(state, square, mask)
            total /= (tl.sqrt(square) if RULE == "adagrad" else square) + eps
        elif RULE == "adam":
            state = (states + slot * (2 * DIM))[:, None] + columns
            mean, square = tl.load(state, mask, 0.0), tl.load(state + DIM, mask, 0.0)
            mean += mean_rate * (total - mean)
            square += square_rate * (total * total - square)
            _store_after_all_have_read(state, mean, mask)
            tl.store(state + DIM, square, mask)
            total = mean / (tl.sqrt(square) + eps)
        else:
            tl.static_assert(RULE == "sgd", "rules.py lacks this optimizer")
        rows -= step_size[:, None] * total
        _store_after_all_have_read(wide_rows, rows, is_wide)
        if has_narrow:
            row = tl.where(has_ids != 0, tl.load(ids + at, is_narrow, 0), slot)
            id_ = tl.load(table + 6, is_narrow, 0) + row * tl.load(table + 7, is_narrow, 0)
            rounded = _round(rows, tl.load(table + 5, is_narrow, 0) ^ id_, columns)
            tl.store(narrow_rows, rounded, mask & is_narrow[:, None])


@triton.jit
def _store_after_all_have_read(places: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Several warps may load one value, and only one stores it. A slow one must not see that."""
    tl.debug_barrier()
    tl.store(places, values, mask)


@triton.jit
def _round(values: tl.tensor, key: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Do what `bfloat16.py` does on a CPU. See Note [Stochastic rounding]."""
    key = key.to(tl.uint64, bitcast=True)
    key = (key ^ (key >> 30)) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    key = (key ^ (key >> 27)) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    bits = ((key ^ (key >> 31)) >> 32).to(tl.uint32)[:, None]
    bits += columns.to(tl.uint32) * tl.full((), 0x9E3779B9, tl.uint32)
    bits = (bits ^ (bits >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
    bits = (bits ^ (bits >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
    halves = (values.to(tl.uint32, bitcast=True) + (bits >> 16)) >> 16
    return tl.where(values != values, 0x7FC0, halves).to(tl.uint16)

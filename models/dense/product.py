"""The matrix product of the dense layers on a CPU.

MKL leaves AVX-512 unused on AMD's processors. oneDNN does not, but torch gives it a copy of a
transposed operand, which every weight's gradient has. So there a small kernel does the product. It
sums each element in order, so the number of threads changes no bit.
"""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...common.jit import floats, has_jit, inline, kernel, prefetch, run, take_turn, threads_for
from ..simd import WIDTH, load, multiply_add, rectify, repeat, scratch, store

_TILE_ROWS = 6
"""A tile of this many rows and `WIDTH` columns fills 24 of the 32 vector registers."""
_MOST_JOB_ROWS, _JOBS_PER_THREAD = 174 * _TILE_ROWS, 4
_DEPTH_BY_ROWS, _DEPTH_BY_COLUMNS = 128, 64
"""How many terms of the sums are added at once, so that their operands stay in the first cache."""


@functools.cache
def _has_slow_blas() -> bool:
    """Detect AMD with MKL. A timing would make runs differ."""
    try:
        is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    except OSError:  # not Linux
        return False
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_amd and has_avx512 and torch.backends.mkl.is_available() and has_jit()


def product(
    left: torch.Tensor, right: torch.Tensor, bias: Any = None, relu: bool = False
) -> torch.Tensor:
    """Return `left @ right + bias`, or its ReLU. The operands may have any strides."""
    is_recorded = torch.is_grad_enabled()  # as with create_graph=True
    if (
        not left.dtype == right.dtype == torch.float32
        or is_recorded
        or not (torch.backends.mkldnn.enabled and _has_slow_blas() and left.numel())
    ):
        with torch.autocast("cpu", enabled=False):  # a backward may run inside one
            result = left @ right if bias is None else torch.addmm(bias, left, right)
        return result.relu_() if relu else result
    (rows, depth), columns = left.shape, right.shape[1]
    # The kernel works on addresses.
    if len(right) != depth or (bias is not None and bias.shape != (columns,)):
        raise RuntimeError(f"Cannot multiply shapes {tuple(left.shape)} and {tuple(right.shape)}.")
    if bias is None and not relu and _used_share(columns) < 0.7 * _used_share(rows):
        return product(right.T, left.T).T.contiguous()
    result = left.new_empty(rows, columns)
    threads, panels = threads_for(rows * depth * columns // 8), -(-columns // WIDTH)
    blocks = max(-(-rows // _MOST_JOB_ROWS), -(-_JOBS_PER_THREAD * threads // max(panels, 1)))
    job_rows = -(-rows // (blocks * _TILE_ROWS)) * _TILE_ROWS
    first = np.zeros(panels * WIDTH, np.float32)
    if bias is not None:
        first[:columns] = bias.detach().numpy()
    operands = [(each.data_ptr(), *each.stride()) for each in (left, right)]
    run(_multiply, threads, *operands, depth, first, relu, job_rows, result.numpy())
    return result


def _used_share(columns: int) -> float:
    return columns / max(WIDTH, -(-columns // WIDTH) * WIDTH)


@kernel
def _multiply(
    counter: Any, left: Any, right: Any, depth: int, first: Any, relu: bool, job_rows: int,
    result: Any,
) -> None:  # fmt: skip
    """Each operand is its address and its two strides. A job is some rows of `WIDTH` columns."""
    (rows, columns), panels = result.shape, len(first) // WIDTH
    step = _DEPTH_BY_ROWS if left[2] == 1 else _DEPTH_BY_COLUMNS
    memory, panel = scratch((step + job_rows) * WIDTH)
    sums, ahead = panel + 4 * step * WIDTH, _lines_ahead(left, step)
    while True:
        turn = take_turn(counter)
        top, column = turn // max(panels, 1) * job_rows, turn % max(panels, 1) * WIDTH
        if top >= rows or not panels:
            break
        width, bottom = min(WIDTH, columns - column), min(top + job_rows, rows)
        for start in range(0, depth, step):
            terms = min(step, depth - start)
            _pack(right, start, terms, column, width, panel)
            for row in range(top, bottom, _TILE_ROWS):
                tile, height = sums + 4 * (row - top) * WIDTH, min(_TILE_ROWS, bottom - row)
                source, source_step = tile, WIDTH
                if not start:
                    source, source_step = np.int64(first.ctypes.data) + 4 * column, 0
                corner = left[0] + 4 * (row * left[1] + start * left[2])
                _add_terms(corner, left, height, panel, ahead[:terms], source, source_step, tile)
                if start + terms == depth:
                    target = np.int64(result.ctypes.data) + 4 * (row * columns + column)
                    _write(tile, height, width, relu, target, columns)
    memory[0] = 0  # keeps it alive while `panel` points into it


@inline
def _pack(right: Any, start: int, terms: int, column: int, width: int, panel: int) -> None:
    """Copy a part of the right operand to consecutive memory."""
    corner = right[0] + 4 * (start * right[1] + column * right[2])
    if right[2] == 1 and width == WIDTH:
        for term in range(terms):
            prefetch(corner, (term + terms) * right[1], WIDTH)
            store(panel, term * WIDTH, load(corner, term * right[1]))
    elif right[2] == 1:
        for term in range(terms):
            row, target = floats(corner, term * right[1], width), floats(panel, term * WIDTH, width)
            for at in range(width):
                target[at] = row[at]
    else:
        for at in range(width):
            for term in range(terms):
                value = floats(corner, term * right[1] + at * right[2], 1)[0]
                floats(panel, term * WIDTH + at, 1)[0] = value


@inline
def _lines_ahead(left: Any, terms: int) -> Any:
    """For each term, return a float of a later tile to prefetch, counted from a tile's corner."""
    ahead = np.empty(terms, np.int64)
    for term in range(terms):
        if left[2] == 1:
            ahead[term] = (_TILE_ROWS + term % _TILE_ROWS) * left[1] + term // 12 * 16
        else:
            ahead[term] = term * left[2] + 3 * _TILE_ROWS * left[1]
    return ahead


@kernel
def _add_terms(
    corner: int, left: Any, height: int, panel: int, ahead: Any, source: int, step: int, tile: int
) -> None:
    """A tile that is not full repeats its last row, so that it reads nothing past the operand."""
    a, b, c = load(source, 0), load(source, step), load(source, 2 * step)
    d, e, f = load(source, 3 * step), load(source, 4 * step), load(source, 5 * step)
    last, stride = height - 1, left[1]
    of_b, of_c, of_d = min(1, last) * stride, min(2, last) * stride, min(3, last) * stride
    of_e, of_f = min(4, last) * stride, min(5, last) * stride
    for term in range(len(ahead)):
        prefetch(corner, ahead[term], 1)
        vector, at = load(panel, term * WIDTH), corner + 4 * term * left[2]
        a = multiply_add(repeat(floats(at, 0, 1)[0]), vector, a)
        b = multiply_add(repeat(floats(at, of_b, 1)[0]), vector, b)
        c = multiply_add(repeat(floats(at, of_c, 1)[0]), vector, c)
        d = multiply_add(repeat(floats(at, of_d, 1)[0]), vector, d)
        e = multiply_add(repeat(floats(at, of_e, 1)[0]), vector, e)
        f = multiply_add(repeat(floats(at, of_f, 1)[0]), vector, f)
    store(tile, 0, a)
    store(tile, WIDTH, b)
    store(tile, 2 * WIDTH, c)
    store(tile, 3 * WIDTH, d)
    store(tile, 4 * WIDTH, e)
    store(tile, 5 * WIDTH, f)


@inline
def _write(tile: int, height: int, width: int, relu: bool, target: int, stride: int) -> None:
    for row in range(height):
        if width == WIDTH:
            vector = load(tile, row * WIDTH)
            store(target, row * stride, rectify(vector) if relu else vector)
            continue
        sums, place = floats(tile, row * WIDTH, width), floats(target, row * stride, width)
        for at in range(width):
            place[at] = 0 if relu and sums[at] < 0 else sums[at]

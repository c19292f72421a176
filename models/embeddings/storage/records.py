"""Reading and writing scattered rows of a file, without the GIL.

A record is a row's weights XOR its initial values, then its optimizer state. A hole in a sparse
file reads as zeros, and so as a row that has never been touched. Weights of bfloat16 are padded
to whole words of 4 bytes.

Rows that lie near each other form a *span*, which takes one system call. A memory map would be
faster only while its pages stay mapped, and then they count as resident. On a full disk it also
ends the process with a signal.
"""

from typing import Any

import numpy as np
import torch
from numba import carray, types

from ....common.jit import inline, kernel
from ..bfloat16 import as_array, as_bits
from .initial_values import InitialValues, draw_row

_int, _long = types.int32, types.int64
_pread = types.ExternalFunction("pread", _long(_int, _long, _long, _long))
_pwrite = types.ExternalFunction("pwrite", _long(_int, _long, _long, _long))
_preadv2 = types.ExternalFunction("preadv2", _long(_int, _long, _int, _long, _int))
_fadvise = types.ExternalFunction("posix_fadvise", _int(_int, _long, _long, _int))
_errno = types.ExternalFunction("__errno_location", types.CPointer(_int)())
_SAMPLE = 32
_MOST_GAP, _MOST_SPAN = 2048, 64 << 10
"""In bytes. Copying such a gap costs less than a call, and it never holds a whole page."""
_NOWAIT, _WILLNEED, _EINTR, _EIO = 8, 3, 4, 5  # Linux's numbers


def record_words(dim: int, dtype: torch.dtype, state_width: int) -> int:
    """Return the size of a record, in words of 4 bytes."""
    return -(-dim * dtype.itemsize // 4) + state_width


def encode(
    rows: np.ndarray, weight: torch.Tensor, state: torch.Tensor, initial: InitialValues
) -> np.ndarray:
    """Return the records of some rows."""
    dim, width = weight.shape[1], state.shape[1]
    records = np.zeros((len(rows), record_words(dim, weight.dtype, width)), np.uint32)
    bits = records.view(f"u{weight.itemsize}")[:, :dim]
    bits[:] = as_bits(as_array(weight))
    _toggle_initial(records.view(bits.dtype), dim, initial.recipe, rows)
    records[:, records.shape[1] - width :] = state.numpy().view(np.uint32)
    return records


def decode(
    rows: np.ndarray, records: np.ndarray, dim: int, dtype: torch.dtype, initial: InitialValues
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the weights and the state in some records, which are changed."""
    _toggle_initial(records.view(f"u{dtype.itemsize}"), dim, initial.recipe, rows)
    words = torch.from_numpy(records).view(torch.float32)
    return words.view(dtype)[:, :dim], words[:, record_words(dim, dtype, 0) :]


@kernel
def _toggle_initial(records: Any, dim: int, recipe: Any, rows: Any) -> None:
    initial = np.empty(dim, records.dtype)
    for k in range(len(rows)):
        draw_row(initial, recipe, rows[k])
        for d in range(dim):
            records[k, d] ^= initial[d]


@inline
def _new_buffer(weight: Any, state: Any) -> Any:
    """Return room for a span's records, as words."""
    words = (weight.shape[1] * weight.itemsize + 3) // 4 + state.shape[1]
    return np.zeros((max(1, _MOST_SPAN // (4 * words)), words), np.uint32)


@inline
def _parts(record: Any, weight: Any, state: Any) -> Any:
    """Return views of a record's weights and of its state."""
    return record.view(weight.dtype)[: weight.shape[1]], record[len(record) - state.shape[1] :]


@kernel
def _spans(rows: Any, most_rows: int, size: int) -> Any:
    """Return each span's first and last index in `rows`, its offset in the file and its bytes."""
    spans, count, first = np.empty((len(rows), 4), np.int64), 0, 0
    for k in range(len(rows)):
        following = rows[k + 1] if k + 1 < len(rows) else -1
        is_near = 0 <= (following - rows[k] - 1) * size <= _MOST_GAP
        if not is_near or following - rows[first] >= most_rows:
            spans[count] = first, k, rows[first] * size, (rows[k] - rows[first] + 1) * size
            count, first = count + 1, k + 1
    return spans[:count]


@inline
def _read_if_cached(file: Any, vector: Any, size: int, offset: int) -> bool:
    """`vector` is an iovec with the buffer's address."""
    vector[1] = size
    return _preadv2(file, np.int64(vector.ctypes.data), 1, offset, _NOWAIT) == size


@kernel
def _transfer(writes: bool, file: Any, address: int, size: int, offset: int) -> int:
    """Return 0, or the error's number."""
    while size:
        done = (
            _pwrite(file, address, size, offset) if writes else _pread(file, address, size, offset)
        )
        if done > 0:
            address, size, offset = address + done, size - done, offset + done
        elif done == 0:
            return _EIO  # someone has cut the file short
        elif carray(_errno(), 1)[0] != _EINTR:
            return carray(_errno(), 1)[0]
    return 0


@kernel
def read_rows(descriptor: int, recipe: Any, rows: Any, weight: Any, state: Any, at: Any) -> int:
    """Return 0, or the error's number. `weight` and `state` are given as bits."""
    buffer, file = _new_buffer(weight, state), np.int32(descriptor)
    spans = _spans(rows, len(buffer), 4 * buffer.shape[1])
    vector, waiting = np.array([np.int64(buffer.ctypes.data), 0]), np.ones(len(spans), np.bool_)
    # The first pass takes what the page cache has and asks for the rest, so that the disk works
    # on many rows at once.
    for may_wait in (False, True):
        for number in np.flatnonzero(waiting):
            first, last, offset, size = spans[number]
            if may_wait:
                error = _transfer(False, file, vector[0], size, offset)
                if error:
                    return error
            elif not _read_if_cached(file, vector, size, offset):
                _fadvise(file, offset, size, _WILLNEED)
                continue
            waiting[number] = False
            for k in range(first, last + 1):
                of_weight, of_state = _parts(buffer[rows[k] - rows[first]], weight, state)
                row = weight[at[k]]
                draw_row(row, recipe, rows[k])
                for d in range(len(row)):
                    row[d] ^= of_weight[d]
                for d in range(len(of_state)):
                    state[at[k], d] = of_state[d]
    return 0


@kernel
def write_rows(descriptor: int, recipe: Any, rows: Any, weight: Any, state: Any, at: Any) -> int:
    """The inverse of `read_rows`."""
    buffer, file = _new_buffer(weight, state), np.int32(descriptor)
    spans = _spans(rows, len(buffer), 4 * buffer.shape[1])
    # Writing part of a page reads it first. If a sample is not in the page cache, ask for all.
    vector, is_cold = np.array([np.int64(buffer.ctypes.data), 0]), False
    for _, _, offset, size in spans[::_SAMPLE]:
        is_cold |= not _read_if_cached(file, vector, size, offset)
    for _, _, offset, size in spans[: len(spans) * is_cold]:
        _fadvise(file, offset, size, _WILLNEED)
    for first, last, offset, size in spans:
        has_gaps = rows[last] - rows[first] > last - first
        error = _transfer(False, file, vector[0], size, offset) if has_gaps else 0
        for k in range(first, last + 1):
            of_weight, of_state = _parts(buffer[rows[k] - rows[first]], weight, state)
            row = weight[at[k]]
            draw_row(of_weight, recipe, rows[k])
            for d in range(len(row)):
                of_weight[d] ^= row[d]
            for d in range(len(of_state)):
                of_state[d] = state[at[k], d]
        error = error or _transfer(True, file, vector[0], size, offset)
        if error:
            return error
    vector[0] = buffer[0, 0] = 0  # keeps them alive through the last call
    return 0

"""A shard's rows in a checkpoint. They are written and read in blocks, so a table may be any size.

The file is a series of arrays in NumPy's `.npy` format. A growing table's starts with the three
columns of `Pending`. Then come four arrays for each block: the fields of `RowBlock`, with the
weights as unsigned integers. A disk table of fixed size is *sparse*: only its touched rows are
saved, and its seed and scale give the others. Any other table of fixed size has all its rows in
order, and its `ids` are left empty.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..bfloat16 import as_array, as_tensor
from ..shards import Shard
from .base import TableStorage
from .disk import DiskFile
from .growing.storage import GrowingStorage
from .growing.vocabulary import Pending
from .initial_values import InitialValues, default_scale
from .memory import MemoryStorage
from .records import decode

_BLOCK_BYTES = 8 << 20
_NONE = np.empty(0, np.int64)


class RowBlock(NamedTuple):
    """Some rows of a table. `ids` are the whole table's, and `last_steps` empty unless it grows."""

    ids: np.ndarray
    last_steps: np.ndarray
    weight: torch.Tensor
    state: torch.Tensor


def export_shard(storage: TableStorage, path: Path) -> dict[str, Any]:
    """Write the file, and return what is needed beside it to load it."""
    storage.flush()
    storage.open()
    backing = _backing_store(storage)
    with open(path, "wb") as file:
        for array in _arrays_of(backing, storage.shard):
            header = np.lib.format.header_data_from_array_1_0(array)
            np.lib.format.write_array_header_1_0(file, header)
            file.write(array.reshape(-1).view(np.uint8).data)  # np.save hides a failure's errno
        file.flush()
        os.fsync(file.fileno())
    scale = backing.initial.scale if isinstance(backing, DiskFile) else None
    seed, shard = storage.initial.seed, list(storage.shard)
    return {"file": path.name, "shard": shard, "steps": storage.steps, "seed": seed, "scale": scale}


def _backing_store(storage: TableStorage) -> GrowingStorage | MemoryStorage | DiskFile:
    backing = storage.backing_store()
    if not isinstance(backing, GrowingStorage | MemoryStorage | DiskFile):
        raise TypeError(
            f"A checkpoint has no format for table {storage.shape.name!r}, which is in a "
            f"{type(backing).__name__}. Use its state_dict()."
        )
    return backing


def _arrays_of(
    table: GrowingStorage | MemoryStorage | DiskFile, shard: Shard
) -> Iterator[np.ndarray]:
    blocks: Iterable[RowBlock]
    step = rows_per_block(table.shape.dim)
    if isinstance(table, GrowingStorage):
        yield from table.pending()
        all_ids = table.ids_by_row()
        parts = [all_ids[first : first + step] for first in range(0, len(all_ids), step)]
        blocks = (RowBlock(part, table.last_steps(part), *table.peek(part)) for part in parts)
    elif isinstance(table, DiskFile):
        touched = table.touched()
        blocks = (
            RowBlock(rows * shard.total + shard.number, _NONE, *rest) for rows, *rest in touched
        )
    else:
        pairs = zip(table.weight.split(step), table.state.split(step), strict=True)
        blocks = (RowBlock(_NONE, _NONE, weight, state) for weight, state in pairs)
    for ids, last_steps, weight, state in blocks:
        arrays = ids, last_steps, as_array(weight.cpu()), state.cpu().numpy()
        yield from map(np.ascontiguousarray, arrays)


def rows_per_block(dim: int) -> int:
    return max(1, _BLOCK_BYTES // (4 * dim))


def read_shard(path: Path, shard: Shard, grows: bool) -> Iterator[RowBlock | Pending]:
    """Yield the contents of a file that `export_shard` has written for `shard`."""
    with open(path, "rb") as file:
        if grows:
            yield Pending(*(np.load(file) for _ in Pending._fields))
        rows_so_far = 0
        while file.peek(1):
            ids, last_steps, weight, state = (np.load(file) for _ in RowBlock._fields)
            if len(ids) < len(weight):
                ids = (rows_so_far + np.arange(len(weight))) * shard.total + shard.number
            rows_so_far += len(weight)
            yield RowBlock(ids, last_steps, as_tensor(weight), torch.from_numpy(state))


def blocks_of(weight: torch.Tensor, state: torch.Tensor) -> Iterator[RowBlock]:
    """Yield a whole table's rows. Format version 1 saved a table in memory as two tensors."""
    for first in range(0, len(weight), step := rows_per_block(weight.shape[1])):
        part = slice(first, min(first + step, len(weight)))
        yield RowBlock(np.arange(part.start, part.stop), _NONE, weight[part], state[part])


def read_version_1(path: Path, rows: int, dim: int, width: int, seed: int) -> Iterator[RowBlock]:
    """Yield a disk table's touched rows. Format version 1 had each one's number and its record."""
    layout = np.dtype([("row", "<i8"), ("record", "<u4", (dim + width,))])
    initial = InitialValues(seed, default_scale(rows))
    with open(path, "rb") as file:
        while data := file.read(rows_per_block(dim + width) * layout.itemsize):
            ids, records = (np.frombuffer(data, layout)[name].copy() for name in ("row", "record"))
            yield RowBlock(ids, _NONE, *decode(ids, records, dim, torch.float32, initial))


def import_shard(
    storage: TableStorage,
    contents: Iterable[RowBlock | Pending],
    steps: int,
    seed: int | None,
    scale: float | None,
    state_width: int | None,
) -> None:
    """Replace a shard's rows with its own among `contents`, which may be of any sharding.

    Args:
        storage: The shard.
        contents: The saved rows.
        steps: The table's updates so far.
        seed: The saved seed, or None to keep the table's.
        scale: That of the rows that were not saved, or None if all were.
        state_width: If given, the saved optimizer state is replaced with that many zeros.
    """
    storage.close()
    table, shard = _backing_store(storage), storage.shard
    with table.rewritten(steps, seed, scale):
        for block in contents:
            if isinstance(block, Pending):
                assert isinstance(table, GrowingStorage)
                table.load_pending(block)
                continue
            ids, last_steps, weight, state = block
            if state_width is not None:
                state = torch.zeros(len(ids), state_width, dtype=torch.float32, device="cpu")
            if isinstance(table, GrowingStorage):
                table.load(ids, weight, state, last_steps)
            elif shard.total == 1:
                table.load(ids, weight, state)
            else:
                own = torch.from_numpy(shard.owns(ids, grows=False))
                table.load(ids[own.numpy()] // shard.total, weight[own], state[own])

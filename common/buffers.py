"""Memory for tables, and for a step's large tensors."""

import functools
import math
import mmap
import os
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch

HUGE_PAGE = 2 << 20
_SMALLEST, _LARGEST = 2 * HUGE_PAGE, 256 << 20
_spare: deque[np.ndarray] = deque(maxlen=4)
_to_keep: dict[int, tuple[np.ndarray, "weakref.ref[np.ndarray]"]] = {}
"""By address: the blocks in use that will become spare, and the array that their tensors share."""


def huge_pages(count: int) -> np.ndarray:
    """Return float32 zeros that are claimed at first touch, in huge pages if the system agrees."""
    if not (hasattr(mmap, "MAP_PRIVATE") and hasattr(mmap, "MAP_ANONYMOUS")):
        return np.zeros(count, np.float32)
    memory = mmap.mmap(-1, 4 * count, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE") and os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.float32)


def empty(shape: Sequence[int]) -> torch.Tensor:
    """Return float32 on the CPU. A large block is used again once its tensor is gone.

    malloc often gives such a block back after each step, and then faults on every page of the next.
    """
    count = math.prod(shape)
    if not _SMALLEST <= 4 * count <= _LARGEST:
        return torch.empty(tuple(shape), dtype=torch.float32, device="cpu")
    block = _take_spare(count)
    if block is None:
        _keep_the_heap()
        block = huge_pages(-(-4 * count // HUGE_PAGE) * HUGE_PAGE // 4)
    return _lend(block, shape)


def _lend(block: np.ndarray, shape: Sequence[int]) -> torch.Tensor:
    values = block[: math.prod(shape)].reshape(shape)
    result = torch.from_numpy(values)
    _to_keep[result.data_ptr()] = block, weakref.ref(values)
    weakref.finalize(values, _give_back, result.data_ptr()).atexit = False
    return result


def take_over(tensors: list[torch.Tensor]) -> list[bool]:
    """Return, for each contiguous tensor, whether this list is the last to have its memory.

    Such a tensor may be overwritten. Only a block from `empty` can be. The list's entries are
    replaced by equal ones with no graph.
    """
    return [_take_over(tensors, at) for at in range(len(tensors))]


def _take_over(tensors: list[torch.Tensor], at: int) -> bool:
    address, shape = tensors[at].data_ptr(), tensors[at].shape
    # Without its entry the block cannot become spare, and so go to another thread.
    if (entry := _to_keep.pop(address, None)) is None:
        return False
    block, shared = entry
    tensors[at] = torch.empty(0)
    if (values := shared()) is None:
        tensors[at] = _lend(block, shape)
        return True
    _to_keep[address] = entry
    tensors[at] = torch.from_numpy(values).view(-1)[: math.prod(shape)].view(shape)
    return False


@functools.cache
def _keep_the_heap() -> None:
    """Keep glibc from giving the dense step's smaller tensors back after each step.

    It keeps twice the largest block that it has freed, up to 32 MiB, and ours now bypass it.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def retire(tensor: torch.Tensor) -> None:
    """If `empty` made this tensor, let the system have its memory once it is gone."""
    _to_keep.pop(tensor.data_ptr(), None)


def _give_back(address: int) -> None:
    # On another thread this may run late, when `take_over` has already lent the block again.
    entry = _to_keep.get(address)
    if entry and entry[1]() is None and _to_keep.pop(address, None):
        _spare.append(entry[0])


def _take_spare(count: int) -> np.ndarray | None:
    """Remove and return a spare block that fits `count` floats, if there is one.

    It takes no lock, since the garbage collector may return a block at any moment.
    """
    for _ in range(len(_spare)):
        try:
            block = _spare.pop()
        except IndexError:
            break
        if count <= len(block) < 1.5 * count:
            return block
        _spare.appendleft(block)
    return None


def release_spare() -> None:
    """Give the spare blocks back to the system."""
    _spare.clear()

"""Noticing that a loader has overwritten a batch that is still in flight.

Shared memory alone proves nothing (a cycled batch, a constant), and NumPy writes leave no trace in
a tensor's version. So the values are compared, by sample.
"""

import bisect
import copy
import dataclasses
import itertools
import sys
import types
import weakref
import zlib
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch

from . import nests
from . import torchrec_adapter as torchrec

_SAMPLE = 1024


class _Mark:
    """Where a tensor lies and what it holds. It does not keep the tensor alive."""

    def __init__(self, path: nests.Path, tensor: torch.Tensor) -> None:
        self.path, self._tensor = path, weakref.ref(tensor)
        self.span = _span(tensor)
        self._version, self.digest = _version(tensor), _digest(tensor)

    def accept_changes(self) -> None:
        """What the model has done to its batch is not the loader's doing."""
        tensor = self._tensor()
        if tensor is not None and (self._version is None or self._version != tensor._version):
            self._version, self.digest = _version(tensor), _digest(tensor)

    def shares_values_with(self, other: "_Mark") -> bool:
        """Strided views can lie within each other and still have nothing in common."""
        mine, theirs = self._tensor(), other._tensor()
        if mine is None or theirs is None or not _Spans([other.span]).touch(self):
            return False
        if mine.is_contiguous() and theirs.is_contiguous():
            return True
        try:
            return bool(sys.modules["numpy"].shares_memory(mine.numpy(), theirs.numpy()))
        except (TypeError, RuntimeError):  # NumPy cannot view it
            return True

    def has_changed(self) -> bool:
        if (tensor := self._tensor()) is None:
            return False
        return _digest(tensor) != self.digest or (
            not tensor.is_cpu and _version(tensor) != self._version
        )


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()


class _Spans:
    def __init__(self, spans: Iterable[tuple[int, int]]) -> None:
        self._spans = sorted(spans)
        self._ends = list(itertools.accumulate((end for _, end in self._spans), max))

    def touch(self, mark: _Mark) -> bool:
        before = bisect.bisect_left(self._spans, (mark.span[1],))
        return bool(before) and self._ends[before - 1] > mark.span[0]


def _version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _digest(tensor: torch.Tensor) -> int:
    if not tensor.is_cpu:  # reading it would stall the host
        return 0
    try:
        values = tensor.numpy()
    except (TypeError, RuntimeError):  # it needs a gradient, or has a type that NumPy lacks
        values = tensor.detach().float().numpy()
    step = values.size // _SAMPLE | 1
    sample = values.reshape(-1)[::step].tobytes() if values.flags.c_contiguous else None
    return zlib.crc32(values.flat[::step].data if sample is None else sample)


def _tensors(batch: Any) -> list[tuple[nests.Path, torch.Tensor]]:
    found: list[tuple[nests.Path, Any]] = []
    for path, node in nests.walk(batch, torchrec.is_jagged):
        if torchrec.is_jagged(node):
            found += [(path, part) for part in torchrec.jagged_tensors(node)]
        elif type(node) is torch.Tensor:
            found.append((path, node))
    return [
        (path, t)
        for path, t in found
        if t.layout == torch.strided and not (t.is_nested or t.is_quantized) and t.numel()
    ]


class Buffers:
    """The memory of the last `depth` batches, which may all be in use."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self._recent: deque[tuple[int, list[_Mark]]] = deque(maxlen=depth)
        self.problem = ""

    def of_last(self, batches: int) -> "Buffers":
        rest = Buffers(self.depth)
        if batches:
            rest._recent.extend([entry for entry in self._recent if entry[1]][-batches:])
        return rest

    def _in_flight(self) -> Iterable[tuple[int, _Mark]]:
        return ((index, mark) for index, marks in self._recent for mark in marks)

    def narrow_to(self, batch: Any) -> None:
        """Forget the memory that the newest batch was only copied from."""
        if self._recent:
            tensors, marks = [tensor for _, tensor in _tensors(batch)], self._recent[-1][1]
            if not set(map(id, tensors)).issuperset(id(mark._tensor()) for mark in marks):
                marks[:] = filter(_Spans(map(_span, tensors)).touch, marks)

    def before_loading(self) -> None:
        for _, mark in self._in_flight():
            mark.accept_changes()

    def add(self, index: int, batch: Any) -> int:
        """Note a new batch, set `problem` if it took the place of another, and return a digest."""
        marks = [_Mark(path, tensor) for path, tensor in _tensors(batch)]
        spans = _Spans(mark.span for mark in marks)
        for earlier, old in self._in_flight():
            is_suspect = not self.problem and spans.touch(old) and old.has_changed()
            if is_suspect and any(map(old.shares_values_with, marks)):
                self.problem = (
                    f"The loader wrote batch {index} into the memory of batch {earlier} "
                    f"({nests.describe(old.path)}), which was still in flight, so that batch's "
                    "step may have seen wrong data. Yield new tensors (clone() or copy() a buffer "
                    f"that is reused), or use at least {self.depth + 1} buffers in turn."
                )
        self._recent.append((index, marks))
        return zlib.crc32(repr([mark.digest for mark in marks]).encode())


def with_own_containers(node: Any) -> Any:
    """Copy the containers of a batch, not its tensors: a loader may refill the same dict."""
    if type(node) in (dict, list) and nests.is_bulk(node):
        return copy.copy(node)
    if type(node) is dict:
        return {key: with_own_containers(item) for key, item in node.items()}
    if type(node) in (list, tuple):
        return type(node)(map(with_own_containers, node))
    is_record = dataclasses.is_dataclass(type(node)) or type(node) is types.SimpleNamespace
    return copy.copy(node) if is_record else node

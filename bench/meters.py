"""A meter is marked before the first measured step and after each, and gives a value a step."""

import ctypes
import itertools
import re
import time
from pathlib import Path
from typing import Any, Protocol

import torch

from embedline.models.kernels.memory import release_spare
from embedline.pipelines.gradients import local_part
from embedline.pipelines.sites import is_fused


def _process_bytes(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def memory_in_use(device: torch.device) -> int:
    """Return the process's resident bytes, and on a GPU also those of its tensors there."""
    return _process_bytes("VmRSS") + (torch.cuda.memory_allocated() if device.type == "cuda" else 0)


def dense_bytes(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Return what this rank keeps of the dense parameters, their gradients and optimizer state."""
    dense = [parameter for parameter in model.parameters() if not is_fused(parameter)]
    kept = (t for p in dense for t in (p, p.grad, *optimizer.state.get(p, {}).values()))
    return sum(local_part(tensor).nbytes for tensor in kept if isinstance(tensor, torch.Tensor))


class Meter(Protocol):
    def mark(self) -> None: ...

    def readings(self) -> list[float]: ...


class Clock:
    """Milliseconds. On a GPU it uses events, since a synchronisation would undo the overlap."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[Any] = []

    def mark(self) -> None:
        if self._on_gpu:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def readings(self) -> list[float]:
        if self._on_gpu:
            torch.cuda.synchronize()
            return [start.elapsed_time(end) for start, end in itertools.pairwise(self._marks)]
        return [(end - start) * 1000 for start, end in itertools.pairwise(self._marks)]


class PeakMemory:
    """The peak bytes of each step, above what was in use when the meter was made.

    That is the allocator's peak on a GPU, and the process's resident peak on a CPU.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._peaks: list[float] = []
        if not self._on_gpu:
            release_spare()  # else a run would reuse pages freed by the last one
            ctypes.CDLL(None).malloc_trim(0)
        self._reset()
        self._baseline = self._peak()

    def _peak(self) -> int:
        if self._on_gpu:
            return torch.cuda.max_memory_allocated()
        return _process_bytes("VmHWM")

    def _reset(self) -> None:
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")

    def mark(self) -> None:
        self._peaks.append(max(0, self._peak() - self._baseline))
        self._reset()

    def readings(self) -> list[float]:
        return self._peaks[1:]

"""The rates that set a step's floor: those of matrix products, and of reading memory."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.functional import linear

from .meters import Clock

_SMALLEST_BUFFER, _LARGEST_BUFFER = 8 << 20, 512 << 20


def measure(
    device: torch.device, group: dist.ProcessGroup, table_bytes: int, seconds: float
) -> dict[str, float]:
    """Return the best rates of all ranks together, while all of them work at once.

    Args:
        device: This rank's device.
        group: A gloo group of all ranks.
        table_bytes: The size of all tables. Small ones stay in a cache, and so may the buffer.
        seconds: How long to repeat each measurement.
    """

    def rate(work: Callable[[], object], amount: int) -> float:
        best, spent = math.inf, 0.0
        work()
        while spent <= seconds:
            dist.barrier(group)
            clock = Clock(device)
            clock.mark()
            work()
            clock.mark()
            slowest = torch.tensor(clock.readings()[0] / 1000, dtype=torch.float64)
            dist.all_reduce(slowest, dist.ReduceOp.MAX, group)
            best, spent = min(best, slowest.item()), spent + slowest.item()
        return group.size() * amount / best

    rows, width = (2048, 512) if device.type == "cpu" else (8192, 4096)
    values, weight = (torch.full((count, width), 0.5, device=device) for count in (rows, width))
    flops, operands = 2 * rows * width**2, [(values, weight)]
    if device.type == "cpu" and torch.backends.mkldnn.is_available():  # it may beat the BLAS
        operands.append((values.to_mkldnn(), weight.to_mkldnn()))
    rates = {"float32_flops": max(rate(partial(linear, *each), flops) for each in operands)}
    if device.type == "cpu" or torch.cuda.is_bf16_supported():
        with torch.autocast(device.type, torch.bfloat16):  # casts are no part of a floor
            product = partial(linear, values.bfloat16(), weight.bfloat16())
            rates["bfloat16_flops"] = rate(product, flops)
    size = min(max(table_bytes, _SMALLEST_BUFFER), _LARGEST_BUFFER) // group.size()
    buffer = torch.ones(size // 4, device=device)
    return {**rates, "bytes_per_second": rate(buffer.sum, buffer.nbytes)}

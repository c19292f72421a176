"""Running and timing whole trainings in this process, for `--quality` and `--published`."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from ...trainer import integration as trainer
from ..reporting.report import spread
from ..settings import Settings


def train(settings: Settings, **given: Any) -> Any:
    """Return the result of `embedline train` on the CPU, with these options."""
    given.update(seed=settings.seed, device="cpu", threads=torch.get_num_threads())
    with contextlib.redirect_stdout(sys.stderr):
        return trainer.run_on_ranks(trainer.train, trainer.by_task.fresh(given))


def in_turn(contenders: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            start = time.perf_counter()
            contenders[name]()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def speed_text(ours: list[float], theirs: list[float]) -> str:
    """Give the median and the range of the rounds' ratios."""
    ratios = sorted(peer / own for own, peer in zip(ours, theirs, strict=True))
    return spread([ratios[0], statistics.median(ratios), ratios[-1]])

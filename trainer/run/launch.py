"""Running a function on every rank: here, in processes that this one starts, or under torchrun."""

import contextlib
import datetime
import errno
import functools
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ...common import launcher
from ...common.launcher import RankInfo, process_group
from ..errors import UserError
from ..options.settings import Settings
from .mistakes import MISTAKES, describe_mistake, is_mistake

_Result = TypeVar("_Result")
Work = Callable[[Settings, "Rank"], Any]
_READING_TIMEOUT = datetime.timedelta(days=1)


@dataclass(frozen=True)
class Rank:
    """What the training run knows of this rank.

    Attributes:
        number: Its number among the ranks.
        count: The number of ranks.
        device: Its device.
        group: All ranks, on gloo, with the run's timeout. None if this rank needs no group.
        reading_group: The same with a long timeout, to wait in while the first rank reads data.
    """

    number: int
    count: int
    device: torch.device
    group: dist.ProcessGroup | None
    reading_group: dist.ProcessGroup | None = None

    def is_true_on_any(self, value: bool) -> bool:
        """Return whether any rank passes True. Every rank must call it."""
        if self.group is None:
            return value
        vote = torch.tensor([int(value)])
        dist.all_reduce(vote, dist.ReduceOp.MAX, self.group)
        return bool(vote)

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Add up all ranks' `values` in place. Every rank must call it."""
        if self.group is not None:
            dist.all_reduce(values, group=self.group)
        return values

    def wait_for_readers(self) -> None:
        """Wait, without the run's timeout, until all ranks have come here."""
        if self.reading_group is not None:
            dist.all_reduce(torch.zeros(1), group=self.reading_group)

    def run_on_first(self, work: Callable[[], _Result], *, has_timeout: bool = False) -> _Result:
        """Run `work` on the first rank, and give its result, or its mistake, to all.

        The run's timeout applies only with `has_timeout`.
        """
        if self.group is None:
            return work()
        outcome: list[Any] = [None, None]
        try:
            outcome[0] = work() if self.number == 0 else None
        except MISTAKES as error:
            outcome[1] = describe_mistake(error)
        dist.broadcast_object_list(outcome, 0, self.group if has_timeout else self.reading_group)
        if outcome[1] is not None:
            raise UserError(outcome[1])
        result: _Result = outcome[0]
        return result


def silence_warnings() -> None:
    """Keep the deprecation warnings and logs of torch and TorchRec out of the user's output."""
    warnings.filterwarnings("ignore", category=FutureWarning)
    for name in ("torch.fx", "torchrec"):
        logging.getLogger(name).setLevel(logging.ERROR)


def choose_device(name: str, local_rank: int = 0, local_ranks: int = 1) -> torch.device:
    """Return the device for `--device name`, and make it this process's current one."""
    gpus = 0 if name == "cpu" else process_group.usable_gpus()
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    if gpus < local_ranks:
        raise UserError(
            f"This run needs {local_ranks} GPU(s), and torch can use {gpus}. Pass --device cpu."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def run_on_ranks(work: Work, settings: Settings) -> Any:
    """Call `work` on every rank.

    Returns:
        The first rank's result. Under torchrun, the other ranks get None.
    """
    if launcher.under_torchrun():
        info = launcher.torchrun_rank()
        if settings.ranks not in (None, info.world_size):
            raise UserError(f"torchrun has started {info.world_size} ranks. Leave out --ranks.")
        with _joined(settings, info) as rank:
            result = work(settings, rank)
        return None if info.rank else result
    if settings.ranks and settings.ranks > 1:
        return _start_ranks(work, settings, settings.ranks)
    with _joined(settings, RankInfo(), dist.HashStore()) as rank:
        return work(settings, rank)


@contextlib.contextmanager
def _joined(settings: Settings, info: RankInfo, store: dist.Store | None = None) -> Iterator[Rank]:
    """Set this process up as a rank. Its process groups last as long as the scope."""
    silence_warnings()
    device = choose_device(settings.device, info.local_rank, info.local_world_size)
    if settings.threads or info.local_world_size > 1:
        process_group.set_threads(info, settings.threads)
    if info.world_size == 1 and not settings.wrap:
        yield Rank(0, 1, device, None)
        return
    process_group.init_process_group(info, device, store)
    try:
        reading_group = dist.new_group(backend="gloo", timeout=_READING_TIMEOUT)
        timeout = datetime.timedelta(seconds=settings.timeout) if settings.timeout else None
        group = dist.new_group(backend="gloo", timeout=timeout or _READING_TIMEOUT)
        yield Rank(info.rank, info.world_size, device, group, reading_group)
    finally:
        dist.destroy_process_group()


def _start_ranks(work: Work, settings: Settings, count: int) -> Any:
    if sys.platform != "linux":
        raise UserError(
            "--ranks needs Linux, where no rank can outlive this command. Start the ranks with "
            "torchrun, or leave it out."
        )
    job = launcher.Job(
        functools.partial(_run_rank, work, settings),
        _explain,
        launcher.StopPolicy.GRACEFUL,
        imports_main=True,  # a script that calls the command may have registered a head
    )
    with tempfile.TemporaryDirectory(prefix="embedline-") as folder:
        try:
            return launcher.launch(job, launcher.ranks_on_this_host(count, folder))[0]
        except launcher.RankCrashed as error:
            raise RuntimeError(str(error)) from None
        except launcher.RankDied as error:
            hint = " It may have run out of memory." if error.was_killed else ""
            raise UserError(f"{error}{hint}") from None
        except launcher.RankError as error:
            raise UserError(str(error)) from None


def _run_rank(work: Work, settings: Settings, info: RankInfo, scope: contextlib.ExitStack) -> Any:
    return work(settings, scope.enter_context(_joined(settings, info)))


def _explain(error: Exception, info: RankInfo) -> str | None:
    if is_mistake(error):
        return describe_mistake(error)
    disk_full = os.strerror(errno.ENOSPC)
    if isinstance(error, dist.DistError) and disk_full in str(error):  # it has no errno
        return f"{info.store_path}: {disk_full}."
    return None

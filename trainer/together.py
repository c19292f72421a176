"""Running the parts of a save or a load on all ranks, so that they all succeed or all raise."""

import errno
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException

from embedline.models import StorageError
from embedline.pipelines import PipelineError, ranks
from embedline.pipelines.peers import widest_group

from .folder import CheckpointError


class Together:
    def __init__(self, model: nn.Module, device: torch.device, failed: str) -> None:
        self.group, self._device = widest_group(model), device
        self.rank, self.size = (self.group.rank(), self.group.size()) if self.group else (0, 1)
        self.failed = failed
        """A message, with {} where the cause goes."""

    def gather(self, value: Any) -> list[Any]:
        return ranks.gather(value, self.group, self._device)

    def run(self, work: Callable[[], Any]) -> list[Any]:
        """Return each rank's result."""
        result, message = None, ""
        failure: BaseException | None = None
        try:
            result = work()
        except CheckpointError as error:
            failure, message = error, str(error)
        except (Exception, CheckpointException) as error:
            failure, message = error, self.failed.replace("{}", _cause(error))
        outcomes = self.gather((result, message))
        for rank, (_, theirs) in enumerate(outcomes):
            if theirs:
                raise CheckpointError(message or f"On rank {rank}: {theirs}") from failure
        return [result for result, _ in outcomes]


def _cause(error: BaseException) -> str:
    if isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    link: BaseException | None = error
    while link is not None and not isinstance(error, PipelineError | StorageError):
        if isinstance(link, OSError):  # torch.save hides it behind an error of its own
            is_full = link.errno in (errno.ENOSPC, errno.EDQUOT)
            return "the disk is full. Free some space" if is_full else str(link)
        link = link.__context__
    return str(error).rstrip(".") or type(error).__name__

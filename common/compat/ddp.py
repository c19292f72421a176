"""`DistributedDataParallel`: its parameters, its buckets, and when it averages gradients."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from . import torchrec

_BATCHES_TO_SETTLE = 3
"""From this batch on, a new DDP behaves like one that has run for long."""
_MOST_BYTES_ALONE = 4 << 20
"""Gradients that skip the all-reduce lie beside their bucket. So a large model does not skip it."""


def find_wrappers(model: nn.Module) -> list[Any]:
    """TorchRec's data-parallel tables have a DDP of their own, which is no submodule."""
    modules = [*model.modules(), *torchrec.lookups(model)]
    return [module for module in modules if isinstance(module, DistributedDataParallel)]


def process_groups(model: nn.Module) -> list[dist.ProcessGroup]:
    """Under DDP's `join()` the caller deals with uneven ranks, so those groups are left out."""
    return [ddp.process_group for ddp in find_wrappers(model) if not ddp._join_config.enable]


def _averages_nothing(ddp: Any) -> bool:
    """Whether its all-reduce changes no gradient, and only costs a hand-over to gloo's thread."""
    parameters = ddp._module_parameters
    return (
        ddp.process_group.size() == 1
        and all(parameter.is_cpu for parameter in parameters)
        and sum(parameter.nbytes for parameter in parameters) <= _MOST_BYTES_ALONE
        # A later all-reduce would expect each parameter that any skipped backward has used.
        and (ddp.static_graph or not ddp.find_unused_parameters)
        and not (ddp._join_config.enable or ddp._delay_all_reduce_params)
        and not ddp._get_ddp_logging_data().get("comm_hook")
    )


class NoSync:
    """`no_sync()` of several wrappers. It is entered when it is made."""

    def __init__(self, wrappers: Iterable[Any]) -> None:
        self._before = [(ddp, ddp.require_backward_grad_sync) for ddp in wrappers]
        for ddp, _ in self._before:
            vars(ddp)["require_backward_grad_sync"] = False  # Module.__setattr__ is slow

    def __enter__(self) -> None:
        pass

    def __exit__(self, *details: object) -> None:
        for ddp, value in self._before:
            vars(ddp)["require_backward_grad_sync"] = value


class DdpWrappers:
    """All DDP wrappers of a model."""

    def __init__(self, model: nn.Module) -> None:
        self._all = find_wrappers(model)
        self._batches_since_reset = _BATCHES_TO_SETTLE
        self._alone: list[Any] | None = None

    def parameters(self) -> list[torch.Tensor]:
        """Return the parameters whose gradients DDP averages."""
        return [parameter for ddp in self._all for parameter in ddp._module_parameters]

    def awaited_parameters(self) -> list[torch.Tensor]:
        """Return those that DDP waits for in backward, since it does not look for unused ones."""
        waiting = (ddp for ddp in self._all if not ddp.find_unused_parameters or ddp.static_graph)
        return [parameter for ddp in waiting for parameter in ddp._module_parameters]

    def reset_buckets(self) -> None:
        """Make the next sums those of a run that starts here. Every rank must call this.

        Over three ranks or more, a value's rounding depends on its place in a bucket, and DDP
        rearranges its buckets in its first steps. So they are put in the parameters' order until
        those steps are over.
        """
        self._batches_since_reset = 0
        for ddp in self._sensitive_to_order():
            ddp.reducer._reset_state()
            ddp.reducer._push_all_rebuilt_params()
            ddp.reducer._rebuild_buckets()

    def _sensitive_to_order(self) -> list[Any]:
        return [ddp for ddp in self._all if ddp.process_group.size() > 2]

    def count_batch(self) -> None:
        """Call it once for each training batch, before its first forward."""
        self._batches_since_reset += 1
        if self._batches_since_reset == _BATCHES_TO_SETTLE:
            for ddp in self._sensitive_to_order():
                ddp.reducer._reset_state()  # back to the order of backward, which overlaps better

    def no_sync(self) -> NoSync:
        """Enter and return the scope of a forward whose gradients a later backward averages."""
        return NoSync(filter(_can_skip, () if self._batches_since_reset == 1 else self._all))

    def sync_if_needed(self) -> NoSync:
        """Enter and return the scope of a forward whose backward leaves averaged gradients."""
        if self._alone is None:
            self._alone = list(filter(_averages_nothing, self._all))
        return NoSync([ddp for ddp in self._alone if _can_skip(ddp) and not ddp._comm_hooks])

    def no_backward(self) -> NoSync:
        """Enter and return the scope of a forward that no backward follows."""
        return NoSync(self._all)

    def average_gradients(self) -> None:
        """Average what `no_sync` has left, when no further backward comes."""
        for ddp in self._all:
            for parameter in ddp._module_parameters:
                if parameter.requires_grad:
                    _average(parameter, ddp.process_group)


def _can_skip(ddp: Any) -> bool:
    """A static graph is learned from a first backward that communicates."""
    return bool(not ddp.static_graph or ddp._static_graph_delay_allreduce_enqueued)


def _average(parameter: torch.Tensor, group: dist.ProcessGroup) -> None:
    users = torch.tensor([parameter.grad is not None], device=parameter.device).int()
    dist.all_reduce(users, group=group)
    if users.item():
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        dist.all_reduce(parameter.grad.div_(group.size()), group=group)

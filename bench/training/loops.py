"""The loops without a pipeline, against which each pipeline's loss is checked."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from ...common.patches import Intercept
from ...common.transfer import move
from ...pipelines.protocols import outermost_sharded_modules


def under_autocast(model: nn.Module, device: torch.device) -> Intercept:
    """Give a loop without such an option what our pipelines' `autocast` does: only the forward."""

    def call(forward: Any, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device.type, torch.bfloat16):
            return forward(*args, **kwargs)

    return Intercept(model, "forward", call)


class PlainLoop:
    """Copy, forward, backward and step, one after the other, behind a pipeline's `progress`."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, device: torch.device
    ) -> None:
        self._model, self._optimizer, self._device = model, optimizer, device

    def progress(self, batches: Iterator[Any]) -> Any:
        batch = move(next(batches), self._device)
        self._optimizer.zero_grad()
        return self._step(batch)

    def _step(self, batch: Any) -> Any:
        losses, output = self._model(batch)
        losses.sum(dim=0).backward()
        self._optimizer.step()
        return output


class StaleLoop(PlainLoop):
    """Looks the next batch up in the named modules before this batch's update, on one thread."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        device: torch.device,
        stale: Collection[str],
    ) -> None:
        super().__init__(model, optimizer, device)
        self._modules = [
            module for name, module in outermost_sharded_modules(model) if name in stale
        ]
        self._next: Any = None
        self._looked_up: dict[nn.Module, deque[Any]] = {}

    def progress(self, batches: Iterator[Any]) -> Any:
        batch = move(next(batches), self._device) if self._next is None else self._next
        self._next = move(next(batches, None), self._device)
        self._optimizer.zero_grad()
        ready, self._looked_up = self._looked_up, self._look_up(self._next)
        with contextlib.ExitStack() as patches:
            for module, results in ready.items():

                def hand_over(forward: Any, *args: Any, _ready: Any = results, **kw: Any) -> Any:
                    return _ready.popleft() if _ready else forward(*args, **kw)

                patches.enter_context(Intercept(module, "forward", hand_over))
            return self._step(batch)

    def _look_up(self, batch: Any) -> dict[nn.Module, deque[Any]]:
        """Learn the modules' arguments from a forward that leaves no trace, and call them."""
        results: dict[nn.Module, deque[Any]] = defaultdict(deque)
        if batch is None:
            return results
        calls = []
        with contextlib.ExitStack() as dry_run:
            devices = [self._device] if self._device.type == "cuda" else []
            dry_run.enter_context(torch.random.fork_rng(devices))
            dry_run.enter_context(torch.no_grad())
            for module in self._modules:
                dry_run.enter_context(
                    module.register_forward_pre_hook(lambda *c: calls.append(c), with_kwargs=True)
                )
            self._model(batch)
        for module, args, kwargs in calls:
            results[module].append(module(*args, **kwargs))
        return results

"""What the stages of one `progress` call work with."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from .context import TrainPipelineContext
from .modes import Modes
from .plan import Plan

if TYPE_CHECKING:
    from .runtime import Runtime


@dataclass(frozen=True)
class Options:
    """The constructor arguments that the engine acts on."""

    device: torch.device
    execute_all_batches: bool = True
    context_type: type[TrainPipelineContext] = TrainPipelineContext
    replica_sync_interval: int | None = 1
    strict: bool = False
    loader_thread: bool = True
    free_tensors: bool = True
    dynamic: bool = False


class Source:
    """An iterator, which is not asked again once it has ended."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.iterator = iterator
        self.ended = False
        self._state = self._attributes()

    def take(self) -> Any:
        """Return the next batch, or None if that ends the iterator."""
        if self.ended:
            return None
        try:
            return next(self.iterator)
        except StopIteration:
            self.ended = True
            return None
        finally:
            self._state = self._attributes()

    def was_restarted(self) -> bool:
        """Whether the iterator has changed since it was last asked. The loader must be idle.

        `iter(loader)` may rewind the same object, as it does with persistent workers.
        """
        now = self._attributes()
        return now.keys() != self._state.keys() or any(now[k] is not self._state[k] for k in now)

    def _attributes(self) -> dict[str, Any]:
        return dict(getattr(self.iterator, "__dict__", ()))


@dataclass(frozen=True)
class Step:
    """Jobs for worker threads take what they need from it, and do not keep it: it leads back to
    the pipeline, which could then never be collected."""

    runtime: "Runtime"
    source: Source
    plan: Plan
    modes: Modes
    training: bool
    number: int
    """How many training steps came before this one."""
    stale: bool
    """Whether the next batch is looked up before this one's update."""
    forward: Callable[[Any], Any]
    optimizer: torch.optim.Optimizer | None
    update: Callable[[], None]
    first: bool
    """No forward of this mode has been watched yet, so this one runs eagerly."""

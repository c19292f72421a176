"""The few collectives that the engine issues itself."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist


def new_lane_group(like: dist.ProcessGroup) -> dist.ProcessGroup:
    """Make a gloo group of all ranks for one thread: a group pairs collectives by their order."""
    backend: Any = like._get_backend(torch.device("cpu"))
    group: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=backend.options._timeout)
    return group


def destroy_lane_group(group: dist.ProcessGroup) -> None:
    # Destroying the default group destroys all others with it.
    if group in dist.distributed_c10d._world.pg_map:
        dist.destroy_process_group(group)


def gather(value: Any, group: dist.ProcessGroup | None, device: torch.device) -> list[Any]:
    """Return every rank's `value`, in rank order."""
    if group is None:
        return [value]
    values = [None] * group.size()
    on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with on_device, torch.inference_mode(False):
        dist.all_gather_object(values, value, group=group)
    return values


def all_agree(vote: bool, group: dist.ProcessGroup | None, device: torch.device) -> bool:
    if group is None:
        return vote
    with torch.inference_mode(False):  # gloo's own thread writes the result
        ballot = torch.tensor([int(vote)], device=device)
    dist.all_reduce(ballot, dist.ReduceOp.MIN, group=group)
    return bool(ballot.item())


def collectives_so_far(group: dist.ProcessGroup | None) -> list[int]:
    """Count the collectives issued on `group` and on the default group."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    groups: list[Any] = [each for each in (group, dist.group.WORLD) if each and each.size() > 1]
    return [each._get_sequence_number_for_group() for each in groups]


class BeforeShutdown:
    """Runs `finalize` when `destroy_process_group()` is called, while the groups still work.

    torch has no public hook for that, but 2.13 first finalizes what is in a private list.
    """

    def __init__(self, finalize: Callable[[], None]) -> None:
        self.finalize = finalize
        self._list: list[Any] = getattr(dist.distributed_c10d._world, "comms", [])
        self._list.append(self)

    def cancel(self) -> None:
        if self in self._list:
            self._list.remove(self)

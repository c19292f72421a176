"""Everything that the engine does with a device: streams, pinning and copies."""

from typing import Any

import torch

from . import nests


class Streams:
    """One device's streams. `api` is `torch.cuda`, or a stand-in for it."""

    def __init__(self, device: torch.device, api: Any) -> None:
        self._device = device
        self._api = api

    def new(self) -> Any:
        # High priority: a lane's short kernels should not queue behind the dense step's.
        return self._api.Stream(self._device, priority=-1)

    def current(self) -> Any:
        return self._api.current_stream(self._device)

    def use(self, stream: Any) -> Any:
        return self._api.stream(stream)

    def keep_alive(self, value: Any) -> None:
        """Keep the allocator from reusing `value`'s memory until the current stream is done."""
        stream = self.current()
        for _, node in nests.walk(value):
            if isinstance(node, torch.Tensor):
                if node.device.type == self._device.type:
                    node.record_stream(stream)
            elif nests.has_method(node, "record_stream"):
                # It may hold tensors that the walk cannot see. The walk still goes on, since
                # KeyedJaggedTensor's method leaves out the inverse indices.
                node.record_stream(stream)


def streams_of(device: torch.device) -> Streams | None:
    return Streams(device, torch.cuda) if device.type == "cuda" else None


def pin(batch: Any) -> Any:
    """Pin the host tensors of a batch: a copy from pageable memory would block the host."""

    def pins_itself(node: Any) -> bool:
        return nests.has_method(node, "pin_memory") and all(t.is_cpu for t in nests.tensors(node))

    return nests.transform(batch, pins_itself, lambda node: node.pin_memory())


def move(batch: Any, device: torch.device) -> Any:
    # Nothing waits for a copy to the host, so that one has to block.
    non_blocking = device.type != "cpu"
    return nests.transform(
        batch,
        lambda node: nests.has_method(node, "to"),
        lambda node: node.to(device=device, non_blocking=non_blocking),
    )

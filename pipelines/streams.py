"""Everything that the engine does with a device: streams, pinning and copies."""

from typing import Any

import torch

from . import nests


class Streams:
    """One device's streams. `api` is `torch.cuda`, or a stand-in for it."""

    def __init__(self, device: torch.device, api: Any) -> None:
        self._device = device
        self._api = api
        self._copies: Any = None

    def new(self) -> Any:
        # High priority: a lane's short kernels should not queue behind the dense step's.
        return self._api.Stream(self._device, priority=-1)

    def current(self) -> Any:
        return self._api.current_stream(self._device)

    def adopt_thread(self) -> None:
        """A new thread is on device 0, and leaving a stream would start a context there."""
        self._api.set_device(self._device)

    def use(self, stream: Any) -> Any:
        return self._api.stream(stream)

    def upload(self, batch: Any) -> Any:
        moved = move(pin(batch), self._device)
        self._copies = self.current().record_event()
        return moved

    def finish_copies(self) -> None:
        """Wait for the last upload, before the loader may refill a buffer that was pinned."""
        if self._copies is not None:
            self._copies.synchronize()

    def keep_alive(self, value: Any) -> None:
        """Keep the allocator from reusing `value`'s memory until the current stream is done."""
        stream = self.current()
        # An object's own method may reach tensors that a walk cannot see. It is not enough, since
        # KeyedJaggedTensor's leaves out the inverse indices.
        for _, node in nests.walk(value, _records_itself):
            if _records_itself(node):
                visible = list(nests.tensors(node))
                on_device = [t for t in visible if t.device.type == self._device.type]
                if on_device or not visible:
                    for each in {id(each): each for each in (node, *on_device)}.values():
                        each.record_stream(stream)


def _records_itself(node: Any) -> bool:
    return nests.has_method(node, "record_stream")


def streams_of(device: torch.device) -> Streams | None:
    return Streams(device, torch.cuda) if device.type == "cuda" else None


def pin(batch: Any) -> Any:
    """Pin the host tensors of a batch: a copy from pageable memory would block the host."""

    def pins_itself(node: Any) -> bool:
        if isinstance(node, torch.Tensor):
            return node.is_cpu
        return nests.has_method(node, "pin_memory") and all(
            tensor.is_cpu and not _is_expanded(tensor) for tensor in nests.tensors(node)
        )

    def pinned(node: Any) -> Any:
        return (node.contiguous() if _is_expanded(node) else node).pin_memory()

    return nests.transform(batch, pins_itself, pinned)


def _is_expanded(node: Any) -> bool:
    """`pin_memory` keeps strides, and cannot write a tensor whose elements overlap."""
    return isinstance(node, torch.Tensor) and node.layout == torch.strided and 0 in node.stride()


def move(batch: Any, device: torch.device) -> Any:
    # Nothing waits for a copy to the host, so that one has to block.
    non_blocking = device.type != "cpu"
    return nests.transform(
        batch,
        lambda node: nests.has_method(node, "to"),
        lambda node: node.to(device=device, non_blocking=non_blocking),
    )

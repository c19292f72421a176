"""The batch that our models take."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Batch:
    """It has the fields and methods of TorchRec's `Batch`, so TorchRec's models take it too."""

    dense_features: torch.Tensor
    """Floats, shaped (rows, dense features)."""
    sparse_features: Any
    """A `KeyedJaggedTensor` or `KeyedIds` with a bag of ids for each feature and row."""
    labels: torch.Tensor
    """One for each row, or shaped (rows, tasks)."""

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Batch":
        return Batch(*(part.to(device, non_blocking=non_blocking) for part in self._parts()))

    def pin_memory(self) -> "Batch":
        return Batch(*(part.pin_memory() for part in self._parts()))

    def record_stream(self, stream: Any) -> None:
        for part in self._parts():
            part.record_stream(stream)

    def _parts(self) -> tuple[Any, ...]:
        return self.dense_features, self.sparse_features, self.labels

"""The batch of SASRec and the two-tower model."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ...common import transfer
from ..embeddings.keyed import KeyedIds

HISTORY, TARGET, NEGATIVE = FEATURES = "history", "target", "negative"


@dataclass
class SequenceBatch:
    """Some users' histories, with the items to predict from them.

    Attributes:
        ids: A `KeyedIds` or `KeyedJaggedTensor` with the keys "history" and "target", which have a
            bag for each sequence. `NegativeSampler` adds "negative", which all sequences share.
            TorchRec's collection needs the second type.
        weights: For each sequence, the factor of each of its targets in the loss.
        seed: Decides the negatives. Give each step its own, and all ranks the same.
        corrections: What is added to each negative's score. `NegativeSampler` sets it.

    Example:
        Two sequences for SASRec. In each, a target follows the history's item at its place.

        >>> values, lengths = torch.tensor([1, 2, 7, 2, 3, 8]), torch.tensor([2, 1, 2, 1])
        >>> ids = KeyedIds(["history", "target"], values, lengths=lengths)
        >>> SequenceBatch(ids, weights=torch.full((2,), 1 / 3), seed=0)
    """

    ids: Any
    weights: torch.Tensor
    seed: int = 0
    corrections: torch.Tensor | None = None

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "SequenceBatch":
        """Copy the batch to a device.

        Args:
            device: Where the tensors go.
            non_blocking: As in `torch.Tensor.to`.

        Returns:
            A new batch. Tensors that are on `device` already are shared with this one.
        """
        parts = {name: part for name, part in vars(self).items() if hasattr(part, "to")}
        moved = {name: part.to(device, non_blocking=non_blocking) for name, part in parts.items()}
        return replace(self, **moved)

    def record_stream(self, stream: Any) -> None:
        """Keep the allocator from reusing the batch's memory while a stream may read it.

        Args:
            stream: The CUDA stream that uses the batch.
        """
        transfer.record_stream(list(vars(self).values()), stream, self.weights.device.type)


Bags = tuple[torch.Tensor, torch.Tensor]
"""One key's ids, and the length of each of its bags."""


def bags_by_key(ids: Any) -> dict[str, Bags]:
    values, lengths = ids.values().split(ids.length_per_key()), ids.lengths().long()
    by_key = zip(values, lengths.split(ids.stride_per_key()), strict=True)
    return dict(zip(ids.keys(), by_key, strict=True))


def keyed(bags: dict[str, Bags], like: Any) -> Any:
    """Bundle the bags in the type of `like`."""
    values, lengths = zip(*bags.values(), strict=True)
    strides, keys, ids = [len(each) for each in lengths], list(bags), torch.cat(values)
    if isinstance(like, KeyedIds):
        return KeyedIds(keys, ids, lengths=torch.cat(lengths), stride_per_key=strides)
    # TorchRec's collection wants as many bags for each key, so the others get empty ones.
    padded = [torch.nn.functional.pad(each, (0, max(strides) - len(each))) for each in lengths]
    return type(like)(keys, ids, lengths=torch.cat(padded).to(like.lengths().dtype))


def owners(lengths: torch.Tensor, count: int) -> torch.Tensor:
    """Return the bag of each of `count` ids."""
    return torch.repeat_interleave(lengths.long(), output_size=count)


def spans(starts: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Return the numbers from each start on, as many as its length, one span after the other."""
    shifts = torch.repeat_interleave(starts - lengths.cumsum(0) + lengths, lengths)
    return shifts + torch.arange(len(shifts), device=shifts.device)

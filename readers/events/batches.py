"""A rank's batches of histories. They follow from the seed, the epoch and the batch's number."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ...models import KeyedIds, SequenceBatch
from .histories import Events

FORMAT_VERSION = 1
_HISTORY_SHARE = 0.3
"""For retrieval. A small share is a strong dropout of the history."""
_DAMPING = 0.3
"""For retrieval, a target weighs n ** -_DAMPING if its sequence has n. Metrics count users."""


class EventBatches:
    """A loader of one rank's `SequenceBatch`es, in a new order in each epoch.

    A long history is cut into sequences, so all events are trained on. A user with one event gives
    none. Each `iter()` gives the rest of the present epoch. All ranks get equally many batches. The
    weights make the ranks' mean loss a mean over all their targets.

    Args:
        events: The histories to train on.
        batch_size: The most sequences in a batch.
        task: With "next-item", each event is the target of those before it, as `SASRec` needs. With
            "retrieval", a random 30% of a sequence are its history and the others its targets.
        max_length: The most items in a history for "next-item", or in a sequence for "retrieval".
        seed: The seed of the order, and of the batches' negatives.
        rank: This process's rank.
        ranks: The number of ranks that share the sequences.

    Attributes:
        sequences: The number of sequences that all ranks together get in an epoch.
        rows: The number of their targets.

    Raises:
        ValueError: An argument is out of range.

    Example:
        >>> known, test = events.split(1)
        >>> train = EventBatches(known, 256, task="next-item")
    """

    def __init__(
        self,
        events: Events,
        batch_size: int,
        *,
        task: str = "next-item",
        max_length: int = 50,
        seed: int = 0,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        if task not in ("next-item", "retrieval"):
            raise ValueError(f"task is 'next-item' or 'retrieval', not {task!r}.")
        if min(batch_size, max_length) < 1 or seed < 0 or not 0 <= rank < ranks:
            raise ValueError(
                "batch_size and max_length must be 1 or more, seed 0 or more, and rank from 0 to "
                "below ranks."
            )
        self._events, self._is_ordered, self._max_length = events, task == "next-item", max_length
        self._seed, self._rank, self._ranks = seed, rank, ranks
        lengths = events.lengths
        pieces = -(-(lengths - self._is_ordered).clip(0) // max_length)
        self._pieces = np.minimum(pieces, lengths if self._is_ordered else lengths // 2)
        self._ends = self._pieces.cumsum()
        self.sequences = int(self._pieces.sum())
        self.rows = int(self._targets(self._spans(np.arange(self.sequences))[2]).sum())
        self._count = math.ceil(self.sequences / (batch_size * ranks))
        self._epoch = self._next = 0

    def __len__(self) -> int:
        """Return the number of this rank's batches in a whole epoch."""
        return self._count

    def state_dict(self) -> dict[str, Any]:
        """Record the loader's position.

        Returns:
            The epoch and the next batch, with what identifies the loader and its data.
        """
        position = {"epoch": self._epoch, "batch": self._next}
        return {"format_version": FORMAT_VERSION, **position, "of": self._identity()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a recorded position.

        Args:
            state: The result of `state_dict()`. If it was taken between two epochs, it may come
                from a loader with other options or data.

        Raises:
            ValueError: The state is from the middle of an epoch, and of other data or options. Or
                its format is newer than this release.
        """
        if state["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"The loader's state has format version {state['format_version']}, and this "
                f"Embedline reads up to {FORMAT_VERSION}. Upgrade Embedline."
            )
        if state["batch"] and list(state["of"]) != self._identity():
            raise ValueError(
                "This state is from a loader with other events, sizes, seed or rank. Make the "
                "loader as it was."
            )
        self._epoch, self._next = state["epoch"], state["batch"]

    def _identity(self) -> list[Any]:
        sizes = self.sequences, self.rows, self._count, self._max_length, self._is_ordered
        return [self._events.checksum, *sizes, self._seed, self._rank, self._ranks]

    def __iter__(self) -> Iterator[SequenceBatch]:
        """Return an iterator over the rest of the present epoch."""
        return self._batches(self._epoch, self._next)

    def _batches(self, epoch: int, start: int) -> Iterator[SequenceBatch]:
        order = np.random.default_rng([self._seed, epoch]).permutation(self.sequences)
        for number in range(start, self._count):
            low, high = (self.sequences * at // self._count for at in (number, number + 1))
            batch = self._batch(
                order[low:high], np.random.default_rng([self._seed, epoch, number, 1])
            )
            self._epoch, self._next = epoch, number + 1
            yield batch
        self._epoch, self._next = epoch + 1, 0

    def _spans(self, sequences: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each sequence's user, its first event and its number of events."""
        users = self._ends.searchsorted(sequences, "right")
        from_end, lengths = self._ends[users] - 1 - sequences, self._events.lengths[users]
        if self._is_ordered:  # a sequence's first event is the last target of the one before
            end = lengths - from_end * self._max_length
            first = (end - self._max_length - 1).clip(0)
        else:
            end, first = (lengths - lengths * (from_end + n) // self._pieces[users] for n in (0, 1))
        return users, first, end - first

    def _targets(self, lengths: np.ndarray) -> np.ndarray:
        if self._is_ordered:
            return lengths - 1
        targets: np.ndarray = lengths - np.rint(_HISTORY_SHARE * lengths).astype(np.int64).clip(1)
        return targets

    def _batch(self, sequences: np.ndarray, random: np.random.Generator) -> SequenceBatch:
        """Return this rank's part of a step's sequences."""
        seed, mine = int(random.integers(2**62)), slice(self._rank, None, self._ranks)
        users, first, lengths = self._spans(sequences)
        targets = self._targets(lengths)
        weights = targets ** -(0.0 if self._is_ordered else _DAMPING)
        weights *= self._ranks / (weights * targets).sum()
        # Drawn for all ranks, so that a step is the same on any number of them.
        seeds = random.integers(2**62, size=len(sequences))[mine]
        lengths, targets = lengths[mine], targets[mine]
        items = self._events.read(users[mine], first[mine], lengths)
        owners = np.arange(len(lengths)).repeat(lengths)
        places = np.arange(len(items)) - (lengths.cumsum() - lengths)[owners]
        is_target = places >= (lengths - targets)[owners]
        if self._is_ordered:
            is_history = places < targets[owners]
        else:
            is_history, items = ~is_target, items[_shuffled(owners, seeds[owners] + places)]
        values = np.concatenate([items[is_history], items[is_target]])
        sizes = np.concatenate([np.bincount(owners[is_history], minlength=len(lengths)), targets])
        ids = KeyedIds(
            ["history", "target"], torch.from_numpy(values), lengths=torch.from_numpy(sizes)
        )
        return SequenceBatch(ids, torch.tensor(weights[mine], dtype=torch.float32), seed)


def _shuffled(owners: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return an order that shuffles each owner's places, by a hash of each place's seed."""
    bits = seeds.astype(np.uint64)
    for _ in range(2):
        bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return ((owners << 32) | (bits >> np.uint64(32)).astype(np.int64)).argsort(kind="stable")

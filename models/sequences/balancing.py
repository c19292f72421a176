"""Evening out the tokens among ranks, so that none waits for the one with the long sequences."""

import heapq
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from .batch import HISTORY, NEGATIVE, TARGET, SequenceBatch, bags_by_key, keyed


def balance_tokens(batch: SequenceBatch, group: Any = None) -> SequenceBatch:
    """Trade sequences with the other ranks, until all have about as many ids. All must call it.

    A sequence keeps its weight. So the step's gradient stays the same, up to the order of its sums
    and the draws of dropout. That needs the same negatives on all ranks, which rules out in-batch
    ones.

    Args:
        batch: This rank's batch. It does not change.
        group: A gloo group of all ranks. A stage with `communicates=True` is given one.

    Returns:
        This rank's new batch. On one rank, that is `batch`.

    Example:
        >>> CustomStage("balance", balance_tokens, reads="batch", writes="batch", communicates=True)
    """
    if not dist.is_initialized() or (ranks := dist.get_world_size(group)) == 1:
        return batch
    # In NumPy, since each of torch's operators would pass the GIL to the step's thread and back.
    rank, device, bags = dist.get_rank(group), batch.weights.device, bags_by_key(batch.ids)
    ids, lengths = ([bags[key][at].cpu().numpy() for key in (HISTORY, TARGET)] for at in (0, 1))
    lengths = [each[: len(batch.weights)] for each in lengths]  # `keyed` may have added a bag
    # A row for each sequence: its two lengths and its weight. float64 holds all three exactly.
    own = np.stack([*lengths, batch.weights.double().cpu().numpy()], 1)
    counts = _exchange(np.full(ranks, len(own)), [1] * ranks, [1] * ranks, group)
    facts = _exchange(np.tile(own, (ranks, 1)), [len(own)] * ranks, counts.tolist(), group)
    sizes, sources = facts[:, :2].sum(1).astype(np.int64), np.arange(ranks).repeat(counts)
    takers = _assign(sizes, ranks)
    is_sent, is_received = sources == rank, takers == rank

    def ids_by_rank(is_chosen: np.ndarray, of_rank: np.ndarray) -> list[int]:
        return [*map(int, np.bincount(of_rank[is_chosen], sizes[is_chosen], ranks))]

    # A sequence travels whole: its history, and then its targets.
    owners = np.tile(np.arange(len(own)), 2).repeat(np.concatenate(lengths))
    sent = np.concatenate(ids)[np.lexsort((owners, takers[is_sent][owners]))]
    received = _exchange(
        sent, ids_by_rank(is_sent, takers), ids_by_rank(is_received, sources), group
    )

    new_lengths = facts[is_received, :2].astype(np.int64)
    parts = np.tile([0, 1], len(new_lengths)).repeat(new_lengths.ravel())
    for at, key in enumerate((HISTORY, TARGET)):
        values, counted = (
            torch.from_numpy(received[parts == at]),
            torch.from_numpy(new_lengths[:, at]),
        )
        bags[key] = values.to(device), counted.to(device)
    weights = torch.from_numpy(facts[is_received, 2]).to(batch.weights)
    if NEGATIVE in bags:  # drop the empty bags that matched the old number of sequences
        bags[NEGATIVE] = bags[NEGATIVE][0], bags[NEGATIVE][1].sum(0, keepdim=True)
    return replace(batch, ids=keyed(bags, batch.ids), weights=weights)


def _exchange(rows: np.ndarray, to_each: list[int], from_each: list[int], group: Any) -> np.ndarray:
    received = np.empty((sum(from_each), *rows.shape[1:]), rows.dtype)
    tensors = torch.from_numpy(received), torch.from_numpy(rows)
    dist.all_to_all_single(*tensors, from_each, to_each, group=group)
    return received


def _assign(sizes: np.ndarray, ranks: int) -> np.ndarray:
    """Give each sequence to the emptiest rank, the longest first. That spreads attention too."""
    loads, chosen = [(0, rank) for rank in range(ranks)], np.empty(len(sizes), np.int64)
    order = np.argsort(-sizes, kind="stable")
    for at, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        load, chosen[at] = emptiest = loads[0]
        heapq.heapreplace(loads, (load + size, emptiest[1]))
    return chosen

"""Evening out the tokens among ranks, so that none waits for the one with the long sequences."""

import heapq
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from .batch import HISTORY, TARGET, SequenceBatch, bags_by_key, keyed, spans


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
    rank, device, bags = dist.get_rank(group), batch.weights.device, bags_by_key(batch.ids)
    ids = torch.cat([bags[HISTORY][0], bags[TARGET][0]]).cpu()
    lengths = torch.stack([bags[HISTORY][1], bags[TARGET][1]], 1).cpu()
    # A row for each sequence: its two lengths and its weight. float64 holds all three exactly.
    facts, sources = _gather(torch.cat([lengths.double(), batch.weights.cpu()[:, None]], 1), group)
    sizes = facts[:, :2].sum(1).long()
    targets = torch.from_numpy(_assign(sizes.numpy(), ranks))
    is_sent, is_received = sources == rank, targets == rank

    def ids_by_rank(is_chosen: torch.Tensor, of_rank: torch.Tensor) -> list[int]:
        return sizes.new_zeros(ranks).index_add_(0, of_rank[is_chosen], sizes[is_chosen]).tolist()

    # A sequence travels whole: its history, and then its targets.
    starts = (lengths.T.flatten().cumsum(0) - lengths.T.flatten()).view(2, -1).T
    order = targets[is_sent].argsort(stable=True)
    sent = ids[spans(starts[order].flatten(), lengths[order].flatten())]
    received = sent.new_empty(int(sizes[is_received].sum()))
    counts = ids_by_rank(is_received, sources), ids_by_rank(is_sent, targets)
    dist.all_to_all_single(received, sent, *counts, group=group)

    lengths = facts[is_received, :2].long()
    starts = (lengths.flatten().cumsum(0) - lengths.flatten()).view(-1, 2)
    for key, start, length in zip((HISTORY, TARGET), starts.T, lengths.T, strict=True):
        bags[key] = received[spans(start, length)].to(device), length.to(device)
    return replace(batch, ids=keyed(bags), weights=facts[is_received, 2].to(batch.weights))


def _gather(rows: torch.Tensor, group: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return all ranks' rows, and the rank of each."""
    ranks = dist.get_world_size(group)
    counts = torch.empty(ranks, dtype=torch.long)
    dist.all_to_all_single(counts, torch.full((ranks,), len(rows)), group=group)
    gathered = rows.new_empty(int(counts.sum()), rows.shape[1])
    sizes = counts.tolist(), [len(rows)] * ranks
    dist.all_to_all_single(gathered, rows.repeat(ranks, 1), *sizes, group=group)
    return gathered, torch.repeat_interleave(counts)


def _assign(sizes: np.ndarray, ranks: int) -> np.ndarray:
    """Give each sequence to the emptiest rank, the longest first. That spreads attention too."""
    loads, chosen = [(0, rank) for rank in range(ranks)], np.empty(len(sizes), np.int64)
    order = np.argsort(-sizes, kind="stable")
    for at, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        load, chosen[at] = emptiest = loads[0]
        heapq.heapreplace(loads, (load + size, emptiest[1]))
    return chosen

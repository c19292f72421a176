"""Ranking all items for blocks of users. Evaluation, `recommend` and `export` share it."""

from typing import Any, NamedTuple

import numpy as np
import torch

from ....models import top_items
from ....readers import Events
from ...errors import UserError
from ...options.settings import Settings
from .item_network import TABLE

_LONGEST_MEAN = 10_000
"""The most items that the two-tower model reads of a history. It bounds a block's memory."""
_EVENTS_A_BLOCK, _USERS_A_BLOCK = 1 << 17, 1024


class Ranking(NamedTuple):
    """The `users` who have a known item, with their best `items`. -1 stands for no item."""

    users: np.ndarray
    items: np.ndarray
    scores: np.ndarray


def blocks(events: Events, users: np.ndarray, top: int = 0) -> list[np.ndarray]:
    """Cut users into blocks whose histories and results take bounded memory."""
    sizes = events.lengths[users] + max(top, _EVENTS_A_BLOCK // _USERS_A_BLOCK)
    numbers = (sizes.cumsum() - sizes) // _EVENTS_A_BLOCK
    return np.split(users, np.flatnonzero(np.diff(numbers)) + 1)


class Ranker:
    """It copies the rows of the items 0 to `count` - 1. After sharding, all ranks must make one."""

    def __init__(self, network: Any, count: int, settings: Settings, device: torch.device) -> None:
        self._network, self._device = network, device
        self.longest = (settings.task == "next-item" and settings.max_length) or _LONGEST_MEAN
        self.rows = network.embeddings.read(TABLE, torch.arange(count))
        self.items = _finite(network.items(self.rows))

    def top(self, events: Events, users: np.ndarray, count: int, keep_seen: bool) -> Ranking:
        users, queries, seen = self.queries(events, users)
        best, scores = top_items(queries, self.items, count, None if keep_seen else seen)
        return Ranking(users, best.numpy(), scores.numpy())

    @torch.no_grad()
    def queries(
        self, events: Events, users: np.ndarray
    ) -> tuple[np.ndarray, torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
        """Return the users who have a known item, their queries, and their (query, item) pairs."""
        items, owners = events.read(users), np.arange(len(users)).repeat(events.lengths[users])
        is_known = items < len(self.rows)
        lengths = np.bincount(owners[is_known], minlength=len(users))
        users, lengths, items = users[lengths > 0], lengths[lengths > 0], items[is_known]
        owners = np.arange(len(users)).repeat(lengths)
        is_recent = lengths.cumsum()[owners] - np.arange(len(items)) <= self.longest
        rows = self.rows.index_select(0, torch.from_numpy(items[is_recent]))
        sizes = torch.from_numpy(lengths.clip(max=self.longest))
        queries = self._network.queries(rows.to(self._device), sizes.to(self._device)).cpu()
        return users, _finite(queries), (torch.from_numpy(owners), torch.from_numpy(items))


def _finite(vectors: torch.Tensor) -> torch.Tensor:
    if not vectors.isfinite().all():
        raise UserError("Training has diverged: a score is not finite. Lower --lr and --table-lr.")
    return vectors

"""The best items for each query, block by block."""

from typing import Any

import numpy as np
import torch

from ...common.jit import inline, kernel, run, take_turn, threads_for
from .softmax import scores_of

_SCORES_A_BLOCK, _LEAST_ITEMS_A_BLOCK, _STRETCH = 1 << 21, 1024, 64


@torch.no_grad()
def top_items(
    queries: torch.Tensor,
    items: torch.Tensor,
    count: int,
    seen: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rank all items by their dot product with each query. Of equal scores, the lower index wins.

    Args:
        queries: Shaped (queries, dim).
        items: Shaped (items, dim).
        count: The most items to return for a query.
        seen: The pairs to leave out, as the indices of their queries and of their items.

    Returns:
        The items' indices, the best first, and their scores. Both are on the CPU and shaped
        (queries, count), or narrower if there are fewer items. Where none is left, the index is -1.

    Raises:
        ValueError: If `count` is below 1, or a score is NaN.

    Example:
        >>> best, scores = top_items(model.queries(rows[history], lengths), model.items(rows), 10)
    """
    if count < 1:
        raise ValueError(f"count must be 1 or more, not {count}.")
    queries, items = queries.float().cpu(), items.float().cpu()
    shape = len(queries), min(count, len(items))
    best, scores = np.full(shape, -1), np.full(shape, -np.inf, np.float32)
    rows, columns = (each.cpu().numpy() for each in seen or [torch.zeros(0, dtype=torch.long)] * 2)
    rows, columns = rows[order := columns.argsort()], columns[order]
    step = max(_LEAST_ITEMS_A_BLOCK, _SCORES_A_BLOCK // max(1, len(queries)))
    for first in range(0, len(items), step):
        block = scores_of(queries, items[first : first + step].T).numpy()
        own = slice(*columns.searchsorted([first, first + step]))
        block[rows[own], columns[own] - first] = -np.inf
        run(_keep_best, threads_for(block.size), block, first, best, scores)
    order = np.lexsort((best, -scores))
    best, scores = (np.take_along_axis(each, order, 1) for each in (best, scores))
    return torch.from_numpy(best), torch.from_numpy(scores)


@kernel
def _keep_best(counter: Any, block: Any, first: int, best: Any, scores: Any) -> None:
    """Each query's items so far are a heap, with the worst on top."""
    while True:
        row = take_turn(counter)
        if row >= len(block):
            break
        for start in range(0, block.shape[1], _STRETCH):
            stretch, worst, beaten = block[row, start : start + _STRETCH], scores[row, 0], 0
            for at in range(len(stretch)):  # this loop vectorises, and most stretches end here
                beaten += not stretch[at] <= worst
            for at in range(len(stretch) if beaten else 0):
                if np.isnan(stretch[at]):
                    raise ValueError("A score is NaN, so the items have no order.")
                if stretch[at] > scores[row, 0]:
                    _replace_top(best[row], scores[row], first + start + at, stretch[at])


@inline
def _is_worse(score: Any, item: int, other_score: Any, other: int) -> Any:
    return score < other_score or (score == other_score and item > other)


@inline
def _replace_top(items: Any, scores: Any, item: int, score: Any) -> None:
    at = 0
    while 2 * at + 1 < len(items):
        child, other = 2 * at + 1, min(2 * at + 2, len(items) - 1)
        if _is_worse(scores[other], items[other], scores[child], items[child]):
            child = other
        if not _is_worse(scores[child], items[child], score, item):
            break
        items[at], scores[at] = items[child], scores[child]
        at = child
    items[at], scores[at] = item, score

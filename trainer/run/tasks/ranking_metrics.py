"""Recall and NDCG of ranked lists. With one target a user, recall is the hit rate."""

import numpy as np


def summed_metrics(
    best: np.ndarray, targets: np.ndarray, counts: np.ndarray, top: int
) -> np.ndarray:
    """Return the sums of the users' recall and NDCG at `top`.

    Args:
        best: Each user's items, the best first, with -1 for none. It has up to `top` columns.
        targets: The items that the users should get, user by user. Repeats count once.
        counts: How many of those each user has: 1 or more.
        top: The length of an ideal list.
    """
    users = np.arange(len(best))
    wanted = np.unique((users.repeat(counts) << 32) | targets)
    counts = np.bincount(wanted >> 32, minlength=len(best))
    is_hit = np.isin((users[:, None] << 32) | best, wanted)  # -1 stays -1
    gains = 1 / np.log2(np.arange(top) + 2)
    ndcg = (is_hit * gains[: best.shape[1]]).sum(1) / gains.cumsum()[counts.clip(max=top) - 1]
    return np.array([(is_hit.sum(1) / counts).sum(), ndcg.sum()])

"""Drawing the negatives of a sampled softmax."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from .batch import NEGATIVE, TARGET, SequenceBatch, bags_by_key, keyed

_POWER = 0.5
"""Of an item's count. Frequent items weigh most in the softmax, but rare ones need updates too."""


class NegativeSampler:
    """A function that adds negatives to a `SequenceBatch`. Run it as a stage ahead of the step.

    It has no state: the negatives follow from the batch's `seed`. So a run resumes exactly. Each
    negative's score is corrected by the logarithm of how often it is expected (Bengio and Senécal,
    2008), so that the loss estimates a softmax over all items.

    Args:
        counts: How often each item is a target in training. An item's id is its index here.
        negatives: How many to draw for a batch, by the square root of their counts. If there are
            no more items than that, all are taken. With "in-batch", the batch's targets serve.

    Raises:
        ValueError: If `counts` is empty or has a negative count, or `negatives` is neither.

    Example:
        >>> stage = CustomStage("negatives", NegativeSampler(counts), reads="batch", writes="batch")
    """

    def __init__(self, counts: Any, negatives: int | str = 1024) -> None:
        counts = np.asarray(counts, np.float64)
        if counts.ndim != 1 or not len(counts) or not (counts >= 0).all():
            raise ValueError("counts must have a number of 0 or more for each item.")
        if negatives != "in-batch" and not (isinstance(negatives, int) and negatives > 0):
            raise ValueError(f"negatives is 1 or more, or 'in-batch', not {negatives!r}.")
        self._draws = negatives if isinstance(negatives, int) else 0
        odds = np.maximum(counts, 1) ** (_POWER if self._draws else 1)
        self._chances = odds / odds.sum()
        self._bounds = self._chances.cumsum()[:-1]

    def __call__(self, batch: SequenceBatch) -> SequenceBatch:
        """Add the negatives.

        Args:
            batch: It does not change.

        Returns:
            A batch with the key "negative" and with `corrections`.
        """
        bags, device = bags_by_key(batch.ids), batch.weights.device
        if self._draws >= len(self._chances):
            items, corrections = np.arange(len(self._chances)), np.zeros(len(self._chances))
        else:
            drawn = self._draw(batch.seed) if self._draws else bags[TARGET][0].cpu().numpy()
            items, times = np.unique(drawn, return_counts=True)
            corrections = np.log(times / (len(drawn) * self._chances[items]))
        ids = torch.from_numpy(items).to(bags[TARGET][0])
        bags[NEGATIVE] = ids, torch.tensor([len(ids)], device=device)
        return replace(
            batch,
            ids=keyed(bags, batch.ids),
            corrections=torch.from_numpy(corrections).float().to(device),
        )

    def _draw(self, seed: int) -> np.ndarray:
        # One draw from each equal part of the whole, which has less variance than free draws.
        points = np.arange(self._draws) + np.random.default_rng(seed).random(self._draws)
        return self._bounds.searchsorted(points / self._draws, "right")

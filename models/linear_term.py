"""A logistic regression beside a network: the wide part of Wide & Deep (Cheng et al., 2016).

Note [Counting through the optimizer]
    Rare ids differ from common ones as a group: rare films are rated lower. An id's own weight
    cannot learn that, since it has few rows. So each id also has a count, and each feature has
    one weight for it. The count is a column of the id's row, which gets a constant gradient for
    each occurrence. SC-Adagrad's steps then fall as 1/n, so the column grows as log(1 + n). That
    way it is sharded, saved and exported like any other.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from .batch import Batch
from .embeddings.config import Table
from .embeddings.module import EmbeddingTables
from .embeddings.optimizers import TableOptimizer

_USUAL_LOG_COUNT = 2
"""It is subtracted, so that a count's weight does not move the bias."""
_FEATURES_AT_FULL_STEP = 8
"""Each feature's step would remove the whole error by itself, so many together overshoot."""
_DENSE_GAIN = 5
"""Adam moves a weight by about its rate a step, which is too slow for these on a small file."""


class LinearTerm(nn.Module):
    """A weight for each task and each id, count of an id, or dense feature. All start at zero.

    The ids' weights learn by Newton's steps, for a loss that is a mean. After e epochs they are
    near those of a ridge regression whose penalty is the number of features over e.

    Args:
        tables: The network's tables. Each gets a twin here.
        dense_features: The number of dense features.
        tasks: The number of tasks.
        rows: The rows of an optimizer step, on all ranks together.
    """

    def __init__(self, tables: Sequence[Table], dense_features: int, tasks: int, rows: int) -> None:
        super().__init__()
        if rows < 1:
            raise ValueError(f"step_rows must be 1 or more, not {rows}.")
        twins = [
            replace(t, name=f"{t.name} (linear)", dim=tasks + 1, init=0, dtype=torch.float32)
            for t in tables
        ]
        self.features = [feature for table in tables for feature in table.features]
        penalty = len(self.features)
        self._count_unit = math.sqrt(penalty)
        self._step = step = min(1.0, _FEATURES_AT_FULL_STEP / len(self.features))
        optimizer = TableOptimizer("sc_adagrad", step / rows, eps=step * penalty / rows**2)
        self.tables = EmbeddingTables(twins, optimizer)
        self.dense = nn.Linear(dense_features + len(self.features), tasks, bias=False)
        nn.init.zeros_(self.dense.weight)

    def forward(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the sums, shaped (rows, tasks), and a zero that the loss must get added."""
        by_feature = self.tables(batch.sparse_features).to_dict()
        rows = torch.stack([by_feature[name] for name in self.features], dim=1)
        log_counts = rows[:, :, -1] * self._count_unit
        counts = log_counts.detach()
        centred = counts - _USUAL_LOG_COUNT * self._step
        inputs = torch.cat([_DENSE_GAIN * batch.dense_features, centred], dim=1)
        return rows[:, :, :-1].sum(1) + self.dense(inputs), (counts - log_counts).sum(1).mean()

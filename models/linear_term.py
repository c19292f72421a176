"""A logistic regression beside a network: the wide part of Wide & Deep (Cheng et al., 2016)."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from .batch import Batch
from .embeddings.config import Table
from .embeddings.module import EmbeddingTables
from .embeddings.optimizers import TableOptimizer


class LinearTerm(nn.Module):
    """A weight for each task and each id or dense feature. All start at zero.

    Args:
        tables: The network's tables. Each gets a twin here, with one column for each task.
        optimizer: That of the twins.
        dense_features: The number of dense features.
        tasks: The number of tasks.
    """

    def __init__(
        self, tables: Sequence[Table], optimizer: TableOptimizer, dense_features: int, tasks: int
    ) -> None:
        super().__init__()
        twins = [
            replace(table, name=f"{table.name} (linear)", dim=tasks, init=0, dtype=torch.float32)
            for table in tables
        ]
        self.tables = EmbeddingTables(twins, optimizer)
        self.dense = nn.Linear(dense_features, tasks, bias=False)
        nn.init.zeros_(self.dense.weight)

    def forward(self, batch: Batch) -> torch.Tensor:
        """Return the sums, shaped (rows, tasks)."""
        weights = self.tables(batch.sparse_features).values()
        of_ids: torch.Tensor = weights.unflatten(1, (-1, self.dense.out_features)).sum(1)
        return of_ids + self.dense(batch.dense_features)  # type: ignore[no-any-return]

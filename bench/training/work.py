"""The work that a step of a built-in model cannot avoid."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from ..settings import Settings


def count_flops(settings: Settings, model: nn.Module) -> int:
    """Count a step's products on all ranks: one forward, and one for each operand's gradient."""
    workload = settings.workload
    layers = [m.in_features * m.out_features for m in model.modules() if isinstance(m, nn.Linear)]
    pairs = 0 if settings.model == "dcn" else (workload.tables + 1) * workload.tables // 2
    products = 3 * (sum(layers) + pairs * workload.dim) - layers[0]  # a batch needs no gradient
    return 2 * products * workload.batch_size * workload.ranks


def distinct_ids(batch: Any) -> list[np.ndarray]:
    """Return the distinct ids of each table, which has one feature."""
    features = batch.sparse_features
    return [np.unique(ids.numpy()) for ids in features.values().split(features.length_per_key())]


def count_bytes(settings: Settings, ids_by_rank: Sequence[Sequence[np.ndarray]]) -> int:
    """Count the tables' traffic in a step on all ranks.

    Each distinct row is read by the lookup, and read and written by the update. Each bag's sum is
    written, and its gradient is read.
    """
    workload = settings.workload
    rows = sum(len(np.unique(np.concatenate(ids))) for ids in zip(*ids_by_rank, strict=True))
    bags = workload.tables * workload.batch_size * workload.ranks
    return 4 * workload.dim * (3 * rows + 2 * bags)

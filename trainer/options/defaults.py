"""The options that follow from the data's statistics. A run stores what was chosen."""

import math
from dataclasses import replace
from typing import Any

from .settings import Settings

_STEPS_AN_EPOCH = 128
_TOP_MLP = {"dcn": [], "dlrm": [64, 32]}
_TABLE_RATES = {"rowwise_adagrad": 0.05, "adagrad": 0.05, "adam": 0.001, "sgd": 1.0}
_BUILT_IN_HEADS = ("binary", "regression", "mmoe")


def with_defaults(settings: Settings, rows: int, ranks: int) -> Settings:
    """Fill in each option that was left to the data, which has `rows` rows."""
    head = settings.head.get("name") if isinstance(settings.head, dict) else settings.head
    chosen: dict[str, Any] = {
        "batch_size": _batch_size(rows, ranks),
        "top_mlp": _TOP_MLP.get(settings.model),
        "table_lr": _TABLE_RATES[settings.table_optimizer],
        # Another head's output may be no logit, or have a scale of its own.
        "linear": str(head).partition("(")[0].strip() in _BUILT_IN_HEADS,
    }
    return replace(settings, **{k: v for k, v in chosen.items() if getattr(settings, k) is None})


def _batch_size(rows: int, ranks: int) -> int:
    """Choose a batch size: about 128 steps an epoch, but at most 2,048 rows a rank."""
    together = 2 ** round(math.log2(max(1, rows / _STEPS_AN_EPOCH)))
    return min(2048, max(math.ceil(max(32, together) / ranks), 1))

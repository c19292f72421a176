"""The options that follow from the data's statistics. A run stores what was chosen."""

import math
from dataclasses import replace
from typing import Any

from .settings import Settings

_STEPS_AN_EPOCH = 128
_TABLE_RATES = {"rowwise_adagrad": 0.1, "adagrad": 0.1, "adam": 0.001, "sgd": 1.0}
_DECAY_ROWS, _DAMPING_A_FEATURE = 0.1, 0.5
"""In gradients of one row. The more features a row has, the more ways they have to memorise it."""
_ROWS_FOR_MLP, _FEATURES_FOR_MLP = 100_000, 4
_WIDEST_FULL_CROSS, _LOW_RANK = 256, 64
_RATE, _FEATURES_AT_FULL_RATE, _BARE_DLRM_INIT = 0.003, 8, 0.1
_EVENT_STEPS_AN_EPOCH, _ITEM_RATES = 64, {"next-item": 0.003, "retrieval": 0.01}
_BUILT_IN_HEADS = ("binary", "regression", "mmoe")


def with_defaults(settings: Settings, rows: int, features: int, ranks: int) -> Settings:
    """Fill in each option that was left to the data, by its rows and its columns of ids."""
    settings = replace(settings, batch_size=settings.batch_size or _batch_size(rows, ranks))
    head = settings.head.get("name") if isinstance(settings.head, dict) else settings.head
    head = str(head).partition("(")[0].strip()
    is_small = rows < _ROWS_FOR_MLP
    is_rich = not is_small and features >= _FEATURES_FOR_MLP
    is_adagrad = "adagrad" in settings.table_optimizer
    chosen: dict[str, Any] = {
        "top_mlp": [256, 128] if is_rich else [64, 32] if settings.model == "dlrm" else [],
        "dropout": 0.2 * is_rich,
        "cross_rank": _LOW_RANK * ((features + 1) * settings.dim > _WIDEST_FULL_CROSS),
        "linear": head == "binary",  # its steps are sized for the log loss
        # Another head's output may be no logit, or have a scale of its own.
        "fm": head in _BUILT_IN_HEADS and settings.model == "dcn",
        "table_lr": _TABLE_RATES[settings.table_optimizer],
        "table_decay": is_adagrad * _DECAY_ROWS / step_rows(settings, ranks),
        "table_damping": _DAMPING_A_FEATURE * features * (max(1, features / 4) if is_small else 1),
        "lr": _RATE * min(1.0, math.sqrt(_FEATURES_AT_FULL_RATE / features)),
    }
    settings = replace(
        settings, **{k: v for k, v in chosen.items() if getattr(settings, k) is None}
    )
    # Such a DLRM has only dot products, whose gradients are as small as the rows.
    is_bare = settings.model == "dlrm" and not (settings.linear or settings.table_rows)
    if is_bare and settings.table_init is None and not (settings.resume or settings.start_from):
        return replace(settings, table_init=_BARE_DLRM_INIT)
    return settings


def with_event_defaults(settings: Settings, sequences: int, ranks: int) -> Settings:
    """The same for a log of events, by the sequences of an epoch."""
    together = min(max(2 ** round(math.log2(max(1, sequences / _EVENT_STEPS_AN_EPOCH))), 16), 512)
    rates = {**_TABLE_RATES, "adam": _ITEM_RATES[settings.task]}
    return replace(
        settings,
        batch_size=settings.batch_size or math.ceil(together / ranks),
        table_lr=settings.table_lr or rates[settings.table_optimizer],
    )


def has_default_decay(settings: Settings) -> bool:
    """Return whether a run's `table_decay` was derived from the rows of its steps."""
    return settings.table_decay == _DECAY_ROWS / step_rows(settings, settings.ranks or 1)


def step_rows(settings: Settings, ranks: int) -> int:
    """Return the rows of an optimizer step, on all ranks together."""
    return (settings.batch_size or 1) * ranks * settings.accumulate


def _batch_size(rows: int, ranks: int) -> int:
    """Choose a batch size: about 128 steps an epoch, but at most 2,048 rows a rank."""
    together = 2 ** round(math.log2(max(1, rows / _STEPS_AN_EPOCH)))
    return min(2048, max(math.ceil(max(32, together) / ranks), 1))

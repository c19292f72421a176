"""The options as `run.json` and the result hold them. The keys stay when a field is renamed."""

from typing import Any

from .settings import Settings

_FIELD_BY_KEY = {
    "files": "files", "valid": "valid", "holdout": "holdout", "label": "label",
    "positive_from": "positive_from", "dense": "dense", "sparse": "sparse", "ignore": "ignore",
    "encoding": "encoding", "decimal": "decimal", "model": "model", "head": "head",
    "imports": "imports", "dim": "dim", "top_mlp": "top_mlp", "table_rows": "table_rows",
    "epochs": "epochs", "patience": "patience", "batch_size": "batch_size", "lr": "lr",
    "table_lr": "table_lr", "accumulate": "accumulate", "clip_norm": "clip_norm",
    "non_finite": "non_finite", "freeze": "freeze", "shuffle_rows": "shuffle_rows", "seed": "seed",
    "pipeline": "pipeline", "start_batch": "start_batch", "micro_batches": "micro_batches",
    "compile": "compile", "ranks": "ranks", "wrap": "wrap", "placement": "placement",
    "cache_mb": "cache_mb", "table_dir": "table_dir", "device": "device", "threads": "threads",
    "timeout": "timeout", "out": "out", "resume": "resume", "overwrite": "overwrite",
    "checkpoint_every": "checkpoint_every", "json": "json", "tensorboard": "tensorboard",
    "split": "split", "split_by": "split_by", "test": "test", "cross": "cross",
    "cross_layers": "cross_layers", "cross_rank": "cross_rank", "dropout": "dropout",
    "batch_norm": "batch_norm", "linear": "linear", "table_init": "table_init",
    "table_dtype": "table_dtype", "from": "start_from", "weight_decay": "weight_decay",
    "table_optimizer": "table_optimizer", "table_decay": "table_decay",
    "table_damping": "table_damping",
    "plateau": "plateau", "bfloat16": "bfloat16", "separator": "separator",
    "bag_separator": "bag_separator", "missing": "missing", "fm": "fm", "task": "task",
    "user": "user", "item": "item", "time": "time", "max_length": "max_length", "blocks": "blocks",
    "attention_heads": "attention_heads", "temperature": "temperature", "negatives": "negatives",
    "keep_seen": "keep_seen", "valid_users": "valid_users", "balance_tokens": "balance_tokens",
}  # fmt: skip
_BEFORE_3 = {
    "split": "even", "cross": "stacked", "cross_layers": 3, "cross_rank": 64, "dropout": 0.0,
    "batch_norm": False, "linear": False, "table_optimizer": "rowwise_adagrad", "table_decay": 0.0,
    "plateau": 1.0, "fm": False, "table_damping": 0.1,
}  # fmt: skip
"""How every run was trained before version 3 of `run.json` had options for it."""
_TOP_MLP_BEFORE_3 = {"dcn": [], "dlrm": [64, 32]}


def to_dict(settings: Settings) -> dict[str, Any]:
    return {key: getattr(settings, name) for key, name in _FIELD_BY_KEY.items()}


def from_dict(stored: dict[str, Any]) -> Settings:
    """An option that is not stored gets its default. An unknown key is a KeyError."""
    if "cross" not in stored:
        stored = {**_BEFORE_3, **stored}
        if stored["top_mlp"] is None:
            stored["top_mlp"] = _TOP_MLP_BEFORE_3[stored["model"]]
    return Settings(**{_FIELD_BY_KEY[key]: value for key, value in stored.items()})

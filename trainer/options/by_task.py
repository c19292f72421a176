"""Which options each `--task` takes, and the defaults that differ from those for clicks."""

from typing import Any

from ..errors import UserError
from .settings import Settings, flag

_FOR_EVENTS = {
    "head": None, "table_optimizer": "adam", "table_decay": 0.0, "table_damping": 0.001,
    "lr": 0.002, "weight_decay": 0.01, "plateau": 0.5, "patience": 5, "epochs": 60,
}  # fmt: skip
_DEFAULTS: dict[str, dict[str, Any]] = {
    "click": {},
    "next-item": {
        **_FOR_EVENTS, "model": "sasrec", "dim": 64, "max_length": 50, "dropout": 0.3,
        "temperature": 0.1, "negatives": 1024, "table_init": 0.03,
    },
    "retrieval": {
        **_FOR_EVENTS, "model": "two-tower", "dim": 128, "max_length": 200, "dropout": 0.0,
        "temperature": 0.085, "negatives": 8192, "table_init": 0.01,
    },
}  # fmt: skip
_TAKEN_ONLY_BY = {
    ("click",): (
        "split", "split_by", "label", "positive_from", "dense", "sparse", "bag_separator", "model",
        "head", "imports", "cross", "cross_layers", "cross_rank", "batch_norm", "linear", "fm",
        "table_rows", "shuffle_rows", "micro_batches", "compile", "wrap",
    ),
    ("next-item", "retrieval"): (
        "user", "item", "time", "max_length", "temperature", "negatives", "keep_seen",
        "valid_users", "balance_tokens",
    ),
    ("next-item",): ("blocks", "attention_heads"),
    ("click", "retrieval"): ("top_mlp",),
}  # fmt: skip


def fresh(given: dict[str, Any]) -> Settings:
    """Return the options of a new run: those of `given`, or else its task's defaults."""
    return Settings(**{**_DEFAULTS[given.get("task", "click")], **given})


def check(settings: Settings) -> None:
    """Refuse the options that the run's task would ignore, or cannot follow."""
    task, usual = settings.task, fresh({"task": settings.task})
    for tasks, names in _TAKEN_ONLY_BY.items():
        for name in () if task in tasks else names:
            if getattr(settings, name) != getattr(usual, name):
                raise UserError(
                    f"{flag(name)} is for --task {' or '.join(tasks)}, and this run's is {task}. "
                    "Leave it out, or choose that task."
                )
    if task == "next-item" and settings.holdout:
        raise UserError(
            "--task next-item validates on one event of each user. Leave out --holdout, or pass "
            "--holdout 0 to train on all events."
        )
    if task == "next-item" and settings.dim % settings.attention_heads:
        raise UserError(f"--attention-heads must divide --dim, which is {settings.dim}.")
    if task != "click" and settings.dim < 2:
        raise UserError("--dim must be 2 or more, since an item's first value is its bias.")
    if task == "retrieval" and settings.max_length == 1:
        raise UserError("--max-length must be 2 or more, for a history and a target.")
    if settings.balance_tokens and settings.negatives == "in-batch":
        raise UserError(
            "--balance-tokens would change which in-batch negatives a sequence meets. Give "
            "--negatives a number."
        )

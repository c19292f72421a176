"""`embedline train` with no flags: its quality on test rows, and its time to a peer's AUC."""

import copy
import itertools
import statistics
from typing import Any

import torch

from ...readers import Batches, DataError, open_data
from ...trainer import integration as trainer
from ..settings import BenchError, Settings
from . import quality_peers as peers
from . import whole_runs

FORMAT_VERSION = 1
_HOLDOUT, _ALL_ROWS = 0.2, 2**31


def measure(settings: Settings, train: str, test: str) -> dict[str, Any]:
    if settings.threads:
        torch.set_num_threads(settings.threads)
    try:
        ours = whole_runs.train(settings, files=[train], test=[test])
    except (trainer.UserError, DataError) as error:
        raise BenchError(f"--quality needs files that need no flags: {error}") from None
    if ours["valid"]["auc"] is None or ours["test"]["auc"] is None:
        raise BenchError("--quality needs both classes in the validation and the test rows.")
    sets, ids = _examples(train, test)
    regression = peers.tuned_regression(sets[0], sets[1], sets[2], ids)
    plain_aucs, plain_test = _train_plain_to_the_end(settings, sets, ids)
    our_aucs = [epoch["valid"]["auc"] for epoch in ours["epochs"]]
    target = min(max(our_aucs), max(plain_aucs))
    our_epochs, plain_epochs = (
        next(number for number, auc in enumerate(aucs, 1) if auc >= target)
        for aucs in (our_aucs, plain_aucs)
    )

    def plain() -> object:
        (fitted, valid), ids = _examples(train)
        torch.manual_seed(settings.seed)
        epochs = peers.PlainDCNv2(ids, fitted).epochs(fitted, valid)
        return list(itertools.islice(epochs, plain_epochs))

    contenders = {
        "embedline": lambda: whole_runs.train(settings, files=[train], epochs=our_epochs),
        "plain": plain,
    }
    return {
        "format_version": FORMAT_VERSION,
        "ok": True,
        "settings": settings.to_json(),
        "files": [train, test],
        "test": {"embedline": ours["test"], "regression": regression, "plain": plain_test},
        "target_auc": target,
        "epochs": {"embedline": our_epochs, "plain": plain_epochs},
        "seconds": whole_runs.in_turn(contenders, settings.rounds),
    }


def _examples(train: str, *others: str) -> tuple[list[peers.Examples], int]:
    """Return the rows that the command trains and validates on, and those of other files."""
    data = open_data(train, growing=True)
    loaders = [
        Batches(data, _ALL_ROWS, holdout=_HOLDOUT, split="random", held_out=is_held_out)
        for is_held_out in (False, True)
    ]
    loaders += [Batches(open_data(path, like=data.encoding), _ALL_ROWS) for path in others]
    return peers.examples(loaders)


def _train_plain_to_the_end(
    settings: Settings, sets: list[peers.Examples], ids: int
) -> tuple[list[float], dict[str, float]]:
    """Return each epoch's validation AUC, and the test's metrics for the best epoch."""
    torch.manual_seed(settings.seed)
    best = model = peers.PlainDCNv2(ids, sets[0])
    aucs: list[float] = []
    for auc in model.epochs(sets[0], sets[1]):
        best = copy.deepcopy(model) if auc > max(aucs, default=0) else best
        aucs.append(auc)
    return aucs, peers.score(best, sets[2])


def render(report: dict[str, Any]) -> str:
    titles = {"embedline": "embedline train", "regression": "logistic regression"}
    titles["plain"] = "plain PyTorch DCN-v2"
    lines, seconds = (
        [f"Trained on {report['files'][0]}, tested on {report['files'][1]}"],
        report["seconds"],
    )
    for name, metrics in report["test"].items():
        cells = [
            f"{titles[name]:20}",
            f"AUC {metrics['auc']:.4f}",
            f"log loss {metrics['logloss']:.4f}",
        ]
        if name in seconds:
            cells.append(
                f"{statistics.median(seconds[name]):.1f} s, epoch {report['epochs'][name]}"
            )
        lines.append(" | ".join(cells))
    speed = whole_runs.speed_text(seconds["embedline"], seconds["plain"])
    lines.append(f"Speed from the file to a validation AUC of {report['target_auc']:.4f}: {speed}.")
    return "\n".join(lines)

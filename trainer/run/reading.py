"""Opening a run's files, and making its loaders."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...readers import Batches, Data, Encoding, open_data
from ..errors import UserError
from ..options.settings import Settings
from . import assembly, run_folder
from .launch import Rank

_HOLDOUT, _CALIBRATION_ROWS = 0.2, 10_000


@dataclass(frozen=True)
class Files:
    train: Data
    valid: Data | None
    test: Data | None


@dataclass(frozen=True)
class Loaders:
    train: Batches
    valid: Batches | None
    test: Batches | None


def text_options(settings: Settings) -> dict[str, Any]:
    """Return the arguments of `open_data` that say how a file is spelled."""
    return {
        "encoding": settings.encoding,
        "decimal": settings.decimal,
        "separator": settings.separator,
    }


def open_files(settings: Settings, say: Callable[[object], None]) -> Files:
    """Read all files once, and show what was found."""
    say(data := _open_training_files(settings))
    valid, test = (
        open_data(paths, like=data.encoding, **text_options(settings)) if paths else None
        for paths in (settings.valid, settings.test)
    )
    for other in filter(None, (valid, test)):
        say(other)
    if settings.resume and settings.out:
        run_folder.check_same_data(Path(settings.out), data, valid)
    if settings.split_by:
        _loader(settings, data, 1)  # it finds the latest rows, once for all ranks
    elif _holdout(settings) and (times := data.time_columns):
        say(
            f"  note: the validation rows are from all periods, which flatters the metrics. To "
            f"validate on the latest rows, pass --split-by {times[0]}"
        )
    return Files(data, valid, test)


def _open_training_files(settings: Settings) -> Data:
    text = text_options(settings)
    if not (earlier := settings.out if settings.resume else settings.start_from):
        return _open_anew(settings)
    run = run_folder.read(run_folder.find(Path(earlier), may_be_empty=True)[0])
    if settings.resume and run.data_checksum is None:
        run_folder.check_same_statistics(Path(earlier), _open_with_roles(settings, run.encoding))
    return open_data(settings.files, like=run.encoding, **text)


def _open_anew(settings: Settings, **replaced: Any) -> Data:
    options: dict[str, Any] = {
        "label": settings.label,
        "dense": settings.dense,
        "sparse": settings.sparse,
        "ignore": settings.ignore,
        "ignore_unless_named": [settings.split_by] if settings.split_by else [],
        "positive_from": settings.positive_from,
        "binary": assembly.wants_binary_labels(settings),
        "table_rows": settings.table_rows,
        "growing": True,
        "bag_separator": settings.bag_separator,
        "missing": settings.missing,
    }
    return open_data(settings.files, **{**options, **replaced}, **text_options(settings))


def _open_with_roles(settings: Settings, encoding: Encoding) -> Data:
    """Take the statistics of a run of format 1 again, however roles are inferred today."""
    columns: dict[str, Any] = {
        "label": encoding.labels, "dense": encoding.dense, "sparse": encoding.sparse,
    }  # fmt: skip
    roles = {role: [column.name for column in own] for role, own in columns.items()}
    return _open_anew(settings, **roles, growing=False)


def _holdout(settings: Settings) -> float:
    return (0 if settings.valid else _HOLDOUT) if settings.holdout is None else settings.holdout


def _loader(settings: Settings, data: Data, size: int, **options: Any) -> Batches:
    holdout, split, column = _holdout(settings), settings.split, settings.split_by
    return Batches(data, size, holdout=holdout, split=split, split_by=column, **options)


def make_loaders(settings: Settings, files: Files, rank: Rank) -> Loaders:
    assert settings.batch_size
    size, holdout, data = settings.batch_size, _holdout(settings), files.train
    mine: dict[str, Any] = {"rank": rank.number, "ranks": rank.count}
    order: dict[str, Any] = {"shuffle_rows": settings.shuffle_rows, "seed": settings.seed}
    train = _loader(settings, data, size, **order, **mine)
    if not train.rows:
        raise UserError(f"--holdout {holdout} leaves no rows to train on. Lower it.")
    if settings.batch_norm and train.rows // rank.count < 2 * len(train) * settings.micro_batches:
        raise UserError("--batch-norm needs two rows or more at a time. Raise --batch-size.")
    valid = None if files.valid is None else Batches(files.valid, size, **mine)
    if holdout:
        valid = _loader(settings, data, size, held_out=True, **mine)
    if valid is not None and not valid.rows:
        raise UserError(
            f"There are no rows to validate on, of {(files.valid or data).rows}. Give more data, "
            "or pass --holdout 0 and no --valid."
        )
    test = None if files.test is None else Batches(files.test, size, cache_bytes=0, **mine)
    if test is not None and not test.rows:
        raise UserError("The files of --test have no rows. Name others.")
    return Loaders(train, valid, test)


def some_labels(settings: Settings, data: Data) -> torch.Tensor:
    """Return labels to calibrate the head on, from ten places, since files are often sorted."""
    size = _CALIBRATION_ROWS // 10
    parts = (_loader(settings, data, size, rank=part, ranks=10) for part in range(10))
    return torch.cat([batch.labels for part in parts for batch in itertools.islice(part, 1)])

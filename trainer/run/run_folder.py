"""The folder of `--out`: `run.json`, the ids, and the checkpoints `best` and `last`."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...common.launcher import under_torchrun
from ...readers import Data, Encoding, Events
from ..checkpoint.folder import checksum_of, discard, sync
from ..checkpoint.loading import read_extra
from ..errors import CheckpointError, UserError
from ..files.locks import LOCK, LockTaken, locked
from ..files.writing import replacing
from ..options import stored_settings
from ..options.defaults import has_default_decay
from ..options.settings import OPTIONS, Settings, flag, names_a_file
from . import table_folders, vocabulary
from .history import History

FORMAT_VERSION = 3
"""Version 1 has no checksums. Versions 1 and 2 lack the options in `stored_settings._BEFORE_3`."""
BEST, LAST, HISTORIES, _DESCRIPTION = "best", "last", "histories.parquet", "run.json"
_FILES_OF_IDS = (vocabulary.NAME, HISTORIES)
_OF_ONE_CALL = ("out", "resume", "overwrite", "json", "threads", "device")
_RESUME_WITH_OWN_FILES = "Resume it with its own files, or start a new run."
_OF_ONE_RUN = ("files", "split", "valid", "test", "start_from", "freeze", "tensorboard")


@dataclass(frozen=True)
class Run:
    """What `run.json` holds."""

    settings: Settings
    click_encoding: Encoding | None
    rows: int
    data_checksum: int | None
    valid_checksum: int | None

    @property
    def encoding(self) -> Encoding:
        if self.click_encoding is None:
            raise UserError(
                f"The run is of --task {self.settings.task}, so it scores no rows. Use `embedline "
                "recommend`."
            )
        return self.click_encoding


def has_run(folder: Path) -> bool:
    return (folder / _DESCRIPTION).exists()


def has_checkpoint(folder: Path) -> bool:
    return (folder / "checkpoint.json").exists()


def find(path: Path, may_be_empty: bool = False) -> tuple[Path, Path]:
    """Return the run's folder and the checkpoint, from either. A run's folder means its best."""
    if has_checkpoint(path) and has_run(path.resolve().parent):
        return path.resolve().parent, path
    for name in (BEST, LAST):
        if has_checkpoint(path / name) or not has_run(path):
            return path, path / name
    if may_be_empty:
        return path, path / BEST
    raise UserError(f"The run in {path} has no checkpoint yet. Let it finish an epoch.")


def check_outside(flag: str, target: str | Path, folder: Path) -> None:
    """Refuse an output file that would overwrite a part of the run in `folder`."""
    path, folder = Path(target).resolve(), folder.resolve()
    is_in_checkpoint = {folder / BEST, folder / LAST} & {path, *path.parents}
    if is_in_checkpoint or path in (folder / n for n in (_DESCRIPTION, LOCK, *_FILES_OF_IDS)):
        raise UserError(f"{flag}: {target} belongs to the run. Name another file.")


def check_replaces_nothing(folder: Path, settings: Settings) -> None:
    """Refuse a folder that holds a run, unless `--resume` or `--overwrite` is given."""
    if settings.resume or settings.overwrite:
        return
    if has_run(folder):
        raise UserError(f"{folder} holds a run. Pass --resume, --overwrite or another --out.")
    for name in (name for name in (BEST, LAST) if has_checkpoint(folder / name)):
        raise UserError(f"{folder / name} holds a checkpoint. Pass --overwrite or another --out.")


@contextlib.contextmanager
def claimed(folder: Path, settings: Settings) -> Iterator[None]:
    """Lock the folder for this run, and remove the disk tables of its killed runs."""
    with contextlib.ExitStack() as scope:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            scope.enter_context(locked(folder / LOCK))
        except LockTaken:
            raise UserError(
                f"{folder} holds a run that another process is training. Wait for it to end, or "
                "pass another --out."
            ) from None
        check_replaces_nothing(folder, settings)  # a run may have ended since the first check
        earlier = read(folder).settings.table_dir if settings.resume else None
        for parent in filter(None, (str(folder), settings.table_dir, earlier)):
            table_folders.remove_abandoned(parent)
        yield


def describe(folder: Path, run: Run) -> None:
    """Write `run.json`. A run that is not resumed first removes the old checkpoints."""
    if not run.settings.resume:
        for name in (BEST, LAST):
            discard(folder / name)
        for name in _FILES_OF_IDS:
            (folder / name).unlink(missing_ok=True)
    paths = {name: _absolute(name, getattr(run.settings, name)) for name in OPTIONS}
    options = stored_settings.to_dict(replace(run.settings, **paths))
    document = {
        "format_version": FORMAT_VERSION,
        "settings": {key: value for key, value in options.items() if key not in _OF_ONE_CALL},
        "encoding": run.click_encoding and run.click_encoding.to_dict(),
        "rows": run.rows,
        "data_checksum": run.data_checksum,
        "valid_checksum": run.valid_checksum,
    }
    with replacing(folder / _DESCRIPTION) as file:
        file.write(json.dumps({**document, "crc32": checksum_of(document)}, indent=1) + "\n")
    sync(folder)


def _absolute(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_absolute(name, item) for item in value]
    return os.path.abspath(value) if value and names_a_file(name, value) else value


def read(folder: Path) -> Run:
    """Return what the folder's `run.json` holds, after checking its version and checksum."""
    path = folder / _DESCRIPTION
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        if stored["format_version"] not in (1, 2, FORMAT_VERSION):
            raise UserError(
                f"{path} has format version {stored['format_version']}, and this Embedline reads "
                f"up to {FORMAT_VERSION}. Upgrade Embedline."
            )
        if "crc32" in stored and stored.pop("crc32") != checksum_of(stored):
            raise UserError(
                f"{path} is damaged (its checksum is wrong). Restore it from a copy. If you have "
                "edited it on purpose, remove its crc32."
            )
        settings = stored_settings.from_dict(stored["settings"])
        return Run(
            settings=settings,
            click_encoding=Encoding.from_dict(stored["encoding"])
            if settings.task == "click"
            else None,
            rows=stored["rows"],
            data_checksum=stored.get("data_checksum"),
            valid_checksum=stored.get("valid_checksum"),
        )
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(
            f"There is no run in {folder}: it has no {_DESCRIPTION}. Name the folder that "
            "`embedline train --out` has written."
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from None


def resumed(folder: Path, given: dict[str, Any]) -> Settings:
    """Return the run's options, with those of `given` that may change."""
    stored = read(folder).settings
    if under_torchrun():
        stored.ranks = None
    for name, value in given.items():
        was = getattr(stored, name)
        # Held-out files may move, but to add some would change which rows are trained on.
        shifts_split = name == "valid" or (name == "test" and stored.task == "next-item")
        may_change = OPTIONS[name].get("may_change") and (was or not shifts_split)
        if not may_change and _absolute(name, value) != was:
            before = "without it" if was in (None, []) else f"with {was!r}"
            raise UserError(
                f"{flag(name)} cannot change when a run is resumed, and {folder} was trained "
                f"{before}. Leave it out, or start a new run."
            )
    return replace(stored, **given)


def continued(earlier: Path, given: dict[str, Any]) -> Settings:
    """Return the options of a run that starts from another: that one's, with those of `given`."""
    folder, _ = find(earlier)
    if given.get("out") and Path(given["out"]).resolve() == folder.resolve():
        raise UserError(f"--from leaves {folder} as it is. Name another folder as --out.")
    stored = read(folder).settings
    for name, value in given.items():
        was = getattr(stored, name)
        if OPTIONS[name].get("shapes_model") and _absolute(name, value) != was:
            before = "without it" if was in (None, []) else f"with {was!r}"
            raise UserError(
                f"{flag(name)} cannot change with --from, and {folder} was trained {before}. "
                "Leave it out, or start a new run."
            )
    dropped = [*_OF_ONE_RUN, *["ranks"] * under_torchrun()]
    dropped += ["holdout", "split_by"] * ("valid" in given)
    dropped += ["split_by"] * (given.get("holdout") == 0 or "split" in given)
    dropped += ["table_decay"] * has_default_decay(stored)
    return replace(stored, **{**{name: getattr(Settings(), name) for name in dropped}, **given})


def _other_data(folder: Path, run: Run, data: Data | Events) -> UserError:
    other = f"{data.rows:,}" if run.rows != data.rows else "other values, or another order"
    return UserError(
        f"The run in {folder} was trained on other data ({run.rows:,} rows; these files have "
        f"{other}). {_RESUME_WITH_OWN_FILES}"
    )


def check_same_statistics(folder: Path, data: Data) -> None:
    """Raise unless the data give the run's encoding. A run of format 1 has no checksum."""
    if not _is_close((run := read(folder)).encoding, data.encoding):
        raise _other_data(folder, run, data)


def check_same_data(folder: Path, data: Data | Events, valid: Data | Events | None) -> None:
    """Raise unless these are the data that the run was trained and validated on."""
    if (run := read(folder)).rows != data.rows or run.data_checksum not in (None, data.checksum):
        raise _other_data(folder, run, data)
    if valid is not None and run.valid_checksum not in (None, valid.checksum):
        raise UserError(
            f"The run in {folder} was validated on other data, so its epochs could not be compared "
            f"with new ones. {_RESUME_WITH_OWN_FILES}"
        )


def _is_close(stored: Encoding, found: Encoding) -> bool:
    """Compare encodings up to rounding, since processors differ in NumPy's float32 logarithm."""
    if len(stored.dense) != len(found.dense):
        return False
    for then, now in zip(stored.dense, found.dense, strict=True):
        rounding = 2**-21 * (abs(then.mean) + then.scale)
        is_close = math.dist((then.mean, then.scale), (now.mean, now.scale)) <= rounding
        if not is_close or replace(now, mean=then.mean, scale=then.scale) != then:
            return False
    return replace(found, dense=stored.dense) == stored


def newest_checkpoint(folder: Path, say: Callable[[str], None]) -> Path | None:
    """Return the checkpoint to resume from: usually `last`.

    If `last` is older than `best`, a run that resumed from it could replace `best` with a worse
    epoch. Then `best` is returned.
    """
    best, last = folder / BEST, folder / LAST
    if not has_checkpoint(last):
        then = f"going on from {best}" if has_checkpoint(best) else "starting from the beginning"
        say(f"there is no checkpoint in {last}; {then}")
        return best if has_checkpoint(best) else None
    of_last = History.from_dict(read_extra(last))
    try:
        of_best = History.from_dict(read_extra(best))
    except CheckpointError:
        if of_last.best:
            say(f"{best} is missing or damaged; only an epoch that beats it is saved there")
        return last
    if len(of_best.epochs) <= len(of_last.epochs):
        return last
    say(f"{last} is older than {best}; going on from {best}")
    return best

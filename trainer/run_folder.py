"""The folder of `--out`: `run.json`, and the checkpoints `best` and `last`."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from embedline.readers import Encoding

from .launch import under_torchrun
from .settings import OPTIONS, Settings, UserError, flag

FORMAT_VERSION = 1
BEST, LAST, _DESCRIPTION = "best", "last", "run.json"
_OF_ONE_CALL = ("out", "resume", "overwrite", "json", "threads", "device")


def has_run(folder: Path) -> bool:
    return (folder / _DESCRIPTION).exists()


def has_checkpoint(folder: Path) -> bool:
    return (folder / "checkpoint.json").exists()


def check_outside(flag: str, target: str | Path, folder: Path) -> None:
    path, folder = Path(target).resolve(), folder.resolve()
    if path == folder / _DESCRIPTION or {folder / BEST, folder / LAST} & set(path.parents):
        raise UserError(f"{flag}: {target} belongs to the run. Name another file.")


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(draft, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def describe(folder: Path, settings: Settings, encoding: Encoding, facts: dict[str, Any]) -> None:
    """Start a run in the folder, or note the options with which it is resumed."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in () if settings.resume else (BEST, LAST):
        (folder / name / "checkpoint.json").unlink(
            missing_ok=True
        )  # its next save removes the rest
    options = {k: _absolute(k, v) for k, v in asdict(settings).items() if k not in _OF_ONE_CALL}
    run = {"format_version": FORMAT_VERSION, "settings": options, "encoding": encoding.to_dict()}
    write_atomically(folder / _DESCRIPTION, json.dumps({**run, **facts}, indent=1) + "\n")


def _absolute(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_absolute(name, item) for item in value]
    is_path = OPTIONS[name].get("is_path") or (name == "imports" and value.endswith(".py"))
    return os.path.abspath(value) if is_path and value else value


def read(folder: Path) -> dict[str, Any]:
    """Return `run.json`, with its encoding as an `Encoding`."""
    path = folder / _DESCRIPTION
    try:
        run: dict[str, Any] = json.loads(path.read_bytes())
        if run["format_version"] != FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {run['format_version']}, and this Embedline reads "
                f"{FORMAT_VERSION}. Upgrade Embedline."
            )
        Settings(**run["settings"])
        return {**run, "encoding": Encoding.from_dict(run["encoding"])}
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(
            f"There is no run in {folder}: it has no {_DESCRIPTION}. Name the folder that "
            "`embedline train --out` has written."
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from None


def resumed(folder: Path, given: dict[str, Any]) -> Settings:
    """Return the run's options, with those of `given` that may change."""
    stored = read(folder)["settings"]
    if under_torchrun():
        stored["ranks"] = None
    for name, value in given.items():
        # Validation files may move, but to add some would change which rows are trained on.
        is_free = OPTIONS[name].get("free") and (name != "valid" or stored[name])
        if not is_free and value != stored[name]:
            before = "without it" if stored[name] in (None, []) else f"with {stored[name]!r}"
            raise UserError(
                f"{flag(name)} cannot change when a run is resumed, and {folder} was trained "
                f"{before}. Leave it out, or start a new run."
            )
    return Settings(**{**stored, **given})

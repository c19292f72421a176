"""The folder of `embedline export --out`, which appears whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ..checkpoint.folder import sync
from ..errors import UserError
from ..run import table_folders, vocabulary

DESCRIPTION, PROGRAM, ONNX, VECTORS = "export.json", "model.pt2", "model.onnx", "vectors"
_NAMES = {DESCRIPTION, PROGRAM, ONNX, f"{ONNX}.data", VECTORS, vocabulary.NAME}


@contextlib.contextmanager
def whole(out: Path, overwrite: bool) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `out` once the scope has ended well."""
    _check(out, overwrite)
    target = out.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, for the rename. A later command removes what a killed one has left.
    with table_folders.temporary(str(target.parent)) as scratch:
        draft, old = Path(scratch, "new"), Path(scratch, "old")
        draft.mkdir()
        try:
            yield draft
        except OSError as error:
            if error.filename and Path(error.filename).is_relative_to(draft):
                error.filename = str(out / Path(error.filename).relative_to(draft))
            raise
        for path in (*draft.rglob("*"), draft):
            sync(path)
        _check(out, overwrite)  # another command may have been quicker
        try:
            if target.exists():
                target.rename(old)
            draft.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
        sync(target.parent)


def _check(out: Path, overwrite: bool) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise UserError(f"--out: {out} is a file. Name a folder.")
    if Path.cwd().is_relative_to(out.resolve()) or os.path.ismount(out.resolve()):
        raise UserError(
            f"--out: {out} is the working folder or a mount point, which cannot be replaced. Name "
            "a folder inside it."
        )
    names = {path.name for path in out.iterdir()}
    if others := sorted(names - _NAMES if DESCRIPTION in names else names):
        raise UserError(
            f"--out: {out} holds {others[0]}, which is no part of an export. Name a new or empty "
            "folder."
        )
    if names and not overwrite:
        raise UserError(f"{out} holds an export. Pass --overwrite or another --out.")

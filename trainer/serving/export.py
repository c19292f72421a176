"""`embedline export`: a run as files that need no Embedline. docs/serving.md has their format."""

import json
import shutil
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from ...readers import DataError, open_data
from ..errors import UserError
from ..files.writing import naming_file
from ..run import prediction, reading, run_folder, vocabulary
from . import export_folder, programs, ranking_export, vectors
from .description import describe
from .export_folder import DESCRIPTION, VECTORS
from .recommending import RankingRun

PARTS = ("torch", "onnx", "vectors")


def export(
    checkpoint: Path,
    out: Path,
    *,
    parts: Collection[str],
    files: Sequence[str],
    overwrite: bool,
    given: dict[str, Any],
    say: Callable[[str], None],
) -> list[str]:
    """Write the folder `out`, and return the names in it. `given` replaces run options."""
    if "onnx" in parts:
        programs.require_onnx()
    folder, checkpoint, run = prediction.open_run(checkpoint, given)
    run_folder.check_outside("--out", out, folder)
    with export_folder.whole(out, overwrite) as draft:
        is_click = run.settings.task == "click"
        if files and (not is_click or (folder / vocabulary.NAME).exists()):
            raise UserError(f"The run in {folder} has its vocabulary. Leave out --files.")
        if is_click:
            description = _write_click_model(draft, run, folder, checkpoint, parts, files, say)
        else:
            model = RankingRun(run, folder, checkpoint, torch.device("cpu"))
            description = ranking_export.write(draft, model, parts)
        with naming_file(draft / DESCRIPTION):
            (draft / DESCRIPTION).write_text(json.dumps(description, indent=1) + "\n")
        return sorted(path.name for path in draft.iterdir())


def _write_click_model(
    draft: Path,
    run: run_folder.Run,
    folder: Path,
    checkpoint: Path,
    parts: Collection[str],
    files: Sequence[str],
    say: Callable[[str], None],
) -> dict[str, Any]:
    """Write the files into `draft`, and return what `export.json` says of them."""
    has_vocabulary = _write_vocabulary(draft, folder, files, say)
    written: dict[str, Any] = {"vocabulary": vocabulary.NAME if has_vocabulary else None}
    with prediction.trained_network(run, checkpoint, torch.device("cpu")) as model:
        if "vectors" in parts:
            written["vectors"] = vectors.write(draft, VECTORS, model, has_vocabulary)
        is_traced = "torch" in parts or "onnx" in parts
        program = programs.trace(model, run.encoding) if is_traced else None
        tasks = list(model.head.tasks)
    del model  # the program has the rows once more
    if program:
        written.update(programs.save(program, draft, parts, programs.AXES, "scores"))
    return describe(run.encoding, tasks, written)


def _write_vocabulary(
    draft: Path, folder: Path, files: Sequence[str], say: Callable[[str], None]
) -> bool:
    """Copy the run's vocabulary, or rebuild that of an older run. Return whether there is one."""
    if (folder / vocabulary.NAME).exists():
        vectors.check_vocabulary(folder / vocabulary.NAME)
        shutil.copyfile(folder / vocabulary.NAME, draft / vocabulary.NAME)
        return True
    run = run_folder.read(folder)  # as stored: its options say how the files were spelled
    if not run.encoding.sparse:
        vocabulary.write(draft, {})
        return True
    options = reading.text_options(run.settings)
    try:
        data = open_data(files or run.settings.files, like=run.encoding, labelled=False, **options)
    except DataError as error:
        if files:
            raise
        say(
            f"note: the export has no {vocabulary.NAME}, and its vectors have no ids. The run "
            f"stores none, and its training files cannot be read: {error} To add the ids, name "
            "those files with --files."
        )
        return False
    if data.rows != run.rows:
        say(
            f"note: the run was trained on {run.rows:,} rows, and these files have {data.rows:,}. "
            "The vocabulary has the ids that are in them."
        )
    vocabulary.write(draft, vocabulary.collect(data))
    return True

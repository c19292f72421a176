"""`embedline predict`: a score for each row of a file."""

import contextlib
import csv
import itertools
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...pipelines import EvalPipelineSparseDist
from ...readers import Batches, open_data
from ..checkpoint import load_checkpoint
from ..errors import UserError
from ..files.writing import output
from . import assembly, reading, run_folder

_BATCH_SIZE = 2048
_NUMBER = re.compile(r"-\d+(\.\d+)?([eE][-+]?\d+)?")


def predict(
    checkpoint: Path,
    files: Sequence[str],
    *,
    out: Path | None,
    keep: Sequence[str],
    device: torch.device,
    given: dict[str, Any],
) -> int:
    """Write the scores as CSV, and return how many rows they are. `given` replaces run options."""
    folder, checkpoint = run_folder.find(checkpoint)
    run = run_folder.read(folder)
    if out is not None:
        run_folder.check_outside("--out", out, folder)
    # These options described the training's files and machine, so they do not carry over.
    own: dict[str, Any] = {
        **dict.fromkeys(("table_dir", "encoding", "decimal", "separator")),
        **given,
    }
    settings, encoding = replace(run.settings, **own), run.encoding
    assembly.import_modules(settings.imports)
    data = open_data(files, like=encoding, labelled=False, **reading.text_options(settings))
    if out is not None and out.exists() and any(map(out.samefile, data.paths)):
        raise UserError(f"--out: {out} is one of the input files. Name another.")
    print(data, file=sys.stderr)
    copied = data.cells(keep) if keep else itertools.repeat(())
    names = [label.name for label in encoding.labels]
    scores = ["score"] if len(names) == 1 else [f"{name}_score" for name in names]
    for name in set(scores) & set(keep):
        raise UserError(f"--keep: {name} is the name of the scores. Rename that column.")
    # A cache was sized for the training's batches.
    size = (settings.batch_size if settings.placement != "device" else None) or _BATCH_SIZE
    with assembly.network(settings, encoding) as model, torch.no_grad():
        load_checkpoint(checkpoint, model)
        pipeline = EvalPipelineSparseDist[Any, Any](model.to(device).eval(), None, device)
        with pipeline, output(out) as file:
            writer, batches = (
                csv.writer(file, lineterminator="\n"),
                iter(Batches(data, size, cache_bytes=0)),
            )
            writer.writerow(map(as_text, [*keep, *scores]))
            with contextlib.suppress(StopIteration):
                while True:
                    logits = pipeline.progress(batches).logits
                    values = model.head.predict(logits).reshape(len(logits), -1).cpu().numpy()
                    writer.writerows(
                        (*map(as_text, cells), *row)
                        for row, cells in zip(values.astype(str).tolist(), copied, strict=False)
                    )
    return data.rows


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    is_formula = cell.lstrip().startswith(tuple("=+-@\uff1d\uff0b\uff0d\uff20")) or cell.startswith(
        ("\t", "\r")
    )
    return f"'{cell}" if is_formula and not _NUMBER.fullmatch(cell) else cell

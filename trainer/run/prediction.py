"""`embedline predict`: a score for each row of a file. `load_run` shares its parts."""

import contextlib
import csv
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...pipelines import EvalPipelineSparseDist
from ...readers import Batches, Data, Encoding, open_data
from ..checkpoint import load_checkpoint
from ..errors import UserError
from ..files.writing import output
from ..options.settings import Settings
from . import assembly, reading, run_folder
from .run_folder import Run

_BATCH_SIZE = 2048
_NUMBER = re.compile(r"-\d+(\.\d+)?([eE][-+]?\d+)?")


def open_run(path: Path, given: dict[str, Any]) -> tuple[Path, Path, Run]:
    """Return a run's folder, its checkpoint and its description, with the options of `given`."""
    folder, checkpoint = run_folder.find(path)
    run = run_folder.read(folder)
    # These options described the training's files and machine, so they do not carry over.
    own: dict[str, Any] = {
        **dict.fromkeys(("table_dir", "encoding", "decimal", "separator")),
        **given,
    }
    run = replace(run, settings=replace(run.settings, **own))
    assembly.import_modules(run.settings.imports)
    return folder, checkpoint, run


@contextlib.contextmanager
def trained_network(run: Run, checkpoint: Path, device: torch.device) -> Iterator[Any]:
    """Yield the run's whole model in `eval()` mode. Its disk tables last as long as the scope."""
    with assembly.network(run.settings, run.encoding) as model:
        load_checkpoint(checkpoint, model)
        yield model.to(device).eval()


def score_names(encoding: Encoding) -> list[str]:
    names = [label.name for label in encoding.labels]
    return ["score"] if len(names) == 1 else [f"{name}_score" for name in names]


def score(
    model: Any,
    data: Data,
    settings: Settings,
    device: torch.device,
    take: Callable[[np.ndarray], object],
) -> None:
    """Give `take` the scores of each batch in turn, shaped (rows, tasks)."""
    # A cache was sized for the training's batches.
    size = (settings.batch_size if settings.placement != "device" else None) or _BATCH_SIZE
    batches = Batches(data, size, cache_bytes=0)

    def hand_over(logits: torch.Tensor) -> None:
        take(model.head.predict(logits).reshape(len(logits), -1).cpu().numpy())

    with torch.no_grad():
        if len(batches) == 1:  # a pipeline would overlap nothing, and takes a while to start
            (batch,) = batches
            return hand_over(model(batch.to(device))[1].logits)
        pipeline, source = EvalPipelineSparseDist[Any, Any](model, None, device), iter(batches)
        with pipeline, contextlib.suppress(StopIteration):
            while True:
                hand_over(pipeline.progress(source).logits)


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
    folder, checkpoint, run = open_run(checkpoint, given)
    if out is not None:
        run_folder.check_outside("--out", out, folder)
    settings, encoding = run.settings, run.encoding
    data = open_data(files, like=encoding, labelled=False, **reading.text_options(settings))
    check_is_no_input(out, data.paths)
    print(data, file=sys.stderr)
    copied = data.cells(keep) if keep else itertools.repeat(())
    scores = score_names(encoding)
    for name in set(scores) & set(keep):
        raise UserError(f"--keep: {name} is the name of the scores. Rename that column.")
    with trained_network(run, checkpoint, device) as model, output(out) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(as_text, [*keep, *scores]))

        def write(values: np.ndarray) -> None:
            writer.writerows(
                (*map(as_text, cells), *row)
                for row, cells in zip(values.astype(str).tolist(), copied, strict=False)
            )

        score(model, data, settings, device, write)
    return data.rows


def check_is_no_input(out: Path | None, inputs: Sequence[Path]) -> None:
    if out is not None and out.exists() and any(map(out.samefile, inputs)):
        raise UserError(f"--out: {out} is one of the input files. Name another.")


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    is_formula = cell.lstrip().startswith(tuple("=+-@\uff1d\uff0b\uff0d\uff20")) or cell.startswith(
        ("\t", "\r")
    )
    return f"'{cell}" if is_formula and not _NUMBER.fullmatch(cell) else cell

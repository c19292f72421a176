"""A run's model as a `torch.export` program and as an ONNX file."""

import contextlib
import importlib
import io
import logging
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from ...models import Batch, EmbeddingTables, KeyedIds, to_plain
from ...readers import Encoding
from ..errors import UserError
from ..files.writing import naming_file
from ..run.mistakes import is_mistake
from .export_folder import ONNX, PROGRAM

_MOST_BYTES_IN_ONNX = 1 << 30
"""Larger weights go to a file of their own. An ONNX file ends at 2 GB, with its graph."""
AXES = {"dense": {0: "rows"}, "ids": {0: "count"}, "lengths": {1: "rows"}}
_TRACED_ROWS, _CHECKED_ROWS = 7, (1, 12)


def require_onnx() -> None:
    for name in ("onnx", "onnxscript"):
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise UserError(
                f"The ONNX file needs the package {name} ({error}). Run `pip install onnx "
                "onnxscript`, or leave the file out with --parts torch,vectors."
            ) from None


def trace(model: Any, encoding: Encoding) -> ExportedProgram:
    """Return the program from `(dense, ids, lengths)` to the scores, for any rows and bags."""
    rows = Dim("rows")
    fix = (
        "Its forward must not branch on a tensor's values, or call len() on one: use .shape[0]. "
        "To export the rest, pass --parts vectors."
    )
    with _explaining("torch.export cannot trace the model", fix):
        program = torch.export.export(
            to_plain(model, features=encoding.features),
            _made_up_inputs(model, encoding, _TRACED_ROWS),
            dynamic_shapes={"dense": {0: rows}, "ids": {0: Dim("ids")}, "lengths": {1: rows}},
        )
        _drop_idle_squeezes(program)
        program.graph.eliminate_dead_code()  # a model's own loss, which ONNX may not express
        program.graph_module.recompile()
        _check(program, model, encoding)
    return program


def _drop_idle_squeezes(program: ExportedProgram) -> None:
    """torch lets `squeeze(1)` pass over a wider axis, as in several tasks' logits. ONNX fails."""
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.squeeze.dim):
        if node.meta["val"].dim() == node.args[0].meta["val"].dim():
            node.target, node.args = torch.ops.aten.alias.default, node.args[:1]


def _made_up_inputs(model: Any, encoding: Encoding, rows: int) -> tuple[torch.Tensor, ...]:
    """Return a batch with bags of 0 to 2 ids, which have rows if their table has any."""
    generator, features = torch.Generator().manual_seed(rows), encoding.features
    lengths = (torch.arange(len(features))[:, None] + torch.arange(rows) + 1) % 3
    known: dict[str, torch.Tensor] = {}
    for tables in (each for each in model.modules() if isinstance(each, EmbeddingTables)):
        for table in tables.tables:
            if not known.keys() >= set(table.features):
                every = tables.ids(table.name)
                known |= dict.fromkeys(table.features, every[:: len(every) // 64 + 1].clone())
    ids = []
    for feature, count in zip(features, lengths.sum(1).tolist(), strict=True):
        choice = known[feature] if len(known.get(feature, ())) else lengths.new_zeros(1)
        ids.append(choice[torch.randint(len(choice), (count,), generator=generator)])
    return torch.randn(rows, encoding.dense_features, generator=generator), torch.cat(ids), lengths


@torch.no_grad()
def _check(program: ExportedProgram, model: Any, encoding: Encoding) -> None:
    """Compare on other sizes. A tracer takes whatever Python computes for a constant."""
    module, tasks = program.module(), len(encoding.labels)
    for rows in _CHECKED_ROWS:
        dense, ids, lengths = _made_up_inputs(model, encoding, rows)
        bags = KeyedIds(encoding.features, ids, lengths=lengths.flatten())
        labels = torch.zeros(rows, tasks).squeeze(1)
        wanted = model.head.predict(model(Batch(dense, bags, labels))[1].logits)
        found = module(dense, ids, lengths).reshape(wanted.shape)
        tolerance = 1e-3 * max(1.0, float(wanted.nan_to_num().abs().max()))
        if not torch.allclose(found, wanted, rtol=0, atol=tolerance, equal_nan=True):
            raise UserError(
                "The traced model gives other scores than the model. In eval() mode its forward "
                "must depend only on the batch, through torch's operators."
            )


class _FailingLate(io.FileIO):
    """Raises a write's error only on closing. torch's archive writer would abort the process."""

    _error: BaseException | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and self._error is None:
                rest = rest[super().write(rest) :]
        except BaseException as error:  # a full disk, or Ctrl-C
            self._error = error
        return len(whole)

    def __exit__(self, *details: Any) -> None:
        self.close()
        if self._error is not None:
            raise self._error


def save(
    program: ExportedProgram,
    folder: Path,
    parts: Collection[str],
    axes: dict[str, dict[int, str]],
    output: str,
) -> dict[str, str]:
    """Write the forms that `parts` asks for, and return their files' names."""
    if "torch" in parts:
        save_program(program, folder / PROGRAM)
    if "onnx" in parts:
        save_onnx(program, folder / ONNX, axes, output)
    return {part: name for part, name in (("torch", PROGRAM), ("onnx", ONNX)) if part in parts}


def save_program(program: ExportedProgram, path: Path) -> None:
    with naming_file(path), _FailingLate(path, "w") as file, _quietly():
        torch.export.save(program, file)


def save_onnx(
    program: ExportedProgram, path: Path, axes: dict[str, dict[int, str]], output: str
) -> None:
    """`axes` names the inputs' free axes."""
    import onnx  # an extra

    fix = "To export the rest, pass --parts torch,vectors."
    with _explaining("The model cannot be written as ONNX", fix):
        converted: Any = torch.onnx.export(
            program,
            output_names=[output],
            dynamic_shapes=axes,
            dynamo=True,
            verbose=False,
        )
        for node in converted.model.graph:
            node.metadata_props.clear()  # stack traces, with this machine's paths
        size = sum(each.nbytes for each in program.state_dict.values())
        with naming_file(path):
            converted.save(path, external_data=size > _MOST_BYTES_IN_ONNX)
        onnx.checker.check_model(path, full_check=True)  # the exporter may write an invalid graph


@contextlib.contextmanager
def _explaining(problem: str, fix: str) -> Iterator[None]:
    """Report a failure in one line. A model or head of the user's own may cause any."""
    try:
        with _quietly():
            yield
    except Exception as error:
        if is_mistake(error):
            raise
        cause: BaseException = error
        while cause.__cause__ is not None:  # the ONNX exporter wraps it in pages of advice
            cause = cause.__cause__
        lines = [line.strip() for line in str(cause).splitlines() if line.strip()]
        what = f"{type(cause).__name__}: {''.join(lines[:1]).rstrip('.')}"
        raise UserError(f"{problem} ({what}). {fix}") from error


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn about torch's own insides, and print the whole graph when they fail."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)

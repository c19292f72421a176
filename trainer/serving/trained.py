"""`load_run`: a run's model, for tables in memory."""

import contextlib
import os
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...readers import open_data
from ..errors import CheckpointError, UserError
from ..run import prediction
from ..run.run_folder import Run
from .recommender import Recommender
from .recommending import RankingRun
from .tables_in_memory import require_table


class TrainedModel:
    """The model of a run. Only `load_run` should construct one.

    It may be used in a `with` statement, which closes it. Threads may share it, and take turns.

    Args:
        run: The run's description.
        checkpoint: The folder of the weights.
        device: Where the model runs.

    Attributes:
        model: The torch module, in `eval()` mode.
        encoding: How the columns become its inputs.
        score_names: The name of each task's score, as in the header of `embedline predict`.
    """

    def __init__(self, run: Run, checkpoint: Path, device: torch.device) -> None:
        self._settings, self._device, self._lock = run.settings, device, threading.Lock()
        self.encoding, self.score_names = run.encoding, prediction.score_names(run.encoding)
        scope = contextlib.ExitStack()
        self.model = scope.enter_context(prediction.trained_network(run, checkpoint, device))
        self._close = weakref.finalize(self, scope.close)  # or disk tables would stay behind

    def predict(self, table: Any, *, decimal: str | None = None) -> np.ndarray:
        """Score rows, as `embedline predict` does.

        Args:
            table: A pandas `DataFrame`, an Arrow table, or a dict of columns. It needs the
                training's columns, in any order, but no label.
            decimal: The decimal mark of numbers that are given as text, "." or ",".

        Returns:
            Float32 in the rows' order, shaped (rows,) for one task and (rows, tasks) for several.
            A binary task gives a probability, and a regression its value.

        Raises:
            DataError: A column is missing, or a cell is bad.
            TypeError: `table` is no table.
            ValueError: The model is closed.
        """
        require_table(table)
        data = open_data(table, like=self.encoding, labelled=False, decimal=decimal)
        parts = [np.empty((0, len(self.score_names)), np.float32)]
        with self._lock:  # a pipeline attaches itself to the model
            if not self._close.alive:
                raise ValueError("The model is closed. Call load_run again.")
            prediction.score(self.model, data, self._settings, self._device, parts.append)
        scores = np.concatenate(parts)
        return scores[:, 0] if len(self.score_names) == 1 else scores

    def close(self) -> None:
        """Remove the copies of disk tables now. Otherwise they go with this object."""
        with self._lock:
            self._close()

    def __enter__(self) -> "TrainedModel":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def load_run(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str = "cpu",
    imports: Sequence[str] | None = None,
    table_dir: str | os.PathLike[str] | None = None,
) -> TrainedModel | Recommender:
    """Load the model that `embedline train --out` has saved, in one process.

    Load only runs that you trust: this imports the modules that the run names, and unpickles.

    Args:
        path: A run's folder, or the `best` or `last` inside it. The run's folder means `best`.
        device: Where the model runs.
        imports: The modules or `.py` files that define its head. By default, the run's own.
        table_dir: The folder for the copies of disk tables. By default, the temporary folder.

    Returns:
        A `Recommender` for a run of `--task next-item` or `retrieval`, and else a `TrainedModel`.

    Raises:
        CheckpointError: There is no run at `path`, it is damaged, or its modules do not import.

    Example:
        >>> model = load_run("run")
        >>> model.predict({"user_id": ["u1", "u2"], "item_id": ["i7", "i7"], "price": [9.5, None]})
    """
    given: dict[str, Any] = {"table_dir": table_dir and os.fspath(table_dir)}
    if imports is not None:
        given["imports"] = [imports] if isinstance(imports, str) else list(map(os.fspath, imports))
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus):  # building the model sets the run's seed
            folder, checkpoint, run = prediction.open_run(Path(path), given)
            if run.settings.task != "click":
                return Recommender(RankingRun(run, folder, checkpoint, torch.device(device)))
            return TrainedModel(run, checkpoint, torch.device(device))
    except UserError as error:  # which is the commands' own, and not public
        raise CheckpointError(str(error)) from error.__cause__

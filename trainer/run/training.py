"""One rank of `embedline train`: from its options to its result."""

import contextlib
import shlex
from pathlib import Path
from typing import Any

from ...common.launcher import Terminated
from ..errors import UserError
from ..options import stored_settings
from ..options.settings import Settings
from . import assembly, lost_ranks, run_folder, table_folders
from .epochs import EpochLoop
from .history import History
from .launch import Rank
from .progress import Progress, metrics_line
from .tasks.base import Task
from .tasks.clicks import ClickTask
from .tasks.ranking import RankingTask

RESULT_VERSION = 1


def train(settings: Settings, rank: Rank) -> dict[str, Any]:
    """Return the result, as `--json` writes it. After a SIGTERM, save and raise `Terminated`."""
    with contextlib.ExitStack() as scope:
        if out := settings.out:
            rank.run_on_first(lambda: scope.enter_context(run_folder.claimed(Path(out), settings)))
        assembly.import_modules(settings.imports)
        progress = Progress(rank.number == 0, settings.json == "-", settings.tensorboard)
        scope.callback(progress.close)
        kind = ClickTask if settings.task == "click" else RankingTask
        task = kind(settings, rank, progress.say)
        settings, folder = task.run.settings, _folder_for_checkpoints(task, rank, scope)
        with task.network() as network:
            model = assembly.place_model(network, settings, rank.device, rank.count)
            optimizer = assembly.optimizer(model, settings, rank.device, len(task.train))
            options = {"loader": task.train, **task.pipeline_options()}
            with assembly.pipeline(model, optimizer, settings, rank.device, **options) as pipeline:
                loop = EpochLoop(task, rank, progress, model, optimizer, pipeline, folder)
                with lost_ranks.naming_lost_rank(pipeline, rank.group):
                    history, test = loop.run(), loop.test()
    if loop.is_stopped:
        raise Terminated(_after_stopping(settings, pipeline.status().batches), on_all_ranks=True)
    _sum_up(settings, history, test, progress)
    return {
        "format_version": RESULT_VERSION,
        "rows": task.run.rows,
        **task.facts(),
        "valid": history.epochs[history.best - 1]["valid"],
        **({} if task.test is None else {"test": test}),
        "best_epoch": history.best,
        "epochs": history.epochs,
        "skipped_steps": pipeline.status().skipped,
        "samples_per_second": progress.samples / progress.seconds if progress.seconds else None,
        "ranks": rank.count,
        "settings": stored_settings.to_dict(settings),
        "encoding": task.run.click_encoding and task.run.click_encoding.to_dict(),
    }


def _folder_for_checkpoints(task: Task, rank: Rank, scope: contextlib.ExitStack) -> Path | None:
    """A test needs the best epoch's checkpoint, even if the run is not kept."""
    if (out := task.run.settings.out) or task.test is None:
        return Path(out) if out else None
    folder = Path(rank.run_on_first(lambda: scope.enter_context(table_folders.temporary(None))))
    if rank.is_true_on_any(not folder.exists()):
        raise UserError("On several hosts, the test needs an --out that all of them share.")
    return folder


def _sum_up(
    settings: Settings, history: History, test: dict[str, Any] | None, progress: Progress
) -> None:
    if valid := history.epochs[history.best - 1]["valid"]:
        progress.say(f"best is epoch {history.best}: {metrics_line(valid)}")
        if history.best == len(history.epochs):
            progress.say("the last epoch is the best, so more --epochs may give a better model")
    if test:
        progress.say(f"test of epoch {history.best}: {metrics_line(test)}")
    progress.say(
        f"saved in {settings.out}" if settings.out else "not saved; for that, pass --out DIR"
    )


def _after_stopping(settings: Settings, batches: int) -> str:
    then = "not saved; for that, pass --out DIR"
    if settings.out:
        then = f"saved in {settings.out}; to go on, pass --resume {shlex.quote(settings.out)}"
    return f"stopped by SIGTERM after {batches:,} batches; {then}"

"""One rank of `embedline train`: from its options to its result."""

import contextlib
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...common.devices import is_gpu
from ...common.launcher import Terminated
from ...readers import Data
from ..errors import UserError
from ..options import stored_settings
from ..options.defaults import with_defaults
from ..options.settings import Settings
from . import assembly, lost_ranks, reading, run_folder, table_folders, vocabulary
from .divergence import DivergenceCheck
from .epochs import EpochLoop
from .history import History
from .launch import Rank
from .progress import Progress, metrics_line
from .run_folder import Run

RESULT_VERSION = 1


def train(settings: Settings, rank: Rank) -> dict[str, Any]:
    """Return the result, as `--json` writes it. After a SIGTERM, save and raise `Terminated`."""
    with contextlib.ExitStack() as scope:
        if out := settings.out:
            rank.run_on_first(lambda: scope.enter_context(run_folder.claimed(Path(out), settings)))
        assembly.import_modules(settings.imports)
        progress = Progress(rank.number == 0, settings.json == "-", settings.tensorboard)
        scope.callback(progress.close)
        files = rank.run_on_first(lambda: reading.open_files(settings, progress.say))
        data, spellings = files.train, dict[str, Any]()
        # Store the files themselves: a folder may hold others when the run is resumed.
        settings = replace(settings, ranks=rank.count, files=list(map(str, data.paths)))
        settings = with_defaults(settings, data.rows, len(data.encoding.features), rank.count)
        loaders = reading.make_loaders(settings, files, rank)
        rank.run_on_first(lambda: spellings.update(_new_vocabulary(settings, data)))
        valid_checksum = files.valid.checksum if files.valid else None
        run = Run(settings, data.encoding, data.rows, data.checksum, valid_checksum)
        folder = _folder_for_checkpoints(settings, rank, scope)
        if is_gpu(rank.device) and assembly.keeps_tables_on_host(settings, data.encoding):
            progress.say("  note: growing tables stay in host memory. --table-rows lifts that")
        with assembly.network(settings, data.encoding, rank.count) as network:
            head, labels = (
                network.head,
                rank.run_on_first(lambda: reading.some_labels(settings, data)),
            )
            head.calibrate(labels)
            check = DivergenceCheck(head, labels)
            model = assembly.place_model(network, settings, rank.device, rank.count)
            optimizer = assembly.optimizer(model, settings, rank.device, len(loaders.train))
            with assembly.pipeline(
                model, optimizer, settings, rank.device, loaders.train
            ) as pipeline:
                loop = EpochLoop(
                    run, rank, progress, model, head, optimizer, pipeline, check, folder, spellings
                )
                with lost_ranks.naming_lost_rank(pipeline, rank.group):
                    history = loop.run(loaders.train, loaders.valid)
                    test = None if loaders.test is None else loop.test(loaders.test)
    if loop.is_stopped:
        raise Terminated(_after_stopping(settings, pipeline.status().batches), on_all_ranks=True)
    _sum_up(settings, history, test, progress)
    return {
        "format_version": RESULT_VERSION,
        "rows": data.rows,
        "train_rows": loaders.train.rows,
        "valid_rows": 0 if loaders.valid is None else loaders.valid.rows,
        "valid": history.epochs[history.best - 1]["valid"],
        **({} if loaders.test is None else {"test_rows": loaders.test.rows, "test": test}),
        "best_epoch": history.best,
        "epochs": history.epochs,
        "skipped_steps": pipeline.status().skipped,
        "samples_per_second": progress.samples / progress.seconds if progress.seconds else None,
        "ranks": rank.count,
        "settings": stored_settings.to_dict(settings),
        "encoding": data.encoding.to_dict(),
    }


def _new_vocabulary(settings: Settings, data: Data) -> dict[str, Any]:
    """Return what the run's folder must get, if anything."""
    if not settings.out or (settings.resume and Path(settings.out, vocabulary.NAME).exists()):
        return {}
    earlier = run_folder.find(Path(settings.start_from))[0] if settings.start_from else None
    return vocabulary.collect(data, earlier)


def _folder_for_checkpoints(
    settings: Settings, rank: Rank, scope: contextlib.ExitStack
) -> Path | None:
    """`--test` needs the best epoch's checkpoint, even if the run is not kept."""
    if settings.out or not settings.test:
        return Path(settings.out) if settings.out else None
    folder = Path(rank.run_on_first(lambda: scope.enter_context(table_folders.temporary(None))))
    if rank.is_true_on_any(not folder.exists()):
        raise UserError("On several hosts, --test needs an --out that all of them share.")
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

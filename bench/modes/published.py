"""SASRec and the two-tower model with no flags, against published figures and against two peers."""

import contextlib
import functools
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from ... import models
from ...pipelines import CustomStage, PipelineSchedule, TrainPipelineSparseDist
from ...readers import DataError, EventBatches, open_events
from ...trainer import integration as trainer
from .. import host
from ..measuring import launch
from ..reporting import report as workload_report
from ..settings import BenchError, Settings
from . import whole_runs
from .padded_peer import PaddedSASRec, padded

FORMAT_VERSION = 1
_FILES = "amazon-beauty/sequences.txt", "gowalla/train.txt", "gowalla/test.txt"
_TITLES = {"beauty": "Amazon Beauty", "gowalla": "Gowalla"}
_PUBLISHED = {
    "beauty": "SASRec 0.0605 / 0.0318, by the authors of S3-Rec",
    "gowalla": "recall@20 of MF-BPR 0.1627 and of LightGCN 0.1820, by BARS",
}
_LOSS_TOLERANCE = 1e-4


def measure(workload: Settings, folder: Path) -> dict[str, Any]:
    """`workload` has the settings of the `sequence` workload."""
    if host.under_torchrun() or not workload.peers:
        raise BenchError("--published needs TorchRec, and takes no --no-peers and no torchrun.")
    with tempfile.TemporaryDirectory(prefix="embedline-bench-") as scratch:
        beauty, train, test = (
            _as_events(folder / name, Path(scratch, f"{at}.csv")) for at, name in enumerate(_FILES)
        )
        # First, while this process has no threads that could disturb the ranks.
        sequence = workload_report.build(workload, launch.measure(workload) or {})
        if workload.threads:
            torch.set_num_threads(workload.threads)
        runs = {
            "beauty": _train(workload, files=[beauty], task="next-item"),
            "gowalla": _train(workload, files=[train], test=[test], task="retrieval"),
        }
        epoch = _time_epochs(beauty, runs["beauty"]["settings"], workload.rounds)
    is_same = math.isclose(*epoch["losses"].values(), rel_tol=_LOSS_TOLERANCE)
    return {
        "format_version": FORMAT_VERSION,
        "ok": is_same and sequence["ok"],
        "runs": runs,
        "epoch": {**epoch, "loss_matches": is_same},
        "sequence": sequence,
    }


def _as_events(source: Path, target: Path) -> str:
    """Turn lines of a user and its items into a CSV file with one event a row."""
    if not source.is_file():
        raise BenchError(f"--published: there is no {source}. docs/benchmark.md names its source.")
    with open(source, "rb") as lines, open(target, "wb") as file:
        file.write(b"user,item\n")
        for user, *items in filter(None, map(bytes.split, lines)):
            file.writelines(b"%s,%s\n" % (user, item) for item in items)
    return str(target)


def _train(settings: Settings, **given: Any) -> dict[str, Any]:
    start = time.perf_counter()
    try:
        result = whole_runs.train(settings, **given)
    except (trainer.UserError, DataError) as error:
        raise BenchError(f"--published: {error}") from None
    return {**result, "seconds": time.perf_counter() - start}


def _time_epochs(file: str, options: dict[str, Any], rounds: int) -> dict[str, Any]:
    """Time epochs of the model that `options` describe, through a pipeline and padded."""
    events = open_events(file).split(2)[0]
    loader = EventBatches(events, options["batch_size"], max_length=options["max_length"])
    sampler = models.NegativeSampler(events.item_counts(), options["negatives"])
    keys = "history", "target", "negative"
    table = models.Table(
        "item", None, options["dim"], features=keys, pooling=None, init=options["table_init"]
    )
    tables = models.EmbeddingTables([table], models.TableOptimizer("adam", options["table_lr"]))
    shape = {name: options[name] for name in ("max_length", "blocks", "dropout", "temperature")}
    model = models.SASRec(tables, **shape)
    optimizer = models.make_optimizer(model, torch.optim.AdamW, lr=options["lr"])

    def with_negatives(schedule: PipelineSchedule) -> PipelineSchedule:
        stage = CustomStage("negatives", sampler, reads="host_batch", writes="host_batch")
        return schedule.insert(stage, after="load")

    def our_epoch() -> None:
        pipeline: Any = TrainPipelineSparseDist(model, optimizer, "cpu", schedule=with_negatives)
        with pipeline, contextlib.suppress(StopIteration):
            batches = iter(loader)
            while True:
                pipeline.progress(batches)

    our_epoch()  # gives the items their rows, and compiles
    rows = tables.read("item", torch.arange(len(events.item_ids)))
    peer, batches = PaddedSASRec(model, rows, shape["max_length"]), [*map(sampler, loader)]
    with torch.no_grad():
        losses = {
            "embedline": model.eval()(batches[0])[0],
            "padded": peer.eval()(padded(batches[0])),
        }
    model.train()
    peer.train()
    peer_optimizer = torch.optim.AdamW(peer.parameters(), options["lr"], fused=True)
    peer_epoch = functools.partial(_padded_epoch, peer, peer_optimizer, [*map(padded, batches)])
    peer_epoch()
    return {
        "losses": {name: float(loss) for name, loss in losses.items()},
        "seconds": whole_runs.in_turn({"embedline": our_epoch, "padded": peer_epoch}, rounds),
    }


def _padded_epoch(peer: PaddedSASRec, optimizer: torch.optim.Optimizer, batches: list[Any]) -> None:
    for batch in batches:
        optimizer.zero_grad()
        peer(batch).backward()
        optimizer.step()


def render(report: dict[str, Any]) -> str:
    lines = []
    for name, run in report["runs"].items():
        values = " / ".join(f"{value:.4f}" for value in run["test"].values())
        lines.append(
            f"{_TITLES[name]}, {' / '.join(run['test'])}: {values}, in {run['seconds']:.0f} s and "
            f"{len(run['epochs'])} epochs. Published: {_PUBLISHED[name]}."
        )
    ours, theirs = report["epoch"]["seconds"].values()
    lines.append(
        "An epoch of SASRec, against the same model padded, in plain PyTorch: "
        f"{whole_runs.speed_text(ours, theirs)}, "
        f"{statistics.median(ours):.1f} s against {statistics.median(theirs):.1f}. "
        f"The loss {'is the same' if report['epoch']['loss_matches'] else 'DIFFERS'}."
    )
    return "\n".join([*lines, "", workload_report.render(report["sequence"])])

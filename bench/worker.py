"""One rank of one pass: it runs the contenders in turn."""

import contextlib
import datetime
import gc
import json
import os
import platform
import signal
import statistics
import sys
import traceback
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from embedline.models import Table
from embedline.models.installation import InstallationError
from embedline.pipelines import TrainPipeline
from embedline.readers.criteo import DataError

from . import torchrec_adapter
from .contenders import PLAIN, Contender, contenders
from .launch import under_torchrun
from .loops import StaleLoop
from .meters import Clock, Meter, PeakMemory
from .settings import DENSE_FEATURES, TAIL, BenchError, Settings, Setup
from .subjects import Subject, Subjects

_TIMEOUT = datetime.timedelta(minutes=5)
_MEMORY_STEPS = 10


class Pass:
    def __init__(self, settings: Settings, device: torch.device, loader_seconds: float) -> None:
        workload = settings.workload
        tables = tuple(
            Table(f"C{n + 1}", workload.rows, workload.dim) for n in range(workload.tables)
        )
        setup = Setup(
            device, dist.get_rank(), workload.ranks, workload.batch_size, DENSE_FEATURES, tables
        )
        self._settings, self._device, self._loader_seconds = settings, device, loader_seconds
        self._subjects = Subjects(settings, setup)
        self._contenders = contenders(settings)
        # A group of its own, which a contender that fails in mid-collective cannot disturb.
        self._control = dist.new_group(backend="gloo", timeout=_TIMEOUT)

    def time(self) -> dict[str, Any]:
        settings = self._settings
        # The first run in a process pays for page faults and code generation.
        plain = self._run(PLAIN.running, Clock, min(settings.steps, 10))
        self._loader_seconds = (
            settings.workload.loader_wait * statistics.median(plain["readings"]) / 1000
        )
        runs = self._take_turns("time", Clock, settings.steps, settings.rounds)
        log = self._subjects.log
        return {
            "runs": runs,
            "stale_losses": self._stale_losses(runs),
            "loader_seconds": self._loader_seconds,
            "data_rows": len(log.labels) if log else None,
            "own_batches": self._subjects.uses_own_batches,
            "environment": _environment(self._device),
        }

    def memory(self) -> dict[str, Any]:
        steps = min(self._settings.steps, _MEMORY_STEPS)
        self._run(PLAIN.running, PeakMemory, 1)
        return {"runs": self._take_turns("memory", PeakMemory, steps, rounds=1)}

    def _take_turns(
        self, label: str, meter: Callable[[torch.device], Meter], steps: int, rounds: int
    ) -> list[dict[str, Any]]:
        runs: dict[Contender, list[dict[str, Any]]] = {each: [] for each in self._contenders}
        # Every other round goes backwards, so that a drift in the machine's speed favours nobody.
        turns = [each for n in range(rounds) for each in self._contenders[:: -1 if n % 2 else 1]]
        bar = tqdm(turns, label, unit="run", leave=False, disable=dist.get_rank() != 0)
        for contender in bar:
            bar.set_postfix_str(contender.name)
            if not any("error" in run for run in runs[contender]):
                may_fail = contender is not PLAIN
                runs[contender].append(self._run(contender.running, meter, steps, may_fail))
        return [{**vars(each), "name": each.name, "rounds": runs[each]} for each in runs]

    def _stale_losses(self, runs: list[dict[str, Any]]) -> list[float] | None:
        """Run the reference for SemiSync, stale in the modules that it looked up ahead."""
        for contender, run in zip(self._contenders, runs, strict=True):
            if contender.is_stale and "calls" in (first := run["rounds"][0]):
                stale = {call["module"] for call in first["calls"] if "lookup" in call["ahead"]}
                break
        else:
            return None

        def running(subject: Subject, device: torch.device) -> Any:
            return contextlib.nullcontext(
                StaleLoop(subject.model, subject.optimizer, device, stale)
            )

        losses: list[float] = self._run(running, Clock, self._settings.steps)["losses"]
        return losses

    def _run(
        self,
        running: Callable[[Subject, torch.device], Any],
        make_meter: Callable[[torch.device], Meter],
        steps: int,
        may_fail: bool = False,
    ) -> dict[str, Any]:
        """Run one contender on a fresh subject. Each reading is the worst rank's."""
        gc.unfreeze()
        gc.collect()
        subject = self._subjects.build()
        gc.freeze()  # a full collection takes as long as several steps, and hits whoever is on
        dist.barrier(self._control)
        try:
            mine = self._train(running, subject, make_meter(self._device), steps)
        except Exception as error:
            if not may_fail:
                raise
            mine = {"error": " ".join(f"{type(error).__name__}: {error}".split())}
        ranks: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, mine, self._control)
        if failed := [rank for rank in ranks if "error" in rank]:
            return dict(failed[0])
        readings = [max(step) for step in zip(*(rank["readings"] for rank in ranks), strict=True)]
        total = max(sum(rank["readings"]) for rank in ranks)
        losses = [rank["losses"] for rank in ranks]
        return {**ranks[0], "readings": readings, "total": total, "losses": losses}

    def _train(self, running: Any, subject: Subject, meter: Meter, steps: int) -> dict[str, Any]:
        warmup, last = self._settings.warmup, {}

        def note_loss(module: Any, arguments: Any, result: Any) -> None:
            if not (isinstance(result, tuple | list) and len(result) == 2):
                raise BenchError("The model's forward must return (losses, output).")
            last["losses"] = result[0].detach()

        subject.model.register_forward_hook(note_loss)
        batches = subject.feed(warmup + steps + TAIL, self._loader_seconds)
        with running(subject, self._device) as loop:
            for step in range(warmup + steps + TAIL):
                if warmup <= step <= warmup + steps:
                    meter.mark()
                loop.progress(batches)
            result = {"readings": meter.readings(), "losses": last["losses"].sum().item()}
            if isinstance(loop, TrainPipeline):
                explanation = loop.explain()
                result.update(calls=[vars(call) for call in explanation], lanes=explanation.lanes)
        return result


def _environment(device: torch.device) -> dict[str, Any]:
    packages = {"torch": str(torch.__version__)}
    for name in ("torchrec", "fbgemm-gpu", "fbgemm-gpu-cpu"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "machine": platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "threads_per_rank": torch.get_num_threads(),
        "python": platform.python_version(),
        "packages": packages,
    }


def _start_rank(settings: Settings, job: Path) -> torch.device:
    rank, ranks = int(os.environ["RANK"]), settings.workload.ranks
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // local_ranks))
    gpus, device = torch.cuda.device_count(), torch.device("cpu")
    if settings.device == "cuda" or (settings.device == "auto" and gpus):
        if gpus < local_ranks or settings.workload.link_gbit:
            raise BenchError(
                f"This run needs {local_ranks} GPUs and no slow link; there are {gpus} GPUs. "
                "Change --ranks or --link-gbit, or pass --device cpu."
            )
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    store: dist.Store
    if under_torchrun():
        shared = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"embedline/{restart}/{job.parent.name}", shared)
    else:
        store = dist.FileStore(str(job.with_name("store")), ranks)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=_TIMEOUT)
    return device


def main(job: Path) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the launcher reports Ctrl-C, once
    order, rank = json.loads(job.read_text()), os.environ["RANK"]
    settings = Settings.from_json(order["settings"])
    torchrec_adapter.quieten()
    try:
        run = Pass(settings, _start_rank(settings, job), order["loader_seconds"] or 0)
        result = run.time() if order["pass"] == "time" else run.memory()
    except Exception as error:
        is_explained = isinstance(error, BenchError | DataError | InstallationError)
        message = str(error) if is_explained else f"rank {rank} failed:\n{traceback.format_exc()}"
        job.with_name(f"error-{rank}.txt").write_text(message.rstrip())
        sys.stderr.flush()
        os._exit(2)  # an orderly exit would wait for the other ranks
    if rank == "0" or under_torchrun():
        job.with_name("result.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()
    return 0

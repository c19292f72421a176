"""One rank of one pass: it runs the contenders in turn."""

import contextlib
import datetime
import gc
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ...common.launcher import RankInfo, process_group
from ...common.threads import usable_cores
from ...models import StorageError, Table
from ...models.integration import InstallationError
from ...readers import DataError
from .. import host, ratios, torchrec_adapter
from ..settings import DENSE_FEATURES, MODELS, TAIL_BATCHES, BenchError, Settings, Setup
from ..training import work
from ..training.contenders import Contender, contenders
from ..training.subjects import Subject, SubjectFactory
from . import machine, soak, stored
from .meters import Clock, Meter, PeakMemory
from .stepping import Stepper, lead_in

MISTAKES = (BenchError, DataError, InstallationError, StorageError)
"""The errors that are reported without a traceback."""
_TIMEOUT = datetime.timedelta(minutes=5)
_BLOCK_MS, _LEAST_BLOCK = 100, 4
_RATE_SHARE, _RATE_SECONDS = 0.005, 0.15
"""Each of the machine's rates is measured for this share of the rounds' time, up to a limit."""
Turn = Callable[[Contender], dict[str, Any]]
"""Runs a row for one round, and returns the readings of all ranks."""


class Pass:
    """Runs the rows on this rank. `time`, `memory` and `soak` are the three passes."""

    def __init__(
        self, settings: Settings, device: torch.device, loader_seconds: float, folder: Path
    ) -> None:
        workload = settings.workload
        tables = tuple(
            Table(f"C{n + 1}", workload.rows, workload.dim) for n in range(workload.tables)
        )
        setup = Setup(
            device, dist.get_rank(), workload.ranks, workload.batch_size, DENSE_FEATURES, tables
        )
        self._settings, self._device, self._loader_seconds = settings, device, loader_seconds
        self._subjects = SubjectFactory(settings, setup, folder)
        self._contenders = contenders(settings)
        self._plain = self._contenders[0]
        # A group of its own, which a contender that fails in mid-collective cannot disturb.
        self._control = dist.new_group(backend="gloo", timeout=_TIMEOUT)

    def time(self) -> dict[str, Any]:
        settings = self._settings
        # The first run in a process pays for page faults and code generation.
        with self._subjects.build("") as subject:
            first = self._train(self._plain, subject, Clock, min(settings.steps, 10))["readings"]
            has_floor = settings.model in MODELS
            flops = work.count_flops(settings, subject.model) if has_floor else 0
            ids = work.distinct_ids(next(subject.batches())) if has_floor else []
        del subject
        _freeze_libraries()
        if settings.workload.loader_wait:
            step = statistics.median(self._run(self._plain, Clock, settings.steps)["readings"])
            self._loader_seconds = settings.workload.loader_wait * step / 1000
        steps, in_blocks = settings.steps, self._suits_blocks()
        with contextlib.ExitStack() as scope:
            turn: Turn = partial(self._run, make_meter=Clock, steps=steps)
            if in_blocks:
                fitting = round(_BLOCK_MS / statistics.median(first))
                steps = min(steps, max(fitting, _LEAST_BLOCK, lead_in(settings)))
                turn = self._start_all(scope, steps)
            runs, timing = self._take_turns(turn)
        # The reference ends where a row's first turn does, and it runs a tail of its own.
        stale_steps = lead_in(settings) + steps - TAIL_BATCHES if in_blocks else steps
        seconds = min(_RATE_SHARE * timing["seconds"], _RATE_SECONDS)
        rates = machine.measure(self._device, self._control, settings.table_bytes, seconds)
        needed = None
        if has_floor:
            # After all timing: a large message leaves gloo's thread with an OpenMP team, and
            # torch's threads then sleep between operators, which can double a short step.
            needed = {"flops": flops, "bytes": work.count_bytes(settings, self._of_each_rank(ids))}
        return {
            "runs": runs,
            "timing": {**timing, "in_blocks": in_blocks, "steps": steps},
            "machine": rates,
            "stale_losses": self._stale_losses(runs, stale_steps),
            "work": needed,
            "loader_seconds": self._loader_seconds,
            **self._facts(),
        }

    def soak(self) -> dict[str, Any]:
        memory: dict[str, list[Any]] = {}
        ours = [each for each in self._contenders if each.source == "embedline"]
        for each in _with_progress(ours, "soak"):
            with self._subjects.build(each.variant) as subject:
                with each.running(subject, self._device) as pipeline:
                    mine = soak.run(pipeline, subject, self._device, self._settings.soak or 0)
                memory[each.name] = self._of_each_rank(mine)
        return {"memory": memory, **self._facts()}

    def _facts(self) -> dict[str, Any]:
        log = self._subjects.log
        return {
            "data_rows": len(log.labels) if log else None,
            "own_batches": self._subjects.uses_own_batches,
            "environment": _environment(self._device),
        }

    def memory(self) -> dict[str, Any]:
        if self._device.type == "cpu" and not host.has_resident_peak():
            return {"runs": None}  # the report says so
        # This loads the libraries and kernels, for each precision.
        for contender in self._contenders[: 4 if self._settings.compare_autocast else 2]:
            self._run(contender, PeakMemory, 1)
        _freeze_libraries()
        runs = self._empty_runs()
        for contender in _with_progress(self._contenders, "memory"):
            measured = self._run(contender, PeakMemory, self._settings.memory_steps)
            runs[contender]["rounds"].append(measured)
        return {"runs": list(runs.values())}

    def _empty_runs(self) -> dict[Contender, ratios.Run]:
        return {each: {**stored.contender_to_json(each), "rounds": []} for each in self._contenders}

    def _take_turns(self, turn: Turn) -> tuple[list[ratios.Run], dict[str, Any]]:
        """Run rounds until there are enough, and return the rows' readings and what ended them."""
        runs, start, number, ended_by = self._empty_runs(), time.monotonic(), 0, None
        while not ended_by:
            # Every other round goes backwards, so that a drift in the machine's speed favours none.
            order, number = self._contenders[:: -1 if number % 2 else 1], number + 1
            for contender in _with_progress(order, f"round {number}"):
                if not ratios.error_of(rounds := runs[contender]["rounds"]):
                    rounds.append(turn(contender))
            seconds = max(self._of_each_rank(time.monotonic() - start))  # so that all stop alike
            ended_by = ratios.why_to_stop(self._settings, list(runs.values()), seconds)
        return list(runs.values()), {"ended_by": ended_by, "rounds": number, "seconds": seconds}

    def _suits_blocks(self) -> bool:
        """Return whether all rows can stay built at once, and rest between their turns.

        A user's models may share state, a cache's files are written back in the rests, and
        compiled models share a limit.
        """
        settings = self._settings
        needed = (len(self._contenders) + 1) * settings.table_bytes
        suits = (
            settings.time_limit is not None
            and settings.is_built_in
            and self._device.type == "cpu"
            and settings.workload.placement == "device"
            and not settings.compile
            and needed < 0.75 * host.free_bytes()
        )
        return all(self._of_each_rank(suits))

    def _start_all(self, scope: contextlib.ExitStack, steps: int) -> Turn:
        """Build and warm up every row, and return the function that runs a block of one."""
        steppers: dict[Contender, Stepper] = {}

        def start(contender: Contender, subject: Subject, own: contextlib.ExitStack) -> Any:
            loop = own.enter_context(contender.running(subject, self._device))
            steppers[contender] = self._stepper(contender, subject, loop, None)
            steppers[contender].advance(self._settings.workload.warmup)
            steppers[contender].pause()
            return {}

        def block(stepper: Stepper) -> dict[str, Any]:
            measured = stepper.measure(Clock(self._device), lead_in(self._settings), steps, 0)
            return {**measured, **stepper.facts()}

        failures = {}
        for contender in _with_progress(self._contenders, "building"):
            own = scope.enter_context(contextlib.ExitStack())
            subject = own.enter_context(self._subjects.build(contender.variant))
            if failure := _failure(
                self._attempt(contender, partial(start, contender, subject, own))
            ):
                failures[contender] = failure
                steppers.pop(contender, None)
                own.close()
        _freeze_libraries()  # a row must not pay for collections that visit the others' models
        return lambda contender: (
            failures.get(contender)
            or _worst(self._attempt(contender, partial(block, steppers[contender])))
        )

    def _stale_losses(self, runs: list[ratios.Run], steps: int) -> dict[str, list[float]]:
        """Return the reference of each SemiSync row: a loop that is stale where it looked ahead."""
        semi_sync = [
            (contender, run["rounds"][0])
            for contender, run in zip(self._contenders, runs, strict=True)
            if contender.is_stale and "error" not in run["rounds"][0]
        ]
        calls = [call for _, first in semi_sync for call in first.get("calls", ())]
        stale = frozenset(call["module"] for call in calls if "lookup" in call["ahead"])
        loop = Contender("plain", stale_modules=stale)
        loops = {
            each.name: replace(loop, variant=each.variant, autocast=each.autocast)
            for each, _ in semi_sync
        }
        losses = {
            each: self._run(each, Clock, steps)["losses"] for each in dict.fromkeys(loops.values())
        }
        return {name: losses[each] for name, each in loops.items()}

    def _run(
        self, contender: Contender, make_meter: Callable[[torch.device], Meter], steps: int
    ) -> dict[str, Any]:
        """Run one contender on a fresh subject."""
        gc.collect()
        with self._subjects.build(contender.variant) as subject:
            return self._train(contender, subject, make_meter, steps)

    def _train(
        self,
        contender: Contender,
        subject: Subject,
        make_meter: Callable[[torch.device], Meter],
        steps: int,
    ) -> dict[str, Any]:
        def train() -> dict[str, Any]:
            meter, warmup = make_meter(self._device), self._settings.workload.warmup
            with contender.running(subject, self._device) as loop:
                stepper = self._stepper(contender, subject, loop, warmup + steps + TAIL_BATCHES)
                result = {**stepper.measure(meter, warmup, steps, TAIL_BATCHES), **stepper.facts()}
                if isinstance(meter, PeakMemory):
                    result["reserved_bytes"] = meter.reserved_bytes()
            if caches := [c for each in subject.own_tables() for c in each.cache_stats().values()]:
                result["cache"] = stored.cache_totals_to_json(caches)
            return result

        return _worst(self._attempt(contender, train))

    def _stepper(
        self, contender: Contender, subject: Subject, loop: Any, batch_count: int | None
    ) -> Stepper:
        link_gbit = self._settings.workload.link_gbit
        return Stepper(contender, subject, loop, batch_count, self._loader_seconds, link_gbit)

    def _attempt(
        self, contender: Contender, job: Callable[[], dict[str, Any]]
    ) -> list[dict[str, Any]]:
        """Return each rank's result of `job`, or its error. Only a plain loop's error is raised."""
        dist.barrier(self._control)
        try:
            mine = job()
        except Exception as error:
            if contender.source == "plain":
                raise
            mine = {"error": " ".join(f"{type(error).__name__}: {error}".split())}
        return self._of_each_rank(mine)

    def _of_each_rank(self, value: Any) -> list[Any]:
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, self._control)
        return values


def _failure(ranks: list[dict[str, Any]]) -> dict[str, Any] | None:
    return next((rank for rank in ranks if "error" in rank), None)


def _worst(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    """Join the ranks' results. Each reading is the worst rank's."""
    if failure := _failure(ranks):
        return failure
    readings = [max(step) for step in zip(*(rank["readings"] for rank in ranks), strict=True)]
    worst = {"readings": readings, "total": max(sum(rank["readings"]) for rank in ranks)}
    by_rank = {key: [rank.get(key) for rank in ranks] for key in ("losses", "timeline")}
    if ranks[0].get("reserved_bytes") is not None:
        worst["reserved_bytes"] = max(rank["reserved_bytes"] for rank in ranks)
    return {**ranks[0], **worst, **by_rank}


def _with_progress(turns: Sequence[Contender], label: str) -> Iterator[Contender]:
    # A checkout runs without the package's dependencies.
    if dist.get_rank() or not (sys.stderr.isatty() and find_spec("tqdm")):
        yield from turns
        return
    from tqdm import tqdm

    for contender in (bar := tqdm(turns, label, unit="row", leave=False)):
        bar.set_postfix_str(contender.name)
        yield contender


def _freeze_libraries() -> None:
    """Keep the libraries' objects out of garbage collections, which would take several steps."""
    gc.collect()
    gc.freeze()


def _environment(device: torch.device) -> dict[str, Any]:
    packages = {"torch": str(torch.__version__)}
    for name in ("torchrec", "fbgemm-gpu", "fbgemm-gpu-cpu", *["triton"] * (device.type == "cuda")):
        with contextlib.suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "machine": platform.machine(),
        "cores": usable_cores(),
        "threads_per_rank": torch.get_num_threads(),
        "python": platform.python_version(),
        "packages": packages,
    }


def choose_device(settings: Settings, local_ranks: int) -> torch.device:
    """Return this rank's device, or refuse a run that the GPUs cannot serve."""
    gpus = process_group.usable_gpus()
    if settings.device == "cpu" or (settings.device == "auto" and not gpus):
        return torch.device("cpu")
    if not gpus:
        raise BenchError(
            "--device cuda: torch can use no GPU. Check the driver and torch's build, or pass "
            "--device cpu."
        )
    if gpus < local_ranks or settings.workload.link_gbit:
        raise BenchError(
            f"This run needs {local_ranks} GPUs and no slow link; there are {gpus} GPUs. "
            "Change --ranks or --link-gbit, or pass --device cpu."
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def _join(settings: Settings, info: RankInfo, name: str) -> torch.device:
    """Set this process up as a rank of the pass `name`, and return its device."""
    process_group.set_threads(info, settings.threads)
    device = choose_device(settings, info.local_world_size)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = None
    if info.store_path is None:  # all passes and restarts share torchrun's store
        shared = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"embedline/{restart}/{name}", shared)
    process_group.init_process_group(info, device, store, _TIMEOUT)
    return device


def run_pass(
    name: str, settings: Settings, loader_seconds: float, folder: Path, info: RankInfo
) -> dict[str, Any]:
    """Run one pass on this rank, and return its readings, which hold those of all ranks.

    Args:
        name: The method of `Pass` to run: "time", "memory" or "soak".
        settings: The benchmark's settings.
        loader_seconds: How long the loader waits for a batch, if an earlier pass has found that.
        folder: An empty folder for this pass's disk tables.
        info: This rank's place.
    """
    torchrec_adapter.silence_warnings()
    run = Pass(settings, _join(settings, info, name), loader_seconds, folder)
    result: dict[str, Any] = getattr(run, name)()
    dist.barrier()
    dist.destroy_process_group()
    return result

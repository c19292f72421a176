"""From the benchmark's flags to a checked run, and its outputs."""

import argparse
import importlib.util
import json
import os
import sys
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from . import host
from .flags import add_flags
from .measuring import launch
from .modes import sweep, tour
from .modes.table_kinds import run as table_kinds
from .modes.table_kinds import text as table_kinds_text
from .reporting import comparison, page, report, soak, trace
from .settings import (
    MODELS,
    PRECISION,
    SEQUENCE_MODELS,
    TABLE_KINDS,
    TIME_LIMIT,
    WORKLOADS,
    BenchError,
    Settings,
    Workload,
)


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the flags of the benchmark to `parser`, and set `run` as the function to call."""
    parser.description = (
        "Train one model on the same batches through a plain loop, Embedline's pipelines and "
        "TorchRec's, and compare speed, memory and the loss. No arguments mean --tour."
    )
    parser.allow_abbrev = False
    parser.set_defaults(run=run)
    add_flags(parser)


def _settings(arguments: argparse.Namespace) -> Settings:
    given = {f.name: getattr(arguments, f.name) for f in fields(Workload)}
    sizes = {name: value for name, value in given.items() if value is not None}
    if host.under_torchrun():
        started = int(os.environ["WORLD_SIZE"])
        if sizes.setdefault("ranks", started) != started:
            raise BenchError(f"torchrun started {started} ranks. Leave out --ranks.")
    has_kinds = arguments.table_kinds is not None
    workload_name = arguments.workload or ("slow-link" if has_kinds else "small")
    workload = replace(WORKLOADS[workload_name], **sizes)
    if has_kinds:
        _check_table_kinds(arguments, workload)
    if workload.link_gbit and workload.ranks < 2 and not has_kinds:
        raise BenchError("A slow link needs two ranks. Pass --ranks 2, or --link-gbit 0.")
    if workload.dim % 4:
        raise BenchError(f"fbgemm needs a --dim that is a multiple of 4, not {workload.dim}.")
    if arguments.data is not None and not Path(arguments.data).is_file():
        raise BenchError(f"--data: there is no file {arguments.data}.")
    if arguments.data is not None and not has_kinds:
        if workload.tables != 26 or sizes.get("ids_per_bag", 1) != 1:
            raise BenchError("A click log has 26 single ids. Leave out --tables and --ids-per-bag.")
        workload = replace(workload, ids_per_bag=1)
    on_device = workload.placement == "device"
    if (workload.cache_fraction and on_device) or (
        workload.placement == "disk" and not workload.cache_fraction
    ):
        raise BenchError(
            "--placement disk needs a --cache-fraction, and --placement device takes none."
        )
    if arguments.table_dir and not os.access(arguments.table_dir, os.W_OK):
        raise BenchError(f"--table-dir: cannot write to {arguments.table_dir}.")
    has_torchrec = importlib.util.find_spec("torchrec") is not None
    values: dict[str, Any] = {f.name: getattr(arguments, f.name, None) for f in fields(Settings)}
    values.update(
        name=workload_name,
        workload=workload,
        model=arguments.model
        or MODELS[0 if (has_torchrec and on_device) or arguments.accelerate else 1],
        peers=arguments.peers and has_torchrec and on_device,
        prefetch_batches=arguments.prefetch_batches or (2 if workload.cache_fraction else 1),
        memory_steps=arguments.memory_steps or min(arguments.steps or 30, 10),
        **_duration(arguments),
    )
    if workload_name == "sequence":
        _check_sequence(arguments)
        values["model"] = SEQUENCE_MODELS[0 if has_torchrec or arguments.accelerate else 1]
        values["own_stack"] = has_torchrec and not arguments.accelerate
    settings = Settings(**values)
    if not on_device and not settings.has_own_tables:
        raise BenchError(f"--placement {workload.placement} needs --model dlrm or --model dcn.")
    special = _modes(arguments)
    extras = [name for name in ("report", "trace", "compare") if getattr(arguments, name)]
    if len(special) > 1:
        raise BenchError(f"--{special[0]} and --{special[1]} are different runs. Pass one of them.")
    if special and extras:
        raise BenchError(f"--{special[0]} has no --{extras[0]}. Use --json.")
    if settings.autocast and settings.compare_autocast:
        raise BenchError("--compare-autocast has the rows of --autocast. Pass one of them.")
    if (settings.autocast or settings.compare_autocast) and {*special} - {"soak", "sweep", "tour"}:
        raise BenchError(f"--{special[0]} has no autocast. Leave out that flag.")
    if arguments.soak or arguments.reader:
        host.require_linux(
            f"--{special[0]}, which reads the memory in use from /proc,", "Leave it out."
        )
    if workload.placement == "disk" and workload.files == "cold":
        host.require_linux("Dropping files from the page cache", "Pass --files cached.")
    if arguments.own_stack and (
        settings.has_own_tables or arguments.model not in (None, MODELS[0]) or settings.accelerate
    ):
        raise BenchError(
            "--own-stack sets our DLRM against TorchRec's. It needs TorchRec, and takes no "
            "--model, --placement or --accelerate."
        )
    if settings.embedding_bag and not (
        workload.ranks == 1 and on_device and (settings.has_own_tables or settings.own_stack)
    ):
        raise BenchError(
            "--embedding-bag replaces our tables on one device. It needs --ranks 1, --placement "
            "device, and --model dlrm, --model dcn or --own-stack."
        )
    if settings.micro_batches > 256:
        raise BenchError("--micro-batches must be 256 or fewer.")
    if settings.micro_batches > 1 and set(settings.pipelines) <= {"base", "semi-sync"}:
        raise BenchError(
            "--micro-batches needs sparse-dist, prefetch, lite or fused in --pipelines."
        )
    if settings.accelerate and settings.wrap:
        raise BenchError("--accelerate and --wrap are different comparisons. Pass one of them.")
    if settings.accelerate and settings.has_own_tables:
        raise BenchError(
            f"The tables of {settings.model} are on our kernels. Leave out --accelerate."
        )
    return settings


def _check_sequence(arguments: argparse.Namespace) -> None:
    names = "model", "data", "tables", "top_mlp", "placement", "embedding_bag", "compile", "wrap"
    given = [name.replace("_", "-") for name in names if getattr(arguments, name)]
    given += ["micro-batches"] * (arguments.micro_batches > 1)
    for flag in given + [name for name in _modes(arguments) if name not in ("sweep", "soak")]:
        raise BenchError(f"--workload sequence has its own model and batches. Leave out --{flag}.")


def _modes(arguments: argparse.Namespace) -> list[str]:
    """Return the flags given that replace the usual run."""
    names = "tour", "soak", "kernel", "reader", "quality", "published", "sweep"
    given = [name for name in names if getattr(arguments, name)]
    return given + ["table-kinds"] * (arguments.table_kinds is not None)


def _fixed_by(arguments: argparse.Namespace) -> list[str]:
    """Return the flags given that fix the number of rounds."""
    given = [name for name in ("steps", "rounds") if getattr(arguments, name)]
    return given + [name for name in _modes(arguments) if name not in ("tour", "sweep")]


def _duration(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that decide when the rounds end."""
    limit, precision = arguments.time_limit, arguments.precision
    if (fixed_by := _fixed_by(arguments)) and (limit, precision) != (None, None):
        raise BenchError(
            f"--{fixed_by[0]} makes a run of fixed length. Leave out --time-limit and --precision."
        )
    return {
        "steps": arguments.steps or 30,
        "rounds": arguments.rounds or 3,
        "time_limit": None if fixed_by else TIME_LIMIT if limit is None else limit,
        "precision": PRECISION if precision is None else precision,
    }


def _tour_cases(arguments: argparse.Namespace) -> dict[str, Settings]:
    """Return each case's settings. A flag that is given comes before the case's own."""
    chosen = "workload", "model", "ranks", "placement", "own_stack", "accelerate", "compile", "wrap"
    for name in (name for name in (*chosen, "embedding_bag") if getattr(arguments, name)):
        flag = name.replace("_", "-")
        raise BenchError(f"--tour sets its own models and ranks. Leave out --{flag}.")
    cases = {}
    for title, flags in tour.CASES.items():
        values = dict(vars(arguments))
        for name, value in flags.items():
            is_open = values[name] is None or values[name] is False or values[name] == "auto"
            if is_open and not (name == "time_limit" and _fixed_by(arguments)):
                values[name] = value
        if not values["own_stack"] or importlib.util.find_spec("torchrec"):
            cases[title] = _settings(argparse.Namespace(**values))
    return cases


def _check_table_kinds(arguments: argparse.Namespace, workload: Workload) -> None:
    """Refuse what the measures would ignore, since the report's settings would then mislead."""
    if host.under_torchrun():
        raise BenchError("--table-kinds starts its own ranks. Run it without torchrun.")
    if arguments.device == "cuda":
        raise BenchError("--table-kinds measures on the CPU. Leave out --device.")
    for name in ("ranks", "model", "accelerate", "own_stack", "compile", "wrap"):
        if getattr(arguments, name):
            flag = name.replace("_", "-")
            raise BenchError(f"--table-kinds sets its own models and ranks. Leave out --{flag}.")
    if workload.placement != "device" or workload.loader_wait:
        raise BenchError(
            "--table-kinds has its tables in memory, and no slow loader. Pass another --workload, "
            "and leave out --placement and --loader-wait."
        )
    if arguments.data and "bfloat16" not in (arguments.table_kinds or TABLE_KINDS):
        raise BenchError("Of --table-kinds, only bfloat16 reads --data. Add it, or drop the file.")


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Refuse output files that cannot be written, or that would replace an input."""
    taken = {Path(arguments.data).resolve(): "the data file"} if arguments.data else {}
    taken.update({Path(file).resolve(): "a file of --quality" for file in arguments.quality or ()})
    if arguments.compare:
        taken[Path(arguments.compare).resolve()] = "the file of --compare"
    for flag in ("json", "report", "trace"):
        if (target := getattr(arguments, flag)) is None or (flag, target) == ("json", "-"):
            continue
        path = Path(target)
        place = path if path.exists() else path.parent
        if path.is_dir() or not path.parent.is_dir() or not os.access(place, os.W_OK):
            raise BenchError(
                f"--{flag}: cannot write {target}. Name a file in a folder that exists."
            )
        for other, role in taken.items():
            if other == path.resolve() or (
                path.exists() and other.exists() and path.samefile(other)
            ):
                raise BenchError(f"--{flag}: {target} is {role}. Name another.")
        taken[path.resolve()] = f"the file of --{flag}"


def _measure(arguments: argparse.Namespace) -> tuple[dict[str, Any], str, dict[str, Any]] | None:
    """Return the report, its text and the timelines; None on torchrun's other ranks."""
    if arguments.tour and not host.under_torchrun():  # whose ranks run the default workload
        return (result := tour.measure(_tour_cases(arguments))), tour.render(result), {}
    settings = _settings(arguments)
    earlier = arguments.compare and comparison.load(arguments.compare, settings)
    if arguments.kernel:
        from .modes import kernel

        return (result := kernel.measure(settings)), kernel.render(result), {}
    if arguments.reader:
        from .modes import reader

        return (result := reader.measure(settings, arguments.reader)), reader.render(result), {}
    if arguments.quality:
        from .modes import quality

        return (result := quality.measure(settings, *arguments.quality)), quality.render(result), {}
    if arguments.published:
        from .modes import published

        flags = {"published": None, "workload": "sequence", "pipelines": ("sparse-dist",)}
        workload = _settings(argparse.Namespace(**{**vars(arguments), **flags}))
        result = published.measure(workload, Path(arguments.published))
        return result, published.render(result), {}
    if arguments.table_kinds is not None:
        result = table_kinds.measure(settings, arguments.table_kinds, arguments.grown_ids)
        return result, table_kinds_text.render(result), {}
    if arguments.sweep:
        size, values = arguments.sweep
        runs = [_settings(argparse.Namespace(**{**vars(arguments), size: v})) for v in values]
        return (result := sweep.measure(size, runs)), sweep.render(result), {}
    if not (passes := launch.measure(settings)):
        return None
    if settings.soak:
        return (result := soak.build(settings, passes)), soak.render(result), {}
    text = report.render(result := report.build(settings, passes))
    if earlier:
        result["comparison"] = comparison.compare(earlier, result)
        text += "\n\n" + comparison.render(result["comparison"])
    return result, text, report.timelines(passes)


def run(arguments: argparse.Namespace) -> int:
    """Return 0, 1 if one of our rows failed, differed, grew or regressed, or 2 if nothing ran."""
    try:
        _check_outputs(arguments)
        if (measured := _measure(arguments)) is None:
            return 0
        result, text, timelines = measured
        print(text, file=sys.stderr if arguments.json == "-" else sys.stdout)
        as_json = json.dumps(result, indent=2, allow_nan=False)
        if arguments.json == "-":
            print(as_json)
        elif arguments.json is not None:
            Path(arguments.json).write_text(as_json + "\n")
        if arguments.report:
            Path(arguments.report).write_text(page.render(result, timelines), "utf-8", "replace")
        if arguments.trace:
            Path(arguments.trace).write_text(json.dumps(trace.build(timelines)))
    except (BenchError, OSError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    if "comparison" in result and not any(
        row["speed"] or row["regressions"] for row in result["comparison"]
    ):
        problem = f"{arguments.compare} has none of this run's rows. Pass the same flags."
        print(f"error: --compare: {problem}", file=sys.stderr)
        return 2
    has_regressed = any(row["regressions"] for row in result.get("comparison", ()))
    return 0 if result["ok"] and not has_regressed else 1

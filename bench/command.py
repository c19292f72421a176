"""The benchmark's command line."""

import argparse
import importlib.util
import json
import math
import os
import re
import sys
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from . import host
from .measuring import launch
from .modes import sweep, tour
from .modes.table_kinds import run as table_kinds
from .modes.table_kinds import text as table_kinds_text
from .reporting import comparison, page, report, soak, trace
from .settings import (
    MODELS,
    PIPELINES,
    PRECISION,
    SEQUENCE_MODELS,
    TABLE_KINDS,
    TIME_LIMIT,
    USUAL_PIPELINES,
    WORKLOADS,
    BenchError,
    Settings,
    Workload,
)


def _at_least(least: int, kind: type = int) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if least <= (value := kind(text)) < math.inf:
                return value
        except ValueError:
            pass
        number = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"{text!r} is not {number} of {least} or more")

    return parse


def _widths(text: str) -> tuple[int, ...]:
    return tuple(map(_at_least(1), text.split(",")))


def _pipelines(text: str) -> tuple[str, ...]:
    by_class = {name: key for key, name in PIPELINES.items()}
    keys = [by_class.get(name.strip(), name.strip()) for name in text.split(",")]
    if unknown := [key for key in keys if key not in PIPELINES]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(PIPELINES)}")
    return tuple(dict.fromkeys(keys))


def _table_kinds(text: str) -> tuple[str, ...]:
    kinds = [name.strip() for name in text.split(",")]
    if unknown := [kind for kind in kinds if kind not in TABLE_KINDS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(TABLE_KINDS)}")
    return tuple(dict.fromkeys(kinds))


def _model(text: str) -> str:
    if text not in MODELS and not all(text.rpartition(":")):
        raise argparse.ArgumentTypeError(f"{text!r} is not {', '.join(MODELS)} or module:factory")
    return text


def _wrap(text: str) -> str:
    if not re.fullmatch(r"always|size:0*[1-9]\d*|class:.+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not always, size:N or class:NAME")
    return text


def _sweep(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, values = text.partition("=")
    if name not in sweep.SIZES or not values:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not SIZE=A,B with a SIZE of {', '.join(sweep.SIZES)}"
        )
    return name.replace("-", "_"), _widths(values)


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the flags of the benchmark to `parser`, and set `run` as the function to call."""
    parser.description = (
        "Train one model on the same batches through a plain loop, Embedline's pipelines and "
        "TorchRec's, and compare speed, memory and the loss. No arguments mean --tour."
    )
    parser.allow_abbrev = False
    parser.set_defaults(run=run)
    count, amount = _at_least(1), _at_least(0, float)
    # fmt: off
    add = parser.add_argument_group("what to run").add_argument
    add("--tour", action="store_true",
        help="three cases in about three minutes, and what each change buys")
    add("--workload", choices=WORKLOADS, help="default: small, or slow-link with --table-kinds")
    add("--model", type=_model,
        help="torchrec-dlrm, dlrm, dcn, or your own as module:factory (default: the first, if "
        "TorchRec is installed and the tables are on the device; else dlrm)")
    add("--data", metavar="FILE", help="a Criteo click log, in place of random batches")
    add("--pipelines", type=_pipelines, default=USUAL_PIPELINES, metavar="A,B",
        help=f"of {','.join(PIPELINES)}; default: the first four")
    add("--no-peers", dest="peers", action="store_false", help="leave out TorchRec's pipelines")
    add("--compare-freeing", action="store_true", help="also run ours with free_tensors=False")
    add("--accelerate", action="store_true", help="give our rows accelerate(model)")
    add("--own-stack", action="store_true", help="give our rows our DLRM and tables")
    add("--embedding-bag", action="store_true",
        help="also run a plain loop on nn.EmbeddingBag(sparse=True), as the baseline")
    add("--compile", action="store_true", help="give our rows compile_dense(model)")
    add("--autocast", action="store_true", help="run every row's forward in bfloat16")
    add("--compare-autocast", action="store_true", help="run every row with and without --autocast")
    add("--micro-batches", type=count, default=1, metavar="K",
        help="also run our exact pipelines with micro_batches=K")
    add("--sweep", type=_sweep, metavar="SIZE=A,B",
        help=f"run once for each value of one of {', '.join(sweep.SIZES)}")
    add("--kernel", action="store_true", help="time only the table kernels, against fbgemm's")
    add("--table-kinds", type=_table_kinds, nargs="?", const=(), metavar="A,B",
        help=f"only compare kinds of tables with their peers: {','.join(TABLE_KINDS)} "
        "(default: all that can run here)")
    add("--wrap", type=_wrap, metavar="POLICY",
        help="our rows shard the dense part with FSDP2: always, size:N or class:NAME")
    add("--reader", type=count, nargs="?", const=262_144, metavar="ROWS",
        help="time only the reader, on ROWS (%(const)s) of Criteo text and on ten times as many")
    add("--quality", nargs=2, metavar=("TRAIN", "TEST"),
        help="only compare embedline train with a logistic regression and a plain DCN-v2")
    add("--published", metavar="DIR",
        help="only train SASRec and the two-tower model on Amazon Beauty and Gowalla, which are "
        "in DIR, and compare them with published figures and with two peers")
    add("--soak", type=_at_least(10), nargs="?", const=10_000, metavar="STEPS",
        help="only check that memory stays flat over a long run (default: %(const)s steps)")
    add("--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: %(default)s")

    add = parser.add_argument_group("sizes (default: the workload's)").add_argument
    add("--ranks", type=count, metavar="N", help="processes to start; under torchrun, its own")
    add("--threads", type=count, metavar="N", help="torch's, a rank; default: an even share")
    add("--tables", type=count, metavar="N")
    add("--rows", type=count, metavar="N", help="of each table")
    add("--dim", type=count, metavar="N")
    add("--batch-size", type=count, metavar="N", help="on each rank")
    add("--ids-per-bag", type=count, metavar="N")
    add("--grown-ids", type=count, default=10**7, metavar="N",
        help="of the table in --table-kinds bytes-per-id (%(default)s)")
    add("--top-mlp", type=_widths, metavar="N,N", help="hidden widths")
    add("--link-gbit", type=amount, metavar="X", help="limit the link between ranks; 0: no limit")
    add("--loader-wait", type=amount, metavar="X", help="wait X plain steps for each batch")
    add("--on-the-fly", action=argparse.BooleanOptionalAction,
        help="make each batch when it is asked for")

    add = parser.add_argument_group("tables of dlrm and dcn (default: the workload's)").add_argument
    add("--placement", choices=("device", "host", "disk"))
    add("--cache-fraction", type=amount, metavar="X", help="cache size over table size")
    add("--files", choices=("sparse", "cached", "cold"), help="the state of a disk table's files")
    add("--table-dir", metavar="DIR", help="where the files go for the length of the run")
    add("--prefetch-batches", type=count, metavar="N", help="default: 2 with a cache, else 1")

    add = parser.add_argument_group("measuring").add_argument
    add("--time-limit", type=amount, metavar="SECONDS",
        help=f"end the rounds after this time, even with wide intervals ({TIME_LIMIT:g})")
    add("--precision", type=amount, metavar="X",
        help=f"end them once each interval is within this share of its ratio ({PRECISION})")
    add("--steps", type=count, metavar="N", help="fixed rounds instead, of N timed steps (30)")
    add("--rounds", type=count, metavar="N", help="fixed rounds instead, N of them (3)")
    add("--warmup", type=_at_least(0), metavar="N", help="steps left out (the workload's)")
    add("--memory-steps", type=count, metavar="N", help="default: --steps, but at most 10")
    add("--seed", type=_at_least(0), default=0, metavar="N")
    add("--json", nargs="?", const="-", metavar="FILE",
        help="write the report as JSON; with no FILE, to standard output")
    add("--report", metavar="FILE", help="write the report as one HTML page")
    add("--trace", metavar="FILE", help="write our rows' stages as a trace for Perfetto")
    add("--compare", metavar="FILE", help="fail if a row is worse than in this earlier --json")
    # fmt: on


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

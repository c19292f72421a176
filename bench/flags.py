"""The benchmark's flags, and the parsing of their values."""

import argparse
import math
import re
from collections.abc import Callable
from typing import Any

from .modes import sweep
from .settings import (
    MODELS,
    PIPELINES,
    PRECISION,
    TABLE_KINDS,
    TIME_LIMIT,
    USUAL_PIPELINES,
    WORKLOADS,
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


def add_flags(parser: argparse.ArgumentParser) -> None:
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

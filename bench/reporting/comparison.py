"""This run against an earlier report."""

import json
import statistics
from pathlib import Path
from typing import Any

from .. import ratios
from ..settings import BenchError, Settings
from .report import FORMAT_VERSION, mib, ratio

_NOISE = 0.1
_MEMORY_NOISE = 2 << 20
_SAME_WORK = ("model", "data", "threads", "wrap")


def load(path: str, settings: Settings) -> dict[str, Any]:
    """Read an earlier report, and refuse one that measured something else."""
    try:
        report: dict[str, Any] = json.loads(Path(path).read_bytes())
        if report["format_version"] > FORMAT_VERSION:
            raise BenchError(
                f"--compare: {path} has format {report['format_version']}, and this release reads "
                f"up to {FORMAT_VERSION}. Upgrade Embedline."
            )
        if report["format_version"] == 1:
            report = _from_version_1(report)
        then, now = (_work(each) for each in (report["settings"], settings.to_json()))
        compare(report, report)
    except OSError as error:
        raise BenchError(f"--compare: cannot read {path}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        raise BenchError(
            f"--compare: {path} is no report of the pipelines. Write one with --json FILE."
        ) from None
    for name in (name for name in now if then.get(name) != now[name]):
        raise BenchError(
            f"--compare: {path} was measured with {name}={then.get(name)}, and this run has "
            f"{now[name]}. Pass the same flags."
        )
    return report


def _from_version_1(report: dict[str, Any]) -> dict[str, Any]:
    """On a GPU, version 1 counted allocated bytes and gave TorchRec's rows unpinned batches.

    So neither its memory nor its ratios to TorchRec can be held against a later run.
    """
    on_gpu = report["environment"]["device"] != "cpu"
    unknown = ("memory_reserved_bytes", *(["memory_p90_bytes"] if on_gpu else []))
    return {
        **report,
        "format_version": 2,
        "baseline": None if on_gpu else report["baseline"],
        "results": [{**row, **dict.fromkeys(unknown)} for row in report["results"]],
    }


def _work(settings: dict[str, Any]) -> dict[str, Any]:
    work = {**settings["workload"], **{name: settings.get(name) for name in _SAME_WORK}}
    work["top_mlp"], work["data"] = list(work["top_mlp"]), work["data"] and Path(work["data"]).name
    work["autocast"] = settings.get("autocast", False)
    del work["warmup"]
    return work


def compare(old: dict[str, Any], new: dict[str, Any]) -> list[dict[str, Any]]:
    """Where both ran TorchRec, speeds count relative to it, which cancels the machine's drift."""
    baseline = new["baseline"] or ""
    is_relative = old["baseline"] == baseline and baseline.startswith("torchrec.")
    earlier = {row["name"]: row for row in old["results"] if not row["error"]}
    return [
        _compare_row(earlier.get(row["name"]), row, is_relative)
        for row in new["results"]
        if row["source"] == "embedline" or row["variant"]
    ]


def _speeds(row: dict[str, Any], is_relative: bool) -> list[float]:
    """Return the median speed within its interval, or within the range of a fixed run."""
    if is_relative:
        return ratio(row)
    speeds = [1 / step for step in row["round_mean_ms"]]
    low, high = ratios.interval(speeds) if "intervals" in row else (min(speeds), max(speeds))
    return [low, statistics.median(speeds), high]


def _compare_row(old: Any, new: dict[str, Any], is_relative: bool) -> dict[str, Any]:
    found: dict[str, Any] = {"name": new["name"], "speed": None, "regressions": []}
    if old is None or new["error"]:
        return {**found, "regressions": ["it fails"] * (old is not None)}
    (slowest, before, _), (_, after, fastest) = _speeds(old, is_relative), _speeds(new, is_relative)
    memory = old["memory_p90_bytes"], new["memory_p90_bytes"]
    if after < (1 - _NOISE) * before and fastest < slowest:
        found["regressions"].append("slower")
    if None not in memory and memory[1] - memory[0] > max(_NOISE * memory[0], _MEMORY_NOISE):
        found["regressions"].append("more memory")
    return {**found, "speed": after / before, "is_relative": is_relative, "memory_bytes": memory}


def render(rows: list[dict[str, Any]]) -> str:
    width, lines = (
        max((len(row["name"]) for row in rows), default=0),
        ["Against the earlier report:"],
    )
    for row in rows:
        cells = [f"{row['name']:{width}}"]
        if row["speed"] is not None:
            cells.append(f"{row['speed']:.2f}x" + " (relative to TorchRec)" * row["is_relative"])
            cells.append(" to ".join(map(mib, row["memory_bytes"])))
        verdict = (
            "not compared: it has no result there" if row["speed"] is None else "no regression"
        )
        problems = ", ".join(row["regressions"])
        lines.append(" | ".join([*cells, f"REGRESSION: {problems}" if problems else verdict]))
    return "\n".join(lines)

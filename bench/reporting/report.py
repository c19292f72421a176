"""From the ranks' readings to the report, as JSON and as text."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import host, ratios
from ..ratios import Run, error_of, middle
from ..settings import (
    SEQUENCE_MODELS,
    Settings,
)
from .loss_check import check_loss

FORMAT_VERSION = 2
_TWINS = {
    "speed_against_unsplit": "unsplit",
    "speed_against_unbalanced": "unbalanced",
    "speed_against_float32": "in float32",
}


def build(settings: Settings, passes: dict[str, Any]) -> dict[str, Any]:
    """Return the report that `--json` writes, from the result of each pass."""
    timed, runs, rows = passes["time"], passes["time"]["runs"], []
    memory_runs = passes["memory"]["runs"] or [{"rounds": []}] * len(runs)
    for run, memory in zip(runs, memory_runs, strict=True):
        row = {key: run[key] for key in ("name", *ratios.IDENTITY)}
        row["error"] = error_of([*run["rounds"], *memory["rounds"]])
        if not row["error"]:
            row.update(_where_time_went(run["rounds"]))
            row.update(_speed(settings, run["rounds"]))
            row.update(_ratios(settings, runs, run))
            row["floor_ms"] = timed["work"] and sum(_floor_ms(timed, run["autocast"]))
            row["times_floor"] = row["floor_ms"] and row["runtime_median_ms"] / row["floor_ms"]
            row.update(_memory(memory["rounds"]))
            row.update(check_loss(settings, timed, run))
            for key in ("lanes", "calls", "cache", "dense_bytes"):
                row[key] = run["rounds"][0].get(key)
        rows.append(row)
    checked = [row for row in rows if row["source"] != "torchrec"]
    against = {key: run["name"] for key, run in ratios.references(settings, runs, runs[0]).items()}
    return {
        "format_version": FORMAT_VERSION,
        "ok": all(not row["error"] and row["loss_matches"] for row in checked),
        "settings": settings.to_json(),
        "environment": timed["environment"],
        "data_rows": timed["data_rows"],
        "own_batches": timed["own_batches"],
        "loader_wait_ms": timed["loader_seconds"] * 1000,
        "baseline": against["speedup"],
        "fastest_peer": against.get("speed_against_fastest_peer"),
        "timing": {**timed["timing"], "widest_interval": ratios.widest(settings, runs)},
        "machine": timed["machine"],
        "work": timed["work"],
        "results": rows,
    }


def _floor_ms(measured: dict[str, Any], autocast: bool) -> tuple[float, float]:
    """Return the time of a step's products, and that of its tables' traffic."""
    rates, work = measured["machine"], measured["work"]
    flops = max(rates["float32_flops"], rates.get("bfloat16_flops", 0) * autocast)
    return 1000 * work["flops"] / flops, 1000 * work["bytes"] / rates["bytes_per_second"]


def _where_time_went(rounds: list[dict[str, Any]]) -> dict[str, Any]:
    """Compare a step with perfect overlap, which takes as long as the busiest lane or the link."""
    usual = middle(rounds)
    if "stages" not in usual:
        return {}
    limits = {"link": usual["link_ms"]}
    for stage in usual["stages"]:
        needed = stage["busy_ms"] - stage["blocked_ms"] * (stage["lane"] == "main")
        limits[stage["lane"]] = limits.get(stage["lane"], 0) + needed
    limit = max(limits, key=lambda name: limits[name])
    step = usual["total"] / len(usual["readings"])
    overlap = {"step_ms": step, "perfect_ms": min(step, limits[limit]), "limit": limit}
    return {"overlap": overlap, **{key: usual[key] for key in ("stages", "bottleneck", "advice")}}


def timelines(passes: dict[str, Any]) -> dict[str, list[list[list[Any]]]]:
    """Return, for each of our rows and each rank, the stages of its middle round."""
    runs = [run for run in passes["time"]["runs"] if not error_of(run["rounds"])]
    found = {run["name"]: middle(run["rounds"])["timeline"] for run in runs}
    return {name: by_rank for name, by_rank in found.items() if by_rank[0]}


def _ratios(settings: Settings, runs: list[Run], run: Run) -> dict[str, Any]:
    """Return each ratio's lowest, median and highest round, and under a time limit its interval."""
    by_key = ratios.of_each_round(settings, runs, run)
    found: dict[str, Any] = {
        key: [min(each), statistics.median(each), max(each)] for key, each in by_key.items()
    }
    low, found["speedup"], high = found["speedup"]
    found["speedup_range"] = [low, high]
    if settings.time_limit is not None:
        found["intervals"] = {key: ratios.interval(each) for key, each in by_key.items()}
    return found


def _speed(settings: Settings, rounds: list[dict[str, Any]]) -> dict[str, Any]:
    steps = [step for run in rounds for step in run["readings"]]
    means = [run["total"] / len(run["readings"]) for run in rounds]
    samples = settings.workload.batch_size * settings.workload.ranks
    return {
        "runtime_p90_ms": float(np.percentile(steps, 90)),
        "runtime_median_ms": statistics.median(steps),
        "round_mean_ms": means,
        "samples_per_second": samples * 1000 / statistics.median(means),
    }


def _memory(rounds: list[dict[str, Any]]) -> dict[str, Any]:
    if not rounds:
        return {"memory_p90_bytes": None, "memory_reserved_bytes": None}
    return {
        "memory_p90_bytes": round(np.percentile(rounds[0]["readings"], 90)),
        "memory_reserved_bytes": rounds[0].get("reserved_bytes"),
    }


def render(report: dict[str, Any]) -> str:
    """Return the report as text: a heading, a line for each row, and notes."""
    return "\n".join([*heading(report), "", *table(report), "", *notes(report)])


def table(report: dict[str, Any]) -> list[str]:
    rows = [_cells(row) for row in report["results"]]
    columns = itertools.zip_longest(*(cells[:-1] for cells in rows), fillvalue="")
    widths = [max(map(len, column)) for column in columns]  # the last needs no padding
    return [" | ".join([*map(str.ljust, cells[:-1], widths), cells[-1]]) for cells in rows]


def mib(size: float | None) -> str:
    return "not measured" if size is None else f"{size / 2**20:.1f} MiB"


def memory_text(row: dict[str, Any]) -> str:
    reserved = row.get("memory_reserved_bytes")
    return mib(row["memory_p90_bytes"]) + (
        "" if reserved is None else f", {mib(reserved)} reserved"
    )


def spread(speeds: Sequence[float]) -> str:
    return "{1:.2f}x ({0:.2f}-{2:.2f})".format(*speeds)


def ratio(row: dict[str, Any], key: str = "speedup") -> list[float]:
    """Return a ratio's median between the ends of its interval, or of a fixed run's range."""
    if key == "speedup":
        (low, high), median = row["speedup_range"], row["speedup"]
    else:
        low, median, high = row[key]
    low, high = row.get("intervals", {}).get(key, (low, high))
    return [low, median, high]


def _cells(row: dict[str, Any]) -> list[str]:
    if row["error"]:
        return [row["name"], f"failed: {row['error'][:160]}"]
    if row["final_loss"] is None:
        loss = "loss is NOT FINITE"
    elif row["loss_matches"]:
        loss = f"loss {row['final_loss']:.6f} ok"
    else:
        loss = f"loss {row['final_loss']:.9g} DIFFERS from {row['reference_loss']}"
    return [
        row["name"],
        f"Runtime (P90): {row['runtime_p90_ms']:.1f} ms",
        f"Memory (P90): {memory_text(row)}",
        f"median {row['runtime_median_ms']:.1f} ms",
        f"{row['samples_per_second']:,.0f} samples/s",
        spread(ratio(row)),
        *([f"{row['times_floor']:.1f}x the floor"] if row["times_floor"] else []),
        loss,
    ]


def heading(report: dict[str, Any]) -> list[str]:
    settings, environment = report["settings"], report["environment"]
    workload = settings["workload"]
    facts = [
        f"model {settings['model']}",
        f"ranks {workload['ranks']}",
        f"tables {workload['tables']} x {workload['rows']:,} x {workload['dim']}",
        f"batch {workload['batch_size']:,} a rank",
    ]
    if report["own_batches"]:
        facts[2:] = [f"its own batches, taken to have {workload['batch_size']:,} rows"]
    elif settings["data"]:
        facts.append(f"{report['data_rows']:,} rows of {settings['data']}")
    elif settings["model"] in SEQUENCE_MODELS:
        facts.append(f"median length {workload['ids_per_bag']}")
    else:
        facts.append(f"ids a bag {workload['ids_per_bag']}")
    if workload["placement"] != "device":
        facts.append(f"tables on {workload['placement']}")
    if workload["placement"] == "disk":
        facts.append(f"{workload['files']} files")
    if workload["cache_fraction"]:
        size = 4 * workload["tables"] * workload["rows"] * workload["dim"]
        facts.append(f"cache {mib(workload['cache_fraction'] * size)} for {size / 1e9:.1f} GB")
    if workload["link_gbit"]:
        facts.append(f"link {workload['link_gbit']:g} Gbit/s")
    if workload["loader_wait"]:
        facts.append(f"loader waits {report['loader_wait_ms']:.0f} ms")
    packages = ", ".join(f"{name} {version}" for name, version in environment["packages"].items())
    return [
        f"{settings['name']}: {', '.join(facts)}",
        f"{environment['device']}, threads a rank {environment['threads_per_rank']}, {packages}",
    ]


def _memory_note(rows: list[dict[str, Any]]) -> str:
    if any(row["memory_p90_bytes"] is None for row in rows):
        return f"Memory: not measured. On a CPU that needs Linux's {host.RESET_PEAK}."
    if any(row.get("memory_reserved_bytes") is not None for row in rows):
        return (
            "Memory: a step's peak of active bytes, and the run's peak of reserved bytes, above "
            "the built model, on the worst rank."
        )
    return "Memory: a step's peak above the built model, on the worst rank."


def ratio_notes(report: dict[str, Any]) -> list[str]:
    """Say what the ratios refer to, what their brackets hold, and what has ended the run."""
    settings, timing = report["settings"], report["timing"]
    has_interval = settings["time_limit"] is not None
    is_sure = has_interval and timing["rounds"] >= ratios.LEAST_FOR_CONFIDENCE
    lines = [
        f"Ratio: speed against {report['baseline']}"
        + ", in the row's own precision" * settings["compare_autocast"]
        + f"; median ({f'{ratios.CONFIDENCE:.0%} interval' if is_sure else 'range'}) of "
        f"{timing['rounds']} {'blocks' if timing['in_blocks'] else 'rounds'} of "
        f"{timing['steps']} steps."
    ]
    if timing["ended_by"] == "precision":
        lines.append(
            f"Ended after {timing['seconds']:.0f} s, since every interval was within "
            f"{100 * settings['precision']:g}% of its ratio."
        )
    elif has_interval:
        lines.append(
            f"Ended by the time limit of {settings['time_limit']:g} s, with every "
            f"{'interval' if is_sure else 'range'} within {timing['widest_interval']:.1%} of its "
            "ratio."
        )
    return lines


def floor_notes(report: dict[str, Any]) -> list[str]:
    rates, work = report["machine"], report["work"]
    products = ", ".join(
        f"{rates[key] / 1e9:,.0f} GFLOP/s in {name}"
        for name in ("float32", "bfloat16")
        if (key := f"{name}_flops") in rates
    )
    lines = [f"Machine: {products}; memory reads at {rates['bytes_per_second'] / 1e9:,.0f} GB/s."]
    if not work:
        return [*lines, "Floor: none, since the work of this model is not counted."]
    for autocast in sorted({row["autocast"] for row in report["results"]}):
        computing, moving = _floor_ms(report, autocast)
        lines.append(
            f"Floor{' in bfloat16' * autocast}: {computing + moving:.1f} ms a step, which is "
            f"{computing:.1f} for {work['flops'] / 1e9:.2f} GFLOP of products and {moving:.1f} for "
            f"{work['bytes'] / 1e6:.0f} MB of table traffic. It counts no waits."
        )
    return lines


def check_notes(report: dict[str, Any]) -> list[str]:
    return [
        _memory_note([row for row in report["results"] if not row["error"]]),
        "Loss: checked against the plain loop; for SemiSync, with embeddings one step stale.",
    ]


def notes(report: dict[str, Any]) -> list[str]:
    settings = report["settings"]
    rows = [row for row in report["results"] if not row["error"]]
    ours = [row for row in rows if row["source"] == "embedline" and row["free_tensors"]]
    lines = [*ratio_notes(report), *floor_notes(report), *check_notes(report)]
    if lanes := {name: at for row in ours for name, at in row["lanes"].items()}:
        lines.append("Lanes: " + ", ".join(f"{name}: {at}" for name, at in lanes.items()) + ".")
    exact = [row for row in ours if row["pipeline"] != "semi-sync"]
    exact = [row for row in exact if row["autocast"] == settings["autocast"]]  # as that peer is
    if exact and report["fastest_peer"]:
        best = max(exact, key=lambda row: row["speed_against_fastest_peer"][1])
        lines.append(
            f"Our fastest exact row, {best['name']}, against their fastest, "
            f"{report['fastest_peer']}: {spread(ratio(best, 'speed_against_fastest_peer'))}."
        )
    for row in ours:
        for key, twin in _TWINS.items():
            if key in row:
                lines.append(f"{row['name']}, against the same {twin}: {spread(ratio(row, key))}.")
    if settings.get("wrap"):
        kept = {row["variant"] or "DDP": row["dense_bytes"] for row in rows}
        sizes = ", ".join(f"{name} {mib(size)}" for name, size in kept.items())
        lines.append(f"Dense parameters, gradients and optimizer state on a rank: {sizes}.")
    if "torchrec" not in report["environment"]["packages"]:
        lines.append("TorchRec is not installed, so its pipelines are left out.")
    for row in ours:
        if cache := row["cache"]:
            hit_rate = cache["hits"] / max(1, cache["hits"] + cache["misses"])
            against = "speed_against_ram" in row and ratio(row, "speed_against_ram")
            lines.append(
                f"Cache, {row['name']}: {hit_rate:.1%} hits, {mib(cache['bytes_read'])} read, "
                f"{mib(cache['bytes_written'])} written"
                + (f"; {spread(against)} of all in RAM." if against else ".")
            )
        for call in row["calls"]:
            if call["reason"] and call["mode"]:
                lines.append(f"{row['name']} holds back {call['module']}: {call['reason']}.")
        for other in rows:
            same = {*ratios.IDENTITY} - {"free_tensors"}
            is_twin = all(other.get(key) == row.get(key) for key in same)
            if is_twin and not other["free_tensors"] and row["memory_p90_bytes"] is not None:
                freed, held = row["memory_p90_bytes"], other["memory_p90_bytes"]
                change = f" ({freed / held - 1:+.1%})" if held >= 2**20 else ""
                lines.append(f"Freeing, {row['name']}: {mib(held)} to {mib(freed)}{change}.")
    return lines

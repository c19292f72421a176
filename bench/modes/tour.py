"""The tour: three cases in a few minutes, and what each change buys in them."""

import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

from .. import ratios
from ..measuring import launch
from ..reporting import report
from ..settings import OWN_STACK, Settings, row_name

FORMAT_VERSION = 1
_BRIEF = {"rows": 20_000, "batch_size": 1024, "warmup": 3, "memory_steps": 3}
CASES: dict[str, dict[str, Any]] = {
    "Nothing waits": {"workload": "small", "rows": 20_000, "memory_steps": 5, "time_limit": 15},
    "A slow loader": {"workload": "slow-loader", "time_limit": 25, **_BRIEF, "batch_size": 512},
    "Our stack on two ranks": {
        "workload": "one-hot", "own_stack": True, "device": "cpu", "time_limit": 30, **_BRIEF,
    },
}  # fmt: skip
"""Each case's flags. The last is on the CPU, since few machines have two GPUs."""


def measure(cases: dict[str, Settings]) -> dict[str, Any]:
    reports, start = {}, time.monotonic()
    for number, (title, settings) in enumerate(cases.items(), 1):
        seconds = time.monotonic() - start
        print(f"{seconds:3.0f} s: case {number} of {len(cases)}. {title}.", file=sys.stderr)
        reports[title] = report.build(settings, launch.measure(settings) or {})
    return {
        "format_version": FORMAT_VERSION,
        "ok": all(each["ok"] for each in reports.values()),
        "cases": reports,
    }


def render(tour: dict[str, Any]) -> str:
    cases, lines = tour["cases"], []
    for title, case in cases.items():
        lines += [f"== {title} ==", *report.heading(case), "", *report.table(case), ""]
        lines += [*report.ratio_notes(case), *report.floor_notes(case), ""]
    lines += [*report.check_notes(next(iter(cases.values()))), "", "== What each change buys =="]
    lines += [line for title, case in cases.items() for line in _gains(title, case)]
    lines.append("A tie is a ratio whose interval includes 1.")
    for title in (title for title in CASES if title not in cases):
        lines.append(f"{title}: left out, since sharding needs TorchRec.")
    return "\n".join(lines)


def _gains(title: str, case: dict[str, Any]) -> Iterator[str]:
    """Compare fixed rows, since the best of ours would flatter us. The peer is their fastest."""
    rows = {row["name"]: row for row in case["results"] if not row["error"]}
    autocast, variant = case["settings"]["autocast"], OWN_STACK * case["settings"]["own_stack"]

    def name(source: str, pipeline: str = "", variant: str = variant) -> str:
        return row_name(source, pipeline, variant=variant, autocast=autocast)

    ours, peer = name("embedline", "sparse-dist"), case["fastest_peer"] or case["baseline"]
    change = "Changing only the import" if case["fastest_peer"] else "Adding a pipeline"
    pairs = [(change, ours, peer)]
    if variant:
        pairs = [
            ("Our DLRM and tables, in a plain loop", name("plain"), name("plain", variant="")),
            ("Adding our SparseDist to them", ours, name("plain")),
            ("Both together", ours, peer),
            ("SemiSync, whose embeddings are a step stale", name("embedline", "semi-sync"), ours),
        ]
    yield f"{title}:"
    for change, new, old in pairs:
        found = _verdict(rows[new], rows[old]) if new in rows and old in rows else "not measured"
        yield f"  {change}: {found}."
        yield f"    {new} against {old}"


def _verdict(new: dict[str, Any], old: dict[str, Any]) -> str:
    speeds = [b / a for a, b in zip(new["round_mean_ms"], old["round_mean_ms"], strict=True)]
    low, high = ratios.interval(speeds)
    outcome = "a gain" if low > 1 else "a loss" if high < 1 else "a tie"
    if len(speeds) < ratios.LEAST_FOR_CONFIDENCE:  # one round would never give a tie
        outcome = "too few rounds to tell"
    text = f"{outcome}, {report.spread([low, statistics.median(speeds), high])}"
    if new["memory_p90_bytes"] is None:
        return text
    return f"{text}, in {report.memory_text(new)} against {report.memory_text(old)}"

"""The same comparison at several values of one size."""

from typing import Any

from .. import host
from ..measuring import launch
from ..reporting import report
from ..settings import BenchError, Settings

SIZES = ("batch-size", "tables", "ids-per-bag", "ranks", "rows", "dim")


def measure(size: str, runs: list[Settings]) -> dict[str, Any]:
    if host.under_torchrun():
        raise BenchError("--sweep starts its own ranks. Run it without torchrun.")
    reports = [report.build(settings, launch.measure(settings) or {}) for settings in runs]
    return {
        "format_version": report.FORMAT_VERSION,
        "ok": all(each["ok"] for each in reports),
        "size": size,
        "reports": reports,
    }


def render(sweep: dict[str, Any]) -> str:
    size, reports = sweep["size"], sweep["reports"]
    names = dict.fromkeys(row["name"] for each in reports for row in each["results"])
    table = [[size, *(f"{each['settings']['workload'][size]:,}" for each in reports)]]
    for name in names:
        rows = [next((r for r in each["results"] if r["name"] == name), None) for each in reports]
        table.append([name, *map(_cell, rows)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [" | ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    note = f"Each cell: median step, peak memory, and speed against {reports[0]['baseline']}."
    endings = [
        f"{value}: {line}"
        for value, each in zip(table[0][1:], reports, strict=True)
        for line in report.ratio_notes(each)[1:]
    ]
    title, machine = report.heading(reports[0])
    return "\n".join([f"{title} (the first column)", machine, "", *lines, "", note, *endings])


def _cell(row: dict[str, Any] | None) -> str:
    if row is None or row["error"]:
        return "failed" if row else ""
    memory, speed = report.memory_text(row), report.spread(report.ratio(row))
    text = f"{row['runtime_median_ms']:.1f} ms, {memory}, {speed}"
    return text if row["loss_matches"] else f"{text}, loss DIFFERS"

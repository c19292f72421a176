"""The report as one HTML page, with no script and nothing to fetch."""

from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

from . import comparison
from .report import FORMAT_VERSION, heading, memory_text, mib, notes, ratio, spread

_STEPS_SHOWN = 3
_LANES = ("main", "loader", "ids", "prefetch", "exchange", "embeddings")
_KINDS = {
    "forward": ("forward",),
    "backward": ("backward",),
    "tables": ("lookup", "prefetch", "update_tables", "embedding_backward"),
    "exchange": ("send_embeddings", "return_gradients"),
    "ids": ("exchange_sizes", "send_ids", "receive_ids"),
    "loading": ("load", "copy", "transform", "agree", "split"),
}


def render(report: dict[str, Any], timelines: dict[str, list[list[list[Any]]]]) -> str:
    title, machine = map(escape, heading(report))
    ours = [row for row in report["results"] if "overlap" in row]
    verdict = (
        '<p class="good">Every loss of ours matches its plain loop.</p>'
        if report["ok"]
        else '<p class="bad">A row of ours failed, or its loss differs from its plain loop.</p>'
    )
    sections = [
        f"<h1>Embedline benchmark</h1><p>{title}<br>{machine}</p>{verdict}",
        _results(report),
        _overlap(ours),
        _timelines(ours, timelines),
    ]
    if "comparison" in report:
        text = escape(comparison.render(report["comparison"]))
        sections.append(f"<h2>Comparison</h2><pre>{text}</pre>")
    sections.append(f"<h2>Notes</h2><ul>{_each('li', map(escape, notes(report)))}</ul>")
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f'<meta name="format_version" content="{FORMAT_VERSION}">'
        f"<title>Embedline: {escape(report['settings']['name'])}</title>"
        f"<style>{Path(__file__).with_name('page.css').read_text()}</style></head>"
        f"<body>{''.join(sections)}</body></html>\n"
    )


def _each(tag: str, contents: Iterable[str]) -> str:
    return "".join(f"<{tag}>{content}</{tag}>" for content in contents)


def _table(header: Iterable[str], rows: Iterable[str]) -> str:
    return (
        f'<div class="wide"><table><tr>{_each("th", header)}</tr>{_each("tr", rows)}</table></div>'
    )


def _bar(text: str, most: float, *pieces: tuple[float, str]) -> str:
    drawn = "".join(
        f'<i class="{kind}" style="width:{100 * size / (most or 1):.2f}%"></i>'
        for size, kind in pieces
    )
    return f'<td class="bar"><div><span>{drawn}</span><b>{text}</b></div></td>'


def _results(report: dict[str, Any]) -> str:
    ran = [row for row in report["results"] if not row["error"]]
    slowest = max(row["runtime_median_ms"] for row in ran)
    largest = max(row["memory_p90_bytes"] or 0 for row in ran)

    def cells(row: dict[str, Any]) -> str:
        name = f"<td>{escape(row['name'])}</td>"
        if row["error"]:
            kind = "muted" if row["source"] == "torchrec" else "bad"
            return f'{name}<td colspan="6" class="{kind}">failed: {escape(row["error"][:300])}</td>'
        step, memory = row["runtime_median_ms"], row["memory_p90_bytes"] or 0
        floor = f"{row['times_floor']:.1f}x" if row["times_floor"] else "unknown"
        loss = "<td>ok</td>" if row["loss_matches"] else '<td class="bad">differs</td>'
        return (
            f"{name}{_bar(f'{step:.1f} ms', slowest, (step, row['source']))}"
            f"<td>{row['runtime_p90_ms']:.1f}&nbsp;ms</td>"
            f'<td class="number">{spread(ratio(row))}</td><td>{floor}</td>'
            f"{_bar(memory_text(row), largest, (memory, row['source']))}{loss}"
        )

    header = "Pipeline", "Median step", "P90", "Speed", "Over the floor", "Peak memory", "Loss"
    return (
        f"<h2>Runtime and memory</h2><p>Speed is against {escape(report['baseline'])}.</p>"
        + _table(header, map(cells, report["results"]))
    )


def _overlap(rows: list[dict[str, Any]]) -> str:
    slowest = max((row["overlap"]["step_ms"] for row in rows), default=0)

    def cells(row: dict[str, Any]) -> str:
        step, perfect, limit = (row["overlap"][key] for key in ("step_ms", "perfect_ms", "limit"))
        pieces = (perfect, "embedline"), (step - perfect, "lost")
        return (
            f"<td>{escape(row['name'])}</td>{_bar(f'{step:.1f} ms', slowest, *pieces)}"
            f'<td class="number">{perfect:.1f} ms ({escape(limit)})</td>'
            f"<td>{1 - perfect / step:.0%}</td>"
        )

    return (
        "<h2>Distance from perfect overlap</h2><p>With perfect overlap, a step would take as long "
        "as the longest of the main lane's own computing, each other lane, and a slow link. The "
        "hatched rest is waiting, the engine's work, and lanes that share a core.</p>"
        + _table(("Pipeline", "Mean step", "Perfect", "Distance"), map(cells, rows))
    )


def _timelines(rows: list[dict[str, Any]], timelines: dict[str, list[list[list[Any]]]]) -> str:
    length = _STEPS_SHOWN * max((row["overlap"]["step_ms"] for row in rows), default=0) / 1000
    legend = "".join(f'<span><i class="{kind}"></i>{kind}</span>' for kind in (*_KINDS, "other"))
    parts = [
        f"<h2>Lanes</h2><p>The first rank's last {1000 * length:.0f} ms, on one scale. A block's "
        f'number is its batch; point at it for the stage.</p><p class="legend">{legend}</p>'
    ]
    for row in rows:
        parts += [
            f"<h3>{escape(row['name'])}</h3>",
            _timeline(timelines[row["name"]][0], length),
            f"<p>Bottleneck: {escape(row['bottleneck'])}. {escape(row['advice'])}</p>",
            f"<details><summary>Stages, a step</summary>{_stages(row['stages'])}</details>",
        ]
    return "".join(parts)


def _timeline(spans: list[list[Any]], length: float) -> str:
    last = max(span[4] for span in spans if span[1] == "main")
    first = max(last - length, min(span[3] for span in spans if span[1] == "main"))

    def block(stage: str, lane: str, batch: int, start: float, end: float) -> str:
        kind = next((kind for kind, stages in _KINDS.items() if stage in stages), "other")
        left, right = (100 * (min(max(at, first), last) - first) / length for at in (start, end))
        return (
            f'<i class="{kind}" style="left:{left:.3f}%;width:{right - left:.3f}%" title="'
            f'{escape(stage)}, batch {batch}: {1000 * (end - start):.2f} ms">'
            f"{batch if right - left > 2 else ''}</i>"
        )

    shown = [span for span in spans if span[4] > first and span[3] < last]
    return "".join(
        f'<div class="lane"><b>{lane}</b><div>'
        f"{''.join(block(*span) for span in shown if span[1] == lane)}</div></div>"
        for lane in _LANES
        if any(span[1] == lane for span in spans)
    )


def _stages(stages: list[dict[str, Any]]) -> str:
    def cells(stage: dict[str, Any]) -> str:
        times = (f"{stage[key]:.2f} ms" for key in ("busy_ms", "blocked_ms", "waiting_ms"))
        names = escape(stage["name"]), escape(stage["lane"])
        return _each("td", [*names, *times, mib(stage["held_bytes"])])

    header = "Stage", "Lane", "Busy", "Of that, blocked", "Waiting", "Holds"
    return _table(header, map(cells, stages))

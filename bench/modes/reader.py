"""Criteo text to finished batches, against PyArrow's bare parse of the same file."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyarrow import csv

from ...readers import Batches, DataError, open_data
from ..measuring.meters import PeakMemory
from ..reporting.report import mib
from ..settings import BenchError, Settings

FORMAT_VERSION = 1
_SHUFFLE_ROWS, _GROWTH, _PART = 131_072, 10, 20_000
_TITLES = {
    "batches": "shuffled batches",
    "later_epoch": "from the cache",
    "first_pass": "first pass",
}


def measure(settings: Settings, rows: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="embedline-bench-", dir=settings.table_dir) as folder:
        path = Path(folder, "log.tsv")
        sizes = []
        for count in (rows, _GROWTH * rows):
            _write(path, count, settings)
            try:
                sizes.append(_measure(path, settings))
            except (DataError, pa.ArrowInvalid) as error:
                raise BenchError(f"--reader needs plain Criteo text as --data: {error}") from None
    return {
        "format_version": FORMAT_VERSION,
        "ok": all(size["same_rows"] for size in sizes),
        "settings": settings.to_json(),
        "pyarrow": pa.__version__,
        "sizes": sizes,
    }


def _write(path: Path, rows: int, settings: Settings) -> None:
    """Repeat the lines of --data, or make up lines of that shape, with a tenth of cells empty."""
    generator, written = np.random.default_rng(settings.seed), 0
    if settings.data:
        with open(settings.data, "rb") as file:
            lines = [line.rstrip(b"\r\n") + b"\n" for line in file.readlines(1 << 26)]
    else:
        counts = generator.lognormal(2, 2, (_PART, 13)).astype(np.int64).astype(str)
        ids = np.char.mod("%08x", generator.zipf(1.2, (_PART, 26)) * 0x9E3779B1 % 2**32)
        cells = np.where(generator.random((_PART, 39)) < 0.1, "", np.hstack([counts, ids]))
        lines = [f"{at % 4 // 3}\t{chr(9).join(row)}\n".encode() for at, row in enumerate(cells)]
    with open(path, "wb") as file:
        while lines and written < rows:
            file.writelines(part := lines[: rows - written])
            written += len(part)


def _measure(path: Path, settings: Settings) -> dict[str, Any]:
    """Both sides stream on one thread, which is what the loader's lane has."""

    def bare() -> int:
        reading = csv.ReadOptions(autogenerate_column_names=True, use_threads=False)
        with csv.open_csv(path, reading, csv.ParseOptions(delimiter="\t")) as reader:
            return sum(map(len, reader))

    def epoch(batches: Batches) -> int:
        return sum(len(batch.labels) for batch in batches)

    data, size = open_data(path), settings.workload.batch_size
    cached = Batches(data, size, shuffle_rows=_SHUFFLE_ROWS)
    uncached = Batches(open_data(path), size, shuffle_rows=_SHUFFLE_ROWS, cache_bytes=0)
    next(iter(Batches(data, 1)))  # loads the kernels
    meter = PeakMemory(torch.device("cpu"))
    meter.mark()
    counts = {data.rows, epoch(cached)}
    meter.mark()
    contenders: dict[str, Callable[[], int]] = {
        "pyarrow": bare, "batches": lambda: epoch(uncached),
        "later_epoch": lambda: epoch(cached), "first_pass": lambda: open_data(path).rows,
    }  # fmt: skip
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(settings.rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            start = time.perf_counter()
            counts.add(contenders[name]())
            seconds[name].append(time.perf_counter() - start)
    facts = {"rows": data.rows, "same_rows": len(counts) == 1}
    return {**facts, "seconds": seconds, "memory_bytes": meter.readings()[0]}


def render(report: dict[str, Any]) -> str:
    lines = [f"Criteo text, one thread, against the bare parse of PyArrow {report['pyarrow']}"]
    for size in report["sizes"]:
        seconds, rows = size["seconds"], size["rows"]
        cells = [
            f"{rows:>10,} rows",
            f"PyArrow {rows / statistics.median(seconds['pyarrow']):,.0f}/s",
        ]
        for name, label in _TITLES.items():
            ratios = [a / b for a, b in zip(seconds["pyarrow"], seconds[name], strict=True)]
            cells.append(
                f"{label} {rows / statistics.median(seconds[name]):,.0f}/s, "
                f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
            )
        cells += [f"peak {mib(size['memory_bytes'])}", "ok" if size["same_rows"] else "ROWS DIFFER"]
        lines.append(" | ".join(cells))
    return "\n".join(lines)

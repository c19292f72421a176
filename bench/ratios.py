"""Which rows are set against which, and how well a run knows each ratio."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from .settings import EMBEDDING_BAG, IN_RAM, Settings, row_name

Run = dict[str, Any]
"""A row's identity, and its readings in `rounds`."""
IDENTITY = (
    "source",
    "pipeline",
    "free_tensors",
    "variant",
    "micro_batches",
    "autocast",
    "balanced",
)
CONFIDENCE = 0.95
LEAST_FOR_CONFIDENCE = 6
"""The range of fewer rounds holds their median with less than that confidence."""


def error_of(rounds: Sequence[dict[str, Any]]) -> str | None:
    return next((run["error"] for run in rounds if "error" in run), None)


def middle(rounds: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the round with the median total time."""
    return sorted(rounds, key=lambda run: run["total"])[(len(rounds) - 1) // 2]


def interval(values: Sequence[float]) -> list[float]:
    """Return the median's confidence interval by the sign test, or the range of too few values."""
    ordered, count = sorted(values), len(values)
    left_out, tail = 0, 1 + count
    while tail / 2**count <= (1 - CONFIDENCE) / 2:
        left_out += 1
        tail += math.comb(count, left_out + 1)
    return [ordered[left_out], ordered[-1 - left_out]]


def references(settings: Settings, runs: Sequence[Run], run: Run) -> dict[str, Run]:
    """Return what `run` is set against, by the key of each ratio in the report.

    Every ratio but `speed_against_float32` is between rows of one precision.
    """
    working = {each["name"]: each for each in runs if not error_of(each["rounds"])}
    autocast = run["autocast"]

    def find(source: str, pipeline: str = "", variant: str = "") -> Run | None:
        return working.get(row_name(source, pipeline, variant=variant, autocast=autocast))

    def twin(**changes: Any) -> Run | None:
        return working.get(row_name(**{key: run[key] for key in IDENTITY} | changes))

    if settings.embedding_bag:
        baseline = find("plain", variant=EMBEDDING_BAG)
    else:
        source = "embedline" if settings.workload.cache_fraction else "torchrec"
        baseline = find(source, "sparse-dist")
    peers = [
        each
        for each in working.values()
        if each["source"] == "torchrec" and each["autocast"] == autocast
    ]
    found = {
        "speedup": baseline or find("plain"),
        "speed_against_fastest_peer": min(
            peers, key=lambda peer: middle(peer["rounds"])["total"], default=None
        ),
        "speed_against_ram": find("embedline", "sparse-dist", IN_RAM),
        "speed_against_unsplit": twin(micro_batches=1) if run["micro_batches"] > 1 else None,
        "speed_against_unbalanced": twin(balanced=False) if run["balanced"] else None,
        "speed_against_float32": twin(autocast=False) if autocast else None,
    }
    return {key: other for key, other in found.items() if other}


def of_each_round(settings: Settings, runs: Sequence[Run], run: Run) -> dict[str, list[float]]:
    """Return each of `run`'s ratios in each round: the other row's time over its own."""
    return {
        key: [
            theirs["total"] / own["total"]
            for own, theirs in zip(run["rounds"], other["rounds"], strict=True)
        ]
        for key, other in references(settings, runs, run).items()
    }


def widest(settings: Settings, runs: Sequence[Run]) -> float:
    """Return half the width of the widest interval, as a share of its ratio."""
    widths = []
    for run in (run for run in runs if not error_of(run["rounds"])):
        for ratios in of_each_round(settings, runs, run).values():
            low, high = interval(ratios)
            widths.append((high - low) / 2 / statistics.median(ratios))
    return max(widths)


def why_to_stop(settings: Settings, runs: Sequence[Run], seconds: float) -> str | None:
    """Return what ends the run after this round: "rounds", "precision", "time limit" or None."""
    rounds = len(runs[0]["rounds"])
    if settings.time_limit is None:
        return "rounds" if rounds >= settings.rounds else None
    if rounds >= LEAST_FOR_CONFIDENCE and widest(settings, runs) <= settings.precision:
        return "precision"
    return "time limit" if rounds >= settings.rounds and seconds >= settings.time_limit else None

"""Which reference a row's loss must match, and how closely."""

import math
import statistics
from typing import Any

from ..ratios import Run
from ..settings import (
    ACCELERATED,
    COMPILED,
    EMBEDDING_BAG,
    FSDP,
    IN_RAM,
    OWN_STACK,
    OWN_TABLES,
    Settings,
    row_name,
)

# Atomic adds make a GPU's sums vary from run to run. On a CPU the loss must be the same bits.
_GPU_TOLERANCE = 1e-4
_TOLERANCES = {ACCELERATED: 1e-3, COMPILED: 1e-3, EMBEDDING_BAG: 1e-3, OWN_TABLES: 1e-3, FSDP: 1e-5}
_MICRO_TOLERANCE, _BALANCED_TOLERANCE = 1e-5, 1e-4
# bfloat16 keeps 8 bits, so a difference in the last bit of a float32 can grow to 0.4%.
_AUTOCAST_TOLERANCE = 1e-2


def check_loss(settings: Settings, timed: dict[str, Any], run: Run) -> dict[str, Any]:
    """Return the report's entries about a row's loss."""
    return _loss(_loss_pairs(settings, timed, run))


_LossPair = tuple[list[float], list[float], float]
"""Each rank's loss, what they should be, and the relative tolerance."""


def _loss_pairs(settings: Settings, timed: dict[str, Any], run: Run) -> list[_LossPair]:
    """Return the checks of a row's loss."""
    losses = {
        each["name"]: [one["losses"] for one in each["rounds"] if "losses" in one]
        for each in timed["runs"]
    }
    own, autocast = losses[run["name"]], run["autocast"]

    def plain(variant: str, autocast: bool = autocast) -> list[list[float]]:
        return losses[row_name("plain", variant=variant, autocast=autocast)]

    # Our kernels round differently from fbgemm's, so they have a plain loop of their own.
    # FSDP sums in another order than DDP.
    variant = "" if run["variant"] == IN_RAM else run["variant"]
    reference, allowed = plain(variant), 0.0
    if run["pipeline"] == "semi-sync":
        reference = [timed["stale_losses"][run["name"]]]
    elif run["micro_batches"] > 1:
        allowed = _MICRO_TOLERANCE
    elif run["balanced"]:  # the ranks have traded sequences, so only their mean stays
        own, reference = (
            [[statistics.fmean(each)] * len(each) for each in x] for x in (own, reference)
        )
        allowed = _BALANCED_TOLERANCE
    elif run["source"] == "plain" and autocast and settings.compare_autocast:
        reference, allowed = plain(variant, autocast=False), _AUTOCAST_TOLERANCE
    elif run["source"] == "plain" and variant and OWN_STACK not in variant:  # it starts elsewhere
        reference = plain(settings.variant if OWN_STACK in settings.variant else "")
        allowed = max(_TOLERANCES[each] for each in variant.split(", "))
    if timed["environment"]["device"] != "cpu":
        allowed = max(allowed, _GPU_TOLERANCE)
    if allowed and autocast:
        allowed = _AUTOCAST_TOLERANCE
    if not timed["timing"]["in_blocks"]:  # every round starts afresh
        return [(each, reference[0], allowed) for each in own]
    # Blocks train on, and a difference in rounding grows. So it is judged after the first.
    pairs = list(zip(own, reference, strict=False))[: 1 if allowed else None]
    return [(each, expected, allowed) for each, expected in pairs]


def _loss(pairs: list[_LossPair]) -> dict[str, Any]:
    """Give the verdict, with the first pair that differs, or else the first of all."""

    def mean(losses: list[float]) -> float | None:
        return statistics.fmean(losses) if all(map(math.isfinite, losses)) else None

    def matches(own: list[float], reference: list[float], tolerance: float) -> bool:
        return mean(reference) is not None and all(
            math.isclose(loss, expected, rel_tol=tolerance)
            for loss, expected in zip(own, reference, strict=True)
        )

    differing = [pair for pair in pairs if not matches(*pair)]
    own, reference, _ = (differing or pairs)[0]
    return {
        "final_loss": mean(own),
        "reference_loss": mean(reference),
        "loss_matches": not differing,
    }

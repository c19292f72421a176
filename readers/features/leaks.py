"""Noticing an input that gives the label away, such as a purchase that follows the click."""

import math

import numpy as np

_MOST_CHANCE = 1e-6


class Leaks:
    """Counts how often each input is set beside each class of one label.

    Args:
        label: The label's name.
        positive_from: The least value that counts as 1.
    """

    def __init__(self, label: str, positive_from: float) -> None:
        self._label, self.positive_from = label, positive_from
        self._is_positive, self._rows, self._positives = np.empty(0, bool), 0, 0
        self._counts: dict[str, tuple[int, int]] = {}

    def add_labels(self, values: np.ndarray) -> None:
        """Begin a block."""
        self._is_positive = values >= self.positive_from
        self._rows += len(values)
        self._positives += int(np.count_nonzero(self._is_positive))

    def add_input(self, name: str, is_set: np.ndarray) -> None:
        """Count the block's rows in which an input is neither empty nor 0."""
        rows, positives = self._counts.get(name, (0, 0))
        self._counts[name] = (
            rows + int(np.count_nonzero(is_set)),
            positives + int(np.count_nonzero(is_set & self._is_positive)),
        )

    def warning(self, name: str) -> str:
        """Return a warning if the input tells the label too often for chance, or else ""."""
        if name not in self._counts or not 0 < self._positives < self._rows:
            return ""
        rows, positives = self._counts[name]
        sides = {
            "other than 0 or empty": (rows, positives),
            "0 or empty": (self._rows - rows, self._positives - positives),
        }
        for state, (rows, positives) in sides.items():
            label = int(positives > 0)
            share = (self._positives if label else self._rows - self._positives) / self._rows
            if positives in (0, rows) and rows * math.log(share) < math.log(_MOST_CHANCE):
                return (
                    f"warning: {name} is {state} only where {self._label} is {label} ({rows:,} "
                    f"rows). If it is known only afterwards, it leaks the label: pass --ignore "
                    f"{name}, or make it a second label"
                )
        return ""

"""The description of an embedding table."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class Table:
    """`rows` vectors of `dim` floats. It serves `features`, by default the one of its own name."""

    name: str
    rows: int
    dim: int
    _: KW_ONLY
    features: Sequence[str] = ()
    pooling: str = "sum"

    def __post_init__(self) -> None:
        if not self.name or "." in self.name:
            raise ValueError(f"A table's name must not be empty or hold a dot: {self.name!r}.")
        for size in ("rows", "dim"):
            if not isinstance(value := getattr(self, size), int) or value < 1:
                raise ValueError(f"Table {self.name}: {size} must be 1 or more, not {value!r}.")
        if self.pooling not in ("sum", "mean"):
            raise ValueError(
                f"Table {self.name}: pooling is 'sum' or 'mean', not {self.pooling!r}."
            )
        features = (self.features,) if isinstance(self.features, str) else tuple(self.features)
        object.__setattr__(self, "features", features or (self.name,))

"""How a file spells its cells. It needs no PyArrow, since an `Encoding` takes its defaults here."""

from dataclasses import dataclass

MISSING_WORDS = (
    "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "-nan", "NULL", "null", "None", "\\N",
)  # fmt: skip
MISSING = frozenset({"", *MISSING_WORDS})
BAR = "|"


@dataclass(frozen=True)
class Notation:
    """What is needed, beside a cell, to know its value.

    Attributes:
        mark: See Note [Decimal marks].
        bag_separator: What stands between the ids in a cell.
        missing: The texts that count as empty, "" among them.
        trims_fractions: As in `Encoding`.
    """

    mark: str
    bag_separator: str = BAR
    missing: frozenset[str] = MISSING
    trims_fractions: bool = True

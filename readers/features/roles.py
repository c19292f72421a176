"""Each column's role: label, dense, sparse or ignored. `inference.py` chooses them."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..errors import DataError
from ..formats.dialect import column_name, match_key, without_type


@dataclass
class Roles:
    """The role of each column. A column may be both dense and sparse.

    Attributes:
        layout: "Criteo", "MovieLens" or "".
        labels: The label columns.
        dense: The columns of numbers.
        sparse: The columns of ids.
        ignored: The reason for each column that is left out.
        tentative: The columns whose role was inferred. The first pass may still drop them.
        widths: The vectors' length, for each dense column that has vectors.
        notes: What the user should know of the columns.
    """

    layout: str
    labels: list[str]
    dense: list[str]
    sparse: list[str]
    ignored: dict[str, str] = field(default_factory=dict)
    tentative: set[str] = field(default_factory=set)
    widths: dict[str, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def reads_as(self, other: "Roles") -> bool:
        """Whether both give the same statistics."""
        parts = ("labels", "dense", "sparse", "widths")
        return all(getattr(self, part) == getattr(other, part) for part in parts)


def resolve(given: Sequence[str] | str, names: Sequence[str], path: object) -> list[str]:
    """Return the columns that a user means, by name or by number from 1."""
    found, exact = [], set(names)
    by_key = {match_key(name): name for name in reversed(names)}
    for text in [given] if isinstance(given, str) else given:
        name = column_name(str(text))
        if name not in exact:
            name = by_key.get(match_key(name)) or by_key.get(match_key(without_type(name)), name)
        if name not in exact and name.isdecimal() and 0 < int(name) <= len(names):
            name = names[int(name) - 1]
        if name not in exact:
            nearest = difflib.get_close_matches(name, names, 8, cutoff=0)
            more = ", ..." * (len(names) > 8)
            raise DataError(f"{path} has no column {text!r}. It has {', '.join(nearest)}{more}.")
        found.append(name)
    return list(dict.fromkeys(found))

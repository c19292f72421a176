"""Choosing each column's role: label, dense, sparse or ignored."""

import difflib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..cells.notation import MISSING
from ..cells.numbers import values_by_mark
from ..errors import DataError, quoted
from ..formats import layouts
from ..formats.base import TableFile
from ..formats.dialect import column_name, match_key

LABEL_NAMES = ("label", "target", "click", "clicked", "is_click", "is_clicked", "y", "rating")
USUAL_NAMES = (*LABEL_NAMES, "user", "item", "user_id", "item_id", "movie_id", "timestamp")
_ID_NAME = re.compile(
    r"(.*[\s_.-])?(ids?|user|item|movie|product|ad|site|zip|code|sku|category|cat)([\s_.-]?\d+)?"
    r"|(user|item|movie|product|ad|site|app|device|session|customer|campaign|category|u|i)ids?"
)
_AMOUNT_NAME = re.compile(r"(.*[\s_.-])?(age|count|num|n|price|amount|total|score)([\s_.-].*)?")
_TIME_NAME = re.compile(r"(.*[\s_.-])?(timestamp|ts|date|datetime)|.*ed_at")
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?|\d\d?[ -][A-Za-z]{3,9}[ -]\d{2,4})"
    r"([ T]\d.*)?"
)
_WITH_UNIT = re.compile(r"-?[\d.,]+ [^\W\d]{1,6}")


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
    """

    layout: str
    labels: list[str]
    dense: list[str]
    sparse: list[str]
    ignored: dict[str, str] = field(default_factory=dict)
    tentative: set[str] = field(default_factory=set)


def resolve(given: Sequence[str] | str, names: Sequence[str], path: object) -> list[str]:
    """Return the columns that a user means, by name or by number from 1."""
    found = []
    for text in [given] if isinstance(given, str) else given:
        name = column_name(str(text))
        if name not in names:
            name = next((each for each in names if match_key(each) == match_key(name)), name)
        if name not in names and name.isdecimal() and 0 < int(name) <= len(names):
            name = names[int(name) - 1]
        if name not in names:
            nearest = difflib.get_close_matches(name, names, 8, cutoff=0)
            more = ", ..." * (len(names) > 8)
            raise DataError(f"{path} has no column {text!r}. It has {', '.join(nearest)}{more}.")
        found.append(name)
    return list(dict.fromkeys(found))


def infer(
    file: TableFile,
    label: Sequence[str] | str | None,
    dense: Sequence[str] | None,
    sparse: Sequence[str] | None,
    ignore: Sequence[str],
) -> Roles:
    """Take the roles that the user gave, and infer the others from the file's sample."""
    sample = {name: cells for name, cells in zip(file.names, file.sample, strict=True) if name}
    names = list(sample)
    labels = resolve(label, names, file.path) if label else [_find_label(file, sample)]
    roles = Roles(
        layouts.layout_of(names),
        labels,
        resolve(dense or (), names, file.path),
        resolve(sparse or (), names, file.path),
        dict.fromkeys(resolve(ignore, names, file.path), "as asked"),
    )
    for name in {*labels, *roles.ignored} & {*roles.dense, *roles.sparse} | set(labels) & set(
        roles.ignored
    ):
        raise DataError(f"Column {name} is named for two roles that exclude each other. Drop one.")
    for name in sorted(set(names) - {*labels, *roles.dense, *roles.sparse, *roles.ignored}):
        if dense is not None and sparse is not None:
            roles.ignored[name] = "not named"
        elif roles.layout == "Criteo" and name in layouts.COUNTS + layouts.CATEGORIES:
            (roles.dense if name in layouts.COUNTS else roles.sparse).append(name)
        else:
            _infer_column(roles, name, sample[name], file)
    # In order of name, so that the order of a file's columns changes nothing.
    roles.dense.sort(key=_natural)
    roles.sparse.sort(key=_natural)
    return roles


def _natural(name: str) -> list[tuple[str, int]]:
    """Return a sort key that puts `c2` before `c10`."""
    return [
        (text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", match_key(name))
    ]


def _find_label(file: TableFile, sample: dict[str, list[str]]) -> str:
    names = list(sample)
    binary = [name for name in names if set(layouts.values_of(sample[name]) or ()) == {0, 1}]
    if named := [name for name in LABEL_NAMES if name in names]:
        return named[0]
    if len(binary) == 1:
        return binary[0]
    raise DataError(
        f"{file.path}: it is not clear which column is the label. Pass --label with one of "
        f"{', '.join((binary or names)[:12])}."
    )


def _infer_column(roles: Roles, name: str, cells: list[str], file: TableFile) -> None:
    """Add one column to `roles`, by its name and its first cells."""
    filled = [cell.strip() for cell in cells if cell.strip() not in MISSING]
    distinct = list(dict.fromkeys(filled))[:300]
    meanings = [values_by_mark(cell) for cell in distinct]
    is_whole = all(
        m.get(file.decimal_mark, next(iter(m.values()), 0.0)).is_integer() for m in meanings
    )
    # Seconds since 1970, or a spreadsheet's days since 1900.
    low, high = (1e8, math.inf) if name.endswith("time") else (3e4, 6e4)
    is_epoch_time = name.endswith(("time", "day")) and all(
        low < m.get(".", 0) < high for m in meanings
    )
    roles.tentative.add(name)
    if _TIME_NAME.fullmatch(name) or (
        distinct and (is_epoch_time or all(map(_DATE.fullmatch, distinct)))
    ):
        roles.ignored[name] = "a time"
    elif is_whole and _ID_NAME.fullmatch(name):
        roles.sparse.append(name)
    elif layouts.is_index(cells):
        roles.ignored[name] = "the rows' numbers"
    elif distinct and 2 * sum(map(bool, meanings)) > len(distinct):
        # A cell that is no number is then reported with its line, not taken for an id.
        roles.dense.append(name)
        if is_whole and not _AMOUNT_NAME.fullmatch(name):
            roles.sparse.append(name)  # a code or a count: the model gets it both ways
    elif len(distinct) > 3 and all(map(_WITH_UNIT.fullmatch, distinct)):
        raise DataError(
            f"{file.path}, column {name}: cells such as {quoted(distinct[0])} are numbers with a "
            f"unit. Remove the unit, or pass --sparse or --ignore with {name}."
        )
    else:
        roles.sparse.append(name)

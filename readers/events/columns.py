"""Which columns of a log have the user, the item and the time."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import DataError
from ..features.roles import resolve
from ..formats.base import TableFile
from ..formats.dialect import match_key, without_type

_PATTERNS = {  # of each role, the plainest names first
    "user": [
        "(user|u)(id|idx)?", "(customer|visitor|member|reviewer|account)(id)?", "session(id)?",
    ],
    "item": [
        "(item|i)(id|idx)?",
        "(movie|product|article|book|song|track|video|news|game|business|place|poi|venue|location)"
        "(id)?|sku|asin|isbn",
    ],
    "time": ["timestamp|time|ts|datetime|(event|unix|unixreview)time(stamp)?", "date|.*edat"],
}  # fmt: skip
USUAL_NAMES = (
    *(name + end for name in ("user", "item", "customer", "product") for end in ("", "_id")),
    "movie_id", "session_id", "timestamp", "time",
)  # fmt: skip
"""They show that a first row of text is a header."""


class Columns(NamedTuple):
    """`all` has the first file's columns, which a later file with no header is given."""

    user: str
    item: str
    time: str | None
    all: tuple[str, ...]


def choose(
    file: TableFile, given: dict[str, str | None], ignore: Sequence[str], like: Columns | None
) -> Columns:
    """Take each role from `given`, or else from `like`, or else by the columns' names."""
    names = list(filter(None, file.names))
    found = {role: resolve(name, names, file.path)[0] for role, name in given.items() if name}
    if len(set(found.values())) < len(found):
        raise DataError("The user, the item and the time must be different columns.")
    taken = {*found.values(), *resolve(ignore, names, file.path)}
    for role in (role for role in _PATTERNS if role not in found):
        free, earlier = [name for name in names if name not in taken], like and getattr(like, role)
        if earlier in free:
            candidates = [str(earlier)]
        else:  # a run that has left the time aside goes on so
            candidates = [] if like and not earlier else _by_name(free, role)
        if len(candidates) > 1 or (not candidates and role != "time"):
            hint = ", or --separator with the mark between its cells" * (len(names) == 1)
            raise DataError(
                f"{file.path}: it is not clear which column is the {role}. Pass --{role} with one "
                f"of {', '.join((candidates or names)[:12])}{hint}."
            )
        found |= {role: candidates[0]} if candidates else {}
        taken |= {*candidates}
    return Columns(found["user"], found["item"], found.get("time"), tuple(names))


def _by_name(names: list[str], role: str) -> list[str]:
    for pattern in _PATTERNS[role]:
        if found := [n for n in names if re.fullmatch(pattern, match_key(without_type(n)))]:
            return found
    return []

"""Which columns of a log have the user, the item and the time."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import DataError
from ..features.roles import resolve
from ..formats.base import TableFile
from ..formats.dialect import column_name, match_key, without_type

_PATTERNS = {  # of each role, the plainest names first
    "user": [
        "(user|u)(id|idx)?", "(customer|visitor|member|reviewer|account)(id)?", "session(id)?",
    ],
    "item": [
        "(item|i)(id|idx)?",
        "(movie|product|article|book|song|track|video|news|game|business|place|poi|venue|location)"
        "(id)?|sku|asin|isbn",
    ],
    "time": [
        "(event|unix)?(timestamp|ts|datetime)(s|ms|us|ns|utc)?|(event|unix|unixreview)time",
        "(event|order|invoice|purchase|transaction|review|click)?(date|time|datetime)|.*edat|tdat",
    ],
}  # fmt: skip
USUAL_NAMES = (
    *(name + end for name in ("user", "item", "customer", "product") for end in ("", "_id")),
    "movie_id", "session_id", "timestamp",
)  # fmt: skip
"""They show that a first row of text is a header."""
_MAYBE_TIME = re.compile(".*(time|date|day).*|.*ed(at|on)")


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
    # A later file may lack a column that the first one's run has ignored.
    ignored = map(column_name, ignore) if like else resolve(ignore, names, file.path)
    taken = {*found.values(), *ignored}
    for role in [role for role in _PATTERNS if role not in found]:
        candidates = _candidates(role, [name for name in names if name not in taken], like)
        if len(candidates) > 1 or (not candidates and role != "time"):
            hint = ", or --separator with the mark between its cells" * (len(names) == 1)
            raise DataError(
                f"{file.path}: it is not clear which column is the {role}. Pass --{role} with one "
                f"of {', '.join((candidates or names)[:12])}{hint}."
            )
        found |= {role: candidates[0]} if candidates else {}
        taken |= {*candidates}
    if like and like.time and "time" not in found:
        for name in sorted({*names} - {*like.all, *taken}):
            if _MAYBE_TIME.fullmatch(match_key(name)):
                raise DataError(
                    f"{file.path} has no {like.time}, which has ordered the earlier events. Rename "
                    f"{name} if that is the time, and else remove it."
                )
    return Columns(found["user"], found["item"], found.get("time"), tuple(names))


def notes(roles: Columns, ignore: Sequence[str]) -> list[str]:
    unused = [n for n in roles.all if n not in {roles.user, roles.item, *map(column_name, ignore)}]
    if roles.time or not unused:
        return []
    return [f"if one of {', '.join(unused[:12])} is the time, name it with --time"]


def _candidates(role: str, free: list[str], like: Columns | None) -> list[str]:
    if like is None:
        return _by_name(free, role)
    if (earlier := getattr(like, role)) is None:  # a run with no time goes on so
        return []
    return [earlier] if earlier in free else _by_name(free, role)


def _by_name(names: list[str], role: str) -> list[str]:
    for pattern in _PATTERNS[role]:
        if found := [n for n in names if re.fullmatch(pattern, match_key(without_type(n)))]:
            return found
    return []

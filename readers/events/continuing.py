"""Appending the events of some files to earlier histories.

The files may repeat earlier events, as a growing log or a sliding window does. Those count once.
With times, a repeat has the same user, item and time. Without, only a whole log can be told from
users who return to their items: it begins with all earlier events of all users.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .histories import Events
from .scratch import ScratchArray, ranges_of
from .stored import RECORD, Contents


class _Part(NamedTuple):
    """The events of a range of users, user by user. `owners` count from the range's first."""

    records: np.ndarray
    owners: np.ndarray


def append(earlier: Events, files: Events) -> tuple[Contents, list[str]]:
    """Return the joined histories, and notes. Both must have the same numbers for their ids."""
    has_times = bool(earlier.columns.time and files.columns.time)
    before = np.pad(earlier.lengths, (0, len(files.lengths) - len(earlier.lengths)))
    is_whole_log = not has_times and all(
        _begins_with(old, new) for _, old, new in _parts(earlier, files, before)
    )
    joined, added, early = ScratchArray(RECORD), np.zeros_like(before), 0
    for users, old, new in _parts(earlier, files, before):
        if has_times:
            new = _without(new, _is_repeat(old, new))
            latest = np.full(len(users), np.iinfo(np.int64).min)
            np.maximum.at(latest, old.owners, old.records["time"])
            early += int((new.records["time"] < latest[new.owners]).sum())
        elif is_whole_log:
            new = _without(new, _places(new.owners) < before[users][new.owners])
        order = np.concatenate([old.owners, new.owners]).argsort(kind="stable")
        joined.write(np.concatenate([old.records, new.records])[order])
        added[users] = np.bincount(new.owners, minlength=len(users))
    repeats = files.rows - int(added.sum())
    notes = [f"{repeats:,} events are in the earlier files too, and count once"] * bool(repeats)
    notes += [f"{early:,} events are older than their user's latest, but go after it"] * bool(early)
    contents = files._contents._replace(file=joined, lengths=before + added, new_lengths=added)
    return contents, notes


def _parts(
    earlier: Events, files: Events, before: np.ndarray
) -> Iterator[tuple[np.ndarray, _Part, _Part]]:
    for users in ranges_of(before + files.lengths):
        numbers = np.arange(len(users))
        old = earlier._records(users[users < len(earlier.lengths)])
        new = _Part(files._records(users), numbers.repeat(files.lengths[users]))
        yield users, _Part(old, numbers.repeat(before[users])), new


def _without(part: _Part, is_dropped: np.ndarray) -> _Part:
    return _Part(part.records[~is_dropped], part.owners[~is_dropped])


def _places(ascending: np.ndarray) -> np.ndarray:
    """Return each value's place among its equals."""
    return np.arange(len(ascending)) - ascending.searchsorted(ascending)


def _begins_with(old: _Part, new: _Part) -> bool:
    places = new.owners.searchsorted(old.owners) + _places(old.owners)
    if (places >= new.owners.searchsorted(old.owners, "right")).any():
        return False
    return bool((new.records["item"][places] == old.records["item"]).all())


def _is_repeat(old: _Part, new: _Part) -> np.ndarray:
    """Match each old event with one new one at most, since a user may act twice at one time."""
    records, owners = (np.concatenate(each) for each in zip(old, new, strict=True))
    keys = np.stack([records["item"], records["time"], owners])
    order = np.lexsort(keys)  # among equals, the old come first
    groups = np.diff(keys[:, order], prepend=0).any(0).cumsum()
    old_in_group = np.bincount(groups, order < len(old.owners))[groups]
    is_repeat = np.empty(len(order), bool)
    is_repeat[order] = _places(groups) < 2 * old_in_group
    return is_repeat[len(old.owners) :]

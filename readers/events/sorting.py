"""Grouping the events by user, a range of users at a time. See Note [Events stay on disk]."""

import numpy as np

from .histories import Events
from .numbering import Numbering
from .scratch import ScratchArray, ranges_of

FIELDS = "user", "item", "time", "rest"
"""`rest` orders the events whose `time` has been rounded to the same number."""
HASHED = np.dtype(list(zip(FIELDS, [np.uint64, np.uint64, np.int64, np.int16], strict=True)))
_NUMBERED = np.dtype(list(zip(FIELDS, [np.int32, np.int32, np.int64, np.int16], strict=True)))


def group(
    hashed: ScratchArray, users: Numbering, items: Numbering, after: Events | None
) -> tuple[ScratchArray, np.ndarray, np.ndarray]:
    """Return the histories, their lengths, and how many of each one's events are new."""
    counts, earlier = np.zeros((2, len(users)), np.int64)
    if after is not None:
        earlier[: len(after.lengths)] = after.lengths
    for block in hashed.blocks():
        np.add.at(counts, users.numbers(block["user"]), 1)
    ranges = list(ranges_of(counts + earlier))
    starts = (counts.cumsum() - counts)[[own[0] for own in ranges]]
    by_range = _by_range(hashed, users, items, [own[-1] for own in ranges], starts.copy())
    hashed.close()
    histories, lengths = ScratchArray(np.int32), counts.copy()
    for own, start in zip(ranges, starts, strict=True):
        events = by_range.read([start], [counts[own].sum()])
        # Ties keep their order.
        ordered = events["item"][np.lexsort((events["rest"], events["time"], events["user"]))]
        if after is not None:
            old = after.read(own[own < len(after.lengths)])
            ordered, lengths[own] = _continued(old, earlier[own], ordered, counts[own])
        histories.write(ordered)
    by_range.close()
    return histories, lengths, counts


def _by_range(
    hashed: ScratchArray, users: Numbering, items: Numbering, lasts: list[int], places: np.ndarray
) -> ScratchArray:
    """Number the events, and write each range's from its place on."""
    result = ScratchArray(_NUMBERED)
    for block in hashed.blocks():
        events = np.empty(len(block), _NUMBERED)
        events["user"], events["item"] = users.numbers(block["user"]), items.numbers(block["item"])
        events["time"], events["rest"] = block["time"], block["rest"]
        ranges = np.searchsorted(lasts, events["user"])
        ends = np.bincount(ranges, minlength=len(lasts)).cumsum()
        for at, own in enumerate(np.split(events[ranges.argsort(kind="stable")], ends[:-1])):
            if len(own):
                places[at] = result.write(own, places[at]) + len(own)
    return result


def _continued(
    old: np.ndarray, old_lengths: np.ndarray, new: np.ndarray, new_lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Put each user's new events after the old, unless they begin with all of the old."""
    users = np.arange(len(old_lengths))
    old_owners, new_owners = users.repeat(old_lengths), users.repeat(new_lengths)
    is_repeated = old_lengths <= new_lengths
    shifts = (new_lengths.cumsum() - new_lengths) - (old_lengths.cumsum() - old_lengths)
    compared = np.flatnonzero(is_repeated[old_owners])
    differs = old[compared] != new[compared + shifts[old_owners[compared]]]
    is_repeated[old_owners[compared[differs]]] = False
    is_kept = ~is_repeated[old_owners]
    order = np.concatenate([old_owners[is_kept], new_owners]).argsort(kind="stable")
    return np.concatenate([old[is_kept], new])[order], new_lengths + old_lengths * ~is_repeated

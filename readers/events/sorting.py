"""Grouping the events by user, a range of users at a time. See Note [Events stay on disk]."""

import numpy as np

from .numbering import Numbering
from .scratch import ScratchArray, ranges_of
from .stored import RECORD

FIELDS = "user", "item", "time", "rest"
"""`rest` orders the events whose `time` has been rounded to the same number."""
HASHED = np.dtype(list(zip(FIELDS, [np.uint64, np.uint64, np.int64, np.int16], strict=True)))
_NUMBERED = np.dtype(list(zip(FIELDS, [np.int32, np.int32, np.int64, np.int16], strict=True)))


def group(
    hashed: ScratchArray, users: Numbering, items: Numbering
) -> tuple[ScratchArray, np.ndarray]:
    """Return the histories, and their lengths."""
    counts = np.zeros(len(users), np.int64)
    for block in hashed.blocks():
        np.add.at(counts, users.numbers(block["user"]), 1)
    ranges = list(ranges_of(counts))
    starts = (counts.cumsum() - counts)[[own[0] for own in ranges]]
    by_range = _by_range(hashed, users, items, [own[-1] for own in ranges], starts.copy())
    hashed.close()
    histories = ScratchArray(RECORD)
    for own, start in zip(ranges, starts, strict=True):
        events = by_range.read([start], [counts[own].sum()])
        order = np.lexsort((events["rest"], events["time"], events["user"]))  # ties keep theirs
        histories.write(events[["item", "time"]][order].astype(RECORD))
    by_range.close()
    return histories, counts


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

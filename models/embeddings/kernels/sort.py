"""Grouping a batch's ids by row. It needs no gradient and no weights, so it can run ahead."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ....common.jit import kernel, run, take_turn, threads_for
from ....common.threads import on_worker_thread
from ..config import ANY_ID
from .distinct import number_distinct
from .layout import BAGS, FIRST_BAG, OUTPUT, TABLE, Bags

_DIGIT_BITS = 11


@dataclass
class SortedSegments:
    """A batch's ids, sorted by table and row.

    An *entry* is one id in that order. A *segment* is all entries of one row.

    Attributes:
        first_entry: Where each table starts in the arrays by entry.
        first_segment: Where each table starts in the arrays by segment. Those have room for the
            most segments that a table could have.
        counts: The number of segments of each table.
        rows: By segment: its row. A table's ascend, but a growing table's ids are in the order
            in which they first occur.
        ends: By segment: where its entries end.
        positions: By entry: the id's index in the batch, ascending within a segment. It is empty
            unless it was asked for.
        sources: By entry: where its bag starts in the flat output, and so in the gradient.
    """

    first_entry: np.ndarray
    first_segment: np.ndarray
    counts: np.ndarray
    rows: np.ndarray
    ends: np.ndarray
    positions: np.ndarray
    sources: np.ndarray

    def of(self, table: int) -> slice:
        """Return a table's part of the arrays by segment."""
        return slice(self.first_segment[table], self.first_segment[table] + self.counts[table])

    def numbers(self) -> np.ndarray:
        """Return, by segment, its index within its table."""
        firsts = np.repeat(self.first_segment[:-1], np.diff(self.first_segment))
        numbers: np.ndarray = np.arange(len(self.rows)) - firsts
        return numbers


def sort_by_row(bags: Bags, with_positions: bool) -> SortedSegments:
    """Sort on the host. A key packs the row and the id's index into 63 bits.

    A growing table's ids may need all 64, so they are grouped by hashing. Their `row_bits` are 0.
    """
    features, tables = bags.features, len(bags.shapes)
    first_bags = features[:, FIRST_BAG]
    sizes = bags.offsets[first_bags + features[:, BAGS]] - bags.offsets[first_bags]
    first = np.zeros(tables + 1, np.int64)
    np.add.at(first, features[:, TABLE] + 1, sizes)
    first = first.cumsum()
    rows = np.array([shape.rows for shape in bags.shapes], np.int64)
    bits = [0 if count == ANY_ID else max(1, (count - 1).bit_length()) for count in rows.tolist()]
    for shape, width, size in zip(bags.shapes, bits, np.diff(first).tolist(), strict=True):
        if width + size.bit_length() > 63:
            raise ValueError(f"Table {shape.name!r} has too many rows for {size:,} ids a batch.")
    row_bits = np.array(bits, np.int64)
    most_segments = np.where(rows == ANY_ID, np.diff(first), np.minimum(np.diff(first), rows))
    first_segment = np.concatenate([[0], most_segments.cumsum()])
    segments = SortedSegments(
        first,
        first_segment,
        counts=np.zeros(tables, np.int64),
        rows=np.empty(first_segment[-1], np.int64),
        ends=np.empty(first_segment[-1], np.uint32),
        positions=np.empty(first[-1] if with_positions else 0, np.uint32),
        sources=np.empty(first[-1], np.uint32),
    )
    # On a lane the sort has a whole step, and more threads would only stall the dense step's.
    threads = 1 if on_worker_thread() or tables < 2 else threads_for(16 * len(bags.ids))
    arguments = features, bags.offsets, bags.ids, bags.stride, row_bits
    run(_sort, threads, *arguments, *vars(segments).values())
    return segments


@kernel
def _radix_sort(keys: Any, spare: Any, low: int, bits: int) -> Any:
    """Sort by `bits` bits from bit `low`, keeping the order of equals. Return the sorted array."""
    passes = (bits + _DIGIT_BITS - 1) // _DIGIT_BITS
    width = (bits + passes - 1) // passes
    mask = np.uint64((1 << width) - 1)
    for number in range(passes):
        shift, places = np.uint64(low + number * width), np.zeros(1 << width, np.uint32)
        for key in keys:
            places[(key >> shift) & mask] += np.uint32(1)
        total = 0
        for digit in range(len(places)):
            places[digit], total = total, total + places[digit]
        for key in keys:
            place = places[(key >> shift) & mask]
            places[(key >> shift) & mask] = place + np.uint32(1)
            spare[place] = key
        keys, spare = spare, keys
    return keys


@kernel
def _entries_by_number(numbers: Any, start: int, ends: Any) -> None:
    """Replace each id's segment with its entry, and fill in the segments' ends."""
    ends[:] = 0
    for number in numbers:
        ends[number] += np.uint32(1)
    for segment in range(len(ends)):
        ends[segment], start = start, start + ends[segment]
    for at in range(len(numbers)):
        entry = ends[numbers[at]]
        ends[numbers[at]] = entry + np.uint32(1)
        numbers[at] = entry


@kernel
def _sort(
    counter: Any, features: Any, offsets: Any, ids: Any, stride: int, row_bits: Any,
    first: Any, first_segment: Any, counts: Any, rows: Any, ends: Any, positions: Any, sources: Any,
) -> None:  # fmt: skip
    largest = (first[1:] - first[:-1]).max() if len(counts) else 0
    keys, spare = np.empty(largest, np.uint64), np.empty(largest, np.uint64)
    position_of, source_of = np.empty(largest, np.uint32), np.empty(largest, np.uint32)
    while True:
        table = take_turn(counter)
        if table >= len(counts):
            break
        start, size, low = first[table], 0, 63 - row_bits[table]
        # Where it can, a key carries the source itself in place of the index.
        carries_source = 0 < row_bits[table] < 32 and not len(positions)
        for feature in features:
            if feature[TABLE] == table:
                for bag in range(feature[BAGS]):
                    at, source = feature[FIRST_BAG] + bag, feature[OUTPUT] + bag * stride
                    for position in range(offsets[at], offsets[at + 1]):
                        key = np.int64(ids[position])
                        if carries_source:
                            keys[size] = key << low | source
                        else:
                            keys[size] = key << low | size if row_bits[table] else key
                            position_of[size], source_of[size] = position, source
                        size += 1
        if not row_bits[table]:
            numbers, segment = spare[:size].view(np.int64), first_segment[table]
            counts[table] = number_distinct(keys[:size].view(np.int64), rows[segment:], numbers)
            _entries_by_number(numbers, start, ends[segment : segment + counts[table]])
            for origin in range(size):
                sources[numbers[origin]] = source_of[origin]
                if len(positions):
                    positions[numbers[origin]] = position_of[origin]
            continue
        ordered = _radix_sort(keys[:size], spare[:size], low, row_bits[table])
        last, previous, mask = first_segment[table] - 1, np.int64(-1), np.uint64((1 << low) - 1)
        for entry in range(size):
            row, origin = np.int64(ordered[entry] >> np.uint64(low)), ordered[entry] & mask
            last += row != previous  # no branch: it would be mispredicted half the time
            rows[last], ends[last], previous = row, start + entry + 1, row
            sources[start + entry] = origin if carries_source else source_of[origin]
            if len(positions):
                positions[start + entry] = position_of[origin]
        counts[table] = last + 1 - first_segment[table]


@kernel
def spread(values: Any, start: int, ends: Any, positions: Any, result: Any) -> None:
    """Give each id of a table the value of its segment."""
    for at in range(len(values)):
        for entry in range(start, ends[at]):
            result[positions[entry]] = values[at]
        start = ends[at]

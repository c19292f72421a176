"""A batch's ids, checked and laid out for the kernels. See Note [Kernels trust their ids]."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ....common.jit import kernel
from ..config import ANY_ID, TableShape

# The columns of `Bags.features`.
TABLE, FIRST_BAG, BAGS, OUTPUT, MEAN = range(5)
_INT32_MAX = 2**31 - 1


class Feature(NamedTuple):
    """A feature's name, the index of its table in the request, and whether it takes the mean."""

    name: str
    table: int
    mean: bool = False


class Place(NamedTuple):
    """Some consecutive bags of a feature, and the float of the output at which their sums start."""

    feature: Feature
    first_bag: int
    bags: int
    output: int


@dataclass
class Bags:
    """The checked ids of one request, and where each bag's sum goes.

    Attributes:
        shapes: The tables.
        features: One row for each feature, with five columns. TABLE indexes `shapes`. FIRST_BAG
            and BAGS give its range in `offsets`. OUTPUT is where its first bag starts in the flat
            output. MEAN is 1 for mean pooling.
        ids: All ids. No one else has this array.
        offsets: Where each bag starts in `ids`, and where the last one ends.
        stride: The floats in the output from one bag of a feature to its next.
        output_shape: The shape of the lookup's result.
    """

    shapes: Sequence[TableShape]
    features: np.ndarray
    ids: np.ndarray
    offsets: np.ndarray
    stride: int
    output_shape: tuple[int, int]

    @property
    def work(self) -> int:
        """About how many floats a lookup reads."""
        return len(self.ids) * max((shape.dim for shape in self.shapes), default=0)

    @property
    def has_means(self) -> bool:
        return bool(self.features[:, MEAN].any())

    def scales(self, weights: np.ndarray | None) -> np.ndarray:
        """Return each id's factor in its bag, or an empty array if all are 1."""
        if weights is not None and weights.shape != self.ids.shape:
            raise ValueError(
                f"There are {len(self.ids)} ids, but weights of shape {weights.shape}."
            )
        if weights is None and not self.has_means:
            return np.empty(0, np.float32)
        scales = np.ones(len(self.ids), np.float32) if weights is None else weights.astype("f4")
        _divide_means(scales, self.offsets, self.features)
        return scales


def pooled_bags(
    shapes: Sequence[TableShape],
    features: Sequence[Feature],
    key_indices: Sequence[int],
    ids: np.ndarray,
    lengths: np.ndarray,
    batch_size: int,
    owns_ids: bool = False,
) -> Bags:
    """Check and lay out the ids of a pooled lookup, whose output is (batch size, all dims).

    Args:
        shapes: The tables.
        features: The features to look up, in the order of the output's columns.
        key_indices: For each feature, its index among the batch's keys.
        ids: The batch's ids.
        lengths: The size of each of the batch's bags.
        batch_size: The number of bags for each key.
        owns_ids: Whether no one else has `ids`, which then need no copy.
    """
    places, column = [], 0
    for feature, place in zip(features, key_indices, strict=True):
        places.append(Place(feature, place * batch_size, batch_size, column))
        column += shapes[feature.table].dim
    return placed_bags(
        shapes, places, ids, offsets_of(lengths, ids), (batch_size, column), owns_ids
    )


def single_bags(
    shapes: Sequence[TableShape],
    features: Sequence[Feature],
    ids: np.ndarray,
    counts: Sequence[int],
) -> Bags:
    """Give each id a bag of its own. `counts` are the features' ids; the output is (ids, dim)."""
    starts, dim = offsets_of(np.asarray(counts, np.int64), ids).tolist(), shapes[0].dim
    places = [
        Place(feature._replace(mean=False), starts[at], counts[at], starts[at] * dim)
        for at, feature in enumerate(features)
    ]
    return placed_bags(shapes, places, ids, np.arange(len(ids) + 1), (len(ids), dim))


def offsets_of(lengths: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return where each bag starts in `ids`, and where the last one ends."""
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise ValueError(f"Ids must be a flat tensor of integers, not {ids.dtype} {ids.shape}.")
    offsets = np.zeros(lengths.size + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    if offsets[-1] != len(ids) or (
        lengths.size and not 0 <= lengths.min() <= lengths.max() <= len(ids)
    ):
        raise ValueError(
            f"The bags' lengths must be 0 or more and add up to the {len(ids)} ids, but their "
            f"sum is {offsets[-1]}."
        )
    return offsets


def placed_bags(
    shapes: Sequence[TableShape],
    places: Sequence[Place],
    ids: np.ndarray,
    offsets: np.ndarray,
    output_shape: tuple[int, int],
    owns_ids: bool = False,
) -> Bags:
    """Check the ids of any lookup. The places must fill the output, whose width is the stride."""
    features = features_of(places, len(ids), len(offsets), output_shape)
    names = [place.feature.name for place in places]
    return checked_bags(shapes, features, names, ids, offsets, output_shape, owns_ids)


def checked_bags(
    shapes: Sequence[TableShape],
    features: np.ndarray,
    names: Any,
    ids: np.ndarray,
    offsets: np.ndarray,
    output_shape: tuple[int, int],
    owns_ids: bool,
) -> Bags:
    """The same for `Bags.features`. `names` has the feature of each of its rows."""
    first_bags, tables = features[:, FIRST_BAG], features[:, TABLE]
    starts, ends = offsets[first_bags], offsets[first_bags + features[:, BAGS]]
    rows = np.array([shape.rows for shape in shapes], np.int64)[tables]

    def owner(at: int) -> tuple[str, TableShape]:
        return str(names[at]), shapes[tables[at]]

    kind = np.int32 if has_short_ids(shapes) else np.int64
    # The copy is checked, since the loader may write to the original. But converting could wrap a
    # bad id into a good one.
    if ids.dtype == np.int64 != kind:
        may_wrap = _narrow(np.ascontiguousarray(ids), own := np.empty(len(ids), np.int32))
    else:
        own, may_wrap = ids.astype(kind, order="C", copy=not owns_ids), ids.dtype != kind
    for each in (ids, own) if may_wrap else (own,):
        _check_ranges(each, starts, ends, rows, owner)
    return Bags(shapes, features, own, offsets, output_shape[1], output_shape)


def features_of(
    places: Sequence[Place], ids: int, offsets: int, output_shape: tuple[int, int]
) -> np.ndarray:
    """Return `Bags.features`, after checking the numbers of ids, offsets and output floats."""
    rows = [(feature.table, *place, feature.mean) for feature, *place in places]
    layout = np.array(rows, np.int64).reshape(-1, 5)
    if max(ids, offsets, output_shape[0] * output_shape[1]) > _INT32_MAX:
        raise ValueError(
            f"A batch may have at most {_INT32_MAX:,} ids and output floats. Split it."
        )
    if len(layout) and (layout[:, FIRST_BAG] + layout[:, BAGS]).max() >= offsets:
        raise ValueError("The batch has fewer lengths than keys times rows.")
    return layout


def has_short_ids(shapes: Iterable[TableShape]) -> bool:
    """Whether 32 bits hold every row's number."""
    return all(shape.rows != ANY_ID and shape.rows <= _INT32_MAX for shape in shapes)


def check_ids(
    ids: np.ndarray, starts: np.ndarray, ends: np.ndarray, owners: Sequence[tuple[str, TableShape]]
) -> None:
    """Raise IndexError for the first id of `ids[starts[i]:ends[i]]` outside its owner's table."""
    rows = np.array([shape.rows for _, shape in owners], np.int64)
    _check_ranges(ids, starts, ends, rows, owners.__getitem__)


def _check_ranges(
    ids: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    rows: np.ndarray,
    owner: Callable[[int], tuple[str, TableShape]],
) -> None:
    kind = np.int32 if ids.dtype == np.int32 else np.int64
    at, value = _first_outside(np.ascontiguousarray(ids, kind), starts, ends, rows)
    if at >= 0:
        feature, shape = owner(at)
        raise IndexError(
            f"Feature {feature!r} has the id {value}, but table {shape.name!r} has the rows 0 to "
            f"{shape.rows - 1}. Give the table more rows, or take the ids modulo its rows."
        )


@kernel
def _narrow(ids: Any, result: Any) -> bool:
    """Copy 64-bit ids to 32 bits, and return whether any is negative or too large for that."""
    bits = 0
    for at in range(len(ids)):
        bits |= ids[at]
        result[at] = ids[at]
    return bits >> 31 != 0


@kernel
def _first_outside(ids: Any, starts: Any, ends: Any, rows: Any) -> tuple[int, int]:
    for at in range(len(rows)):
        if rows[at] == ANY_ID:
            continue
        part, limit = ids[starts[at] : ends[at]], np.uint64(rows[at])
        outside: Any = False
        for position in range(len(part)):  # no early exit, so that it vectorises
            outside |= np.uint64(np.int64(part[position])) >= limit
        if outside:
            for value in part:
                if np.uint64(np.int64(value)) >= limit:
                    return at, value
    return -1, 0


@kernel
def _divide_means(scales: Any, offsets: Any, features: Any) -> None:
    for feature in features:
        if feature[MEAN]:
            for bag in range(feature[FIRST_BAG], feature[FIRST_BAG] + feature[BAGS]):
                length = np.float32(offsets[bag + 1] - offsets[bag])
                for position in range(offsets[bag], offsets[bag + 1]):
                    scales[position] /= length

"""Sending a batch's ids to the ranks that have their rows, in two all-to-alls.

The first has the sizes. Each rank gets two flags and the sender's batch size, and then the numbers
of parts and of ids for each unit that it serves. The second has 32-bit words: the parts' lengths,
then the ids, then their weights if there are any. A sequence's parts are single ids, and need no
lengths.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ....common.devices import Download, upload
from ....common.jit import kernel
from ..config import shape_of
from ..id_checks import IdBatch
from ..kernels.distinct import distinct
from ..kernels.layout import check_ids
from .base import Parts, Split
from .routes import Routes, Unit

ABSENT = -1
"""The number of parts of a unit whose features the batch lacks."""
_IS_WEIGHTED, _IS_PLAIN, _BATCH_SIZE, _FIRST_UNIT = range(4)


class SentUnit(NamedTuple):
    """What the sender keeps of a unit, to combine the sums that come back.

    Attributes:
        parts_per_shard: How many sums each shard will send.
        picks: As in `Split`.
        lengths: The sizes of the bags of each feature that the batch has.
        numbers: For a sequence table, each id's index among the distinct ones that were split.
        weights: For a sequence table, the batch's weights for its ids.
    """

    parts_per_shard: np.ndarray
    picks: Any
    lengths: dict[str, np.ndarray]
    numbers: np.ndarray | None
    weights: np.ndarray | None


class ReceivedIds(NamedTuple):
    """The parts that all ranks have sent to this one, rank after rank and unit after unit.

    Attributes:
        parts: All parts.
        counts: By rank and by unit that this rank serves: the number of parts, or `ABSENT`.
        batch_sizes: Each rank's batch size if the call is plain, and otherwise None.
    """

    parts: Parts
    counts: np.ndarray
    batch_sizes: list[int] | None


class IdExchange:
    """One call's exchange. Building it checks the ids and sends the sizes."""

    def __init__(
        self,
        routes: Routes,
        batch: IdBatch,
        weights: np.ndarray | None,
        group: dist.ProcessGroup,
        device: torch.device,
    ) -> None:
        self._routes, self._group, self._device = routes, group, device
        self._id_type = np.int32 if routes.has_short_ids else np.int64
        self._served = routes.served_by[group.rank()]
        _check_ids(routes, batch)
        self._batch, self._weights = batch, weights
        bags = [batch.bags.get(name) for unit in routes.units for name in unit.features]
        strides = {len(each) for each in bags if each is not None}
        is_plain = routes.can_be_plain and None not in bags and len(strides) == 1
        flags = [weights is not None, is_plain, max(strides)]
        if is_plain:
            sizes = self._pack_whole_features(flags)
        else:
            by_unit = self._split_units()
            self.sent = {at: sent for at, (_, sent) in by_unit.items()}
            sizes = self._pack({at: split for at, (split, _) in by_unit.items()}, flags)
        outgoing = [_FIRST_UNIT + 2 * len(units) for units in routes.served_by]
        self._pending = self._start(sizes, [outgoing[group.rank()]] * group.size(), outgoing)

    @functools.cached_property
    def sent(self) -> dict[int, SentUnit]:
        """By the index of each unit that the batch has. Only a call that is not plain needs it."""
        return {at: sent for at, (_, sent) in self._split_units().items()}

    def _split_units(self) -> dict[int, tuple[Split, SentUnit]]:
        return {
            at: _split(unit, self._routes.is_sequence(at), self._batch, self._weights)
            for at, unit in enumerate(self._routes.units)
            if any(name in self._batch.bags for name in unit.features)
        }

    def _pack_whole_features(self, flags: list[int]) -> np.ndarray:
        """Do what `_pack` does, for a batch whose features each go to one rank as they are."""
        batch, units, lengths = self._batch, self._routes.units, np.diff(self._batch.offsets)
        is_short, sizes, pieces = self._id_type is np.int32, list[int](), list[np.ndarray]()
        self._words_per_rank: list[int] = []
        for served in self._routes.served_by:
            bags = [batch.bags[units[at].features[0]] for at in served]
            places = [batch.ids_of(units[at].features[0]) for at in served]
            ids = [batch.ids[place] for place in places]
            own = [lengths[each.start : each.stop] for each in bags]
            own += ids if is_short else [each.astype(np.int64).view(np.int32) for each in ids]
            if self._weights is not None:
                own += [np.ascontiguousarray(self._weights[p]).view(np.int32) for p in places]
            pieces += own
            self._words_per_rank.append(sum(map(len, own)))
            sizes += [*flags, *(len(part) for pair in zip(bags, ids, strict=True) for part in pair)]
        self._words = np.concatenate(pieces, dtype=np.int32, casting="unsafe")
        return np.array(sizes, np.int64)

    def _pack(self, by_unit: dict[int, Split], flags: list[int]) -> np.ndarray:
        """Lay the words out for all ranks, and return the sizes to send."""
        routes, (ranks, units) = self._routes, self._routes.serves.shape
        sizes = np.tile([ABSENT, 0], (ranks, units, 1))
        counts, sections = np.zeros((ranks, 3, units), np.int64), []
        for at, (parts, part_starts, id_starts, _) in by_unit.items():
            owners = routes.units[at].sharding.ranks
            per_shard = [starts[1:] - starts[:-1] for starts in (part_starts, id_starts)]
            sizes[owners, at, 0], sizes[owners, at, 1] = per_shard
            lengths = None if routes.is_sequence(at) else parts.lengths
            columns = (lengths, np.int32), (parts.ids, self._id_type), (parts.weights, np.float32)
            for section, (values, dtype) in enumerate(columns):
                if values is not None:
                    words = np.ascontiguousarray(values, dtype).view(np.int32)
                    counts[owners, section, at] = per_shard[section > 0] * (dtype().itemsize // 4)
                    sections.append((words, (owners, section, at)))
        starts = counts.cumsum().reshape(counts.shape) - counts
        self._words_per_rank = counts.sum((1, 2)).tolist()
        self._words = np.empty(sum(self._words_per_rank), np.int32)
        for words, place in sections:
            _deal(words, counts[place], starts[place], self._words)
        with_flags = np.hstack([np.tile(flags, (ranks, 1)), sizes.reshape(ranks, -1)])
        is_sent = np.hstack([np.ones((ranks, len(flags)), bool), routes.serves.repeat(2, 1)])
        sent: np.ndarray = with_flags[is_sent]
        return sent

    def _start(self, values: np.ndarray, incoming: list[int], outgoing: list[int]) -> Any:
        with torch.inference_mode(False):  # gloo's own thread writes the result
            source = upload(values, self._device)
            target = source.new_empty(sum(incoming))
        work = dist.all_to_all_single(
            target, source, incoming, outgoing, self._group, async_op=True
        )
        return work, target

    def _finish(self) -> np.ndarray:
        (work, target), self._pending = self._pending, None
        work.wait()
        values: np.ndarray = Download(target, self._device).wait().numpy()
        return values

    def send_ids(self) -> None:
        """Wait for the sizes, and start sending the ids."""
        self._sizes = sizes = self._finish().reshape(self._group.size(), -1)
        self._is_pooled = np.array([not self._routes.is_sequence(at) for at in self._served], bool)
        lengths = sizes[:, _FIRST_UNIT::2].clip(0)[:, self._is_pooled].sum(1)
        ids, id_words = sizes[:, _FIRST_UNIT + 1 :: 2].sum(1), self._id_type().itemsize // 4
        self._sections = np.stack([lengths, ids * id_words, ids * sizes[:, _IS_WEIGHTED]], 1)
        incoming = self._sections.sum(1).tolist()
        self._pending = self._start(self._words, incoming, self._words_per_rank)
        del self._words

    def receive_ids(self) -> ReceivedIds:
        """Wait for the ids."""
        sizes, sections = self._sizes, np.split(self._finish(), self._sections.cumsum()[:-1])
        counts, ids = sizes[:, _FIRST_UNIT::2], np.concatenate(sections[1::3]).view(self._id_type)
        lengths = np.concatenate(sections[::3])
        if not self._is_pooled.all():
            are_pooled = np.tile(self._is_pooled, len(counts)).repeat(counts.clip(0).ravel())
            lengths = _among_ones(lengths, are_pooled)
        weights = None
        if sizes[:, _IS_WEIGHTED].any():
            are_weighted = sizes[:, _IS_WEIGHTED].repeat(sizes[:, _FIRST_UNIT + 1 :: 2].sum(1))
            weights = _among_ones(np.concatenate(sections[2::3]).view(np.float32), are_weighted > 0)
        batch_sizes = sizes[:, _BATCH_SIZE].tolist() if sizes[:, _IS_PLAIN].all() else None
        return ReceivedIds(Parts(lengths, ids, weights), counts, batch_sizes)


def _check_ids(routes: Routes, batch: IdBatch) -> None:
    """Raise on the rank whose batch has a bad id, with the id as that batch has it."""
    owners = [
        (name, shape_of(unit.sharding.table))
        for unit in routes.units
        for name in unit.features
        if name in batch.bags
    ]
    bags = np.array([(batch.bags[name].start, batch.bags[name].stop) for name, _ in owners])
    check_ids(batch.ids, batch.offsets[bags[:, 0]], batch.offsets[bags[:, 1]], owners)


def _split(
    unit: Unit, is_sequence: bool, batch: IdBatch, weights: np.ndarray | None
) -> tuple[Split, SentUnit]:
    lengths = {name: batch.lengths_of(name) for name in unit.features if name in batch.bags}
    places = [batch.ids_of(name) for name in lengths]
    numbers = kept_weights = None
    if is_sequence:  # each distinct id travels once, and so does its row
        ids, numbers = distinct(np.concatenate([batch.ids[place] for place in places]))
        bags = Parts(np.ones(len(ids), np.int64), ids, None)
        if weights is not None:
            kept_weights = np.concatenate([weights[place] for place in places])
            bags = bags._replace(weights=np.ones(len(ids), np.float32))
    else:
        own_weights = None if weights is None else weights[places[0]]
        bags = Parts(lengths[unit.features[0]], batch.ids[places[0]], own_weights)
    split = unit.sharding.split(bags)
    return split, SentUnit(np.diff(split.part_starts), split.picks, lengths, numbers, kept_weights)


@kernel
def _deal(words: Any, counts: Any, starts: Any, result: Any) -> None:
    """Copy consecutive runs of `words` to their starts in `result`."""
    first = 0
    for run in range(len(counts)):
        source, target = words[first : first + counts[run]], result[starts[run] :]
        for at in range(len(source)):
            target[at] = source[at]
        first += counts[run]


def _among_ones(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    result = np.ones(len(mask), values.dtype)
    result[mask] = values
    return result

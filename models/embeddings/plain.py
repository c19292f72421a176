"""`EmbeddingTables` in torch's own operators, for inference and for tracers.

Note [A graph that any batch fits]
    Where a feature's ids end is a value, and a tracer knows only shapes. So the ids are never cut
    apart. Tables of one width share a matrix, and each id finds its part of it through its bag.
    That also keeps the graph's size independent of the number of features. Every operator here has
    a counterpart in ONNX, which rules out `searchsorted` and `repeat_interleave`.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from .config import Table
from .jagged import JaggedEmbeddings
from .keyed import KeyedEmbeddings, SeparateEmbeddings
from .module import EmbeddingTables, local_storages
from .storage.snapshot import rows_per_block

NO_ID = -1
"""Gives zeros in a table of fixed size, as any id without a row does in a growing one."""


class PlainTables(nn.Module):
    """A copy of the rows of `EmbeddingTables`, with the lookup that those have in `eval()` mode."""

    def __init__(self, source: EmbeddingTables) -> None:
        super().__init__()
        self.tables = source.tables
        # The order of the source's `values()`, which has the tables on the host first.
        storages = local_storages(source)
        ordered = sorted(self.tables, key=lambda table: storages[table.name].device.type != "cpu")
        self.features = [feature for table in ordered for feature in table.features]
        alike: dict[Any, list[Table]] = {}
        for table in ordered:
            alike.setdefault((table.dim, table.dtype, table.pooling, not table.rows), []).append(
                table
            )
        self.groups = nn.ModuleList(_TableGroup(source, tables) for tables in alike.values())

    def forward(self, features: Any) -> KeyedEmbeddings:
        """Return what `EmbeddingTables` return for a `KeyedIds` or a `KeyedJaggedTensor`."""
        if not hasattr(features, "weights_or_none"):
            raise TypeError(
                f"Pass a KeyedJaggedTensor or KeyedIds, not a {type(features).__name__}."
            )
        bags = _Bags(features)
        if not (keys := [feature for feature in self.features if feature in bags.keys]):
            raise ValueError(f"The batch lacks the features of all tables. It has {bags.keys}.")
        groups: list[Any] = list(self.groups)
        groups = [group for group in groups if not group.spans.keys().isdisjoint(keys)]
        if bags.is_uniform and all(group.pooling for group in groups):
            return _side_by_side(groups, bags, keys)
        by_key = {key: part for group in groups for key, part in group.by_key(bags).items()}
        if any(isinstance(part, JaggedEmbeddings) for part in by_key.values()) or (
            len({bags.strides[bags.keys.index(key)] for key in keys}) > 1
        ):
            return SeparateEmbeddings({key: by_key[key] for key in keys})
        return _joined(by_key, keys)


def _side_by_side(groups: Sequence[Any], bags: "_Bags", keys: list[str]) -> KeyedEmbeddings:
    if len(groups) > 1:
        return _joined({k: part for g in groups for k, part in g.by_key(bags).items()}, keys)
    # The usual case, in a few operators for any number of features.
    sums = groups[0].pooled(bags).unflatten(0, (len(bags.keys), bags.strides[0]))
    if keys != bags.keys:
        sums = sums.index_select(0, bags.ids.new_tensor([bags.keys.index(key) for key in keys]))
    return KeyedEmbeddings(keys, [sums.shape[2]] * len(keys), sums.transpose(0, 1).flatten(1))


def _joined(by_key: dict[str, Any], keys: list[str]) -> KeyedEmbeddings:
    parts = [by_key[key] for key in keys]
    return KeyedEmbeddings(keys, [part.shape[1] for part in parts], torch.cat(parts, 1))


class _Bags:
    """A call's ids, each with the number of its bag and of its key."""

    def __init__(self, features: Any) -> None:
        self.keys, self.weights = list(features.keys()), features.weights_or_none()
        self.ids, self.lengths = features.values().long(), features.lengths().reshape(-1).long()
        self.is_uniform = not features.variable_stride_per_key()
        self.strides = (
            [self.lengths.shape[0] // len(self.keys)] * len(self.keys)
            if self.is_uniform
            else features.stride_per_key()
        )
        # An id's bag is the number of bags that end at or before it.
        count, ends = self.ids.shape[0], self.lengths.cumsum(0)
        endings = ends.new_zeros(count + 1).scatter_add(0, ends, torch.ones_like(ends))
        self.bag_of_id = endings.cumsum(0).narrow(0, 0, count)
        numbers = torch.arange(len(self.keys), device=ends.device)
        key_of_bag = (
            numbers[:, None].expand(-1, self.strides[0]).reshape(-1)
            if self.is_uniform
            else torch.cat([numbers[at].expand(size) for at, size in enumerate(self.strides)])
        )
        self.key_of_id = key_of_bag.index_select(0, self.bag_of_id)

    def for_each_id(self, by_key: list[int]) -> torch.Tensor:
        spread: torch.Tensor = self.ids.new_tensor(by_key).index_select(0, self.key_of_id)
        return spread

    def of_key(self, by_bag: torch.Tensor, key: str) -> torch.Tensor:
        at = self.keys.index(key)
        return by_bag.narrow(0, sum(self.strides[:at]), self.strides[at])


class _TableGroup(nn.Module):
    """Tables of one kind, one after the other. See Note [A graph that any batch fits].

    Attributes:
        rows: A row of zeros, and then each table's rows.
        ids: If the tables grow, the id of each row. They ascend within a table.
        spans: For each feature, its table's first row and the row after its last.
    """

    ids: torch.Tensor | None

    def __init__(self, source: EmbeddingTables, tables: Sequence[Table]) -> None:
        super().__init__()
        ids, like = [source.ids(table.name) for table in tables], tables[0]
        bounds = list(accumulate(map(len, ids), initial=1))
        weight = torch.zeros(bounds[-1], like.dim, dtype=like.dtype, device="cpu")
        step = rows_per_block(like.dim)  # so that no table is in memory a third time
        for table, own, first in zip(tables, ids, bounds, strict=False):
            for at in range(0, len(own), step):
                block = source.read(table.name, own[at : at + step])
                weight[first + at : first + at + len(block)] = block
        self.rows, self.pooling = nn.Embedding.from_pretrained(weight), like.pooling
        self.register_buffer("ids", None if like.rows else torch.cat([ids[0].new_zeros(1), *ids]))
        self.spans = {
            feature: (bounds[at], bounds[at + 1])
            for at, table in enumerate(tables)
            for feature in table.features
        }

    def by_key(self, bags: _Bags) -> dict[str, torch.Tensor | JaggedEmbeddings]:
        keys = [key for key in bags.keys if key in self.spans]
        if self.pooling:
            pooled = self.pooled(bags)
            return {key: bags.of_key(pooled, key) for key in keys}
        vectors, found = self._vectors(bags), dict[str, torch.Tensor | JaggedEmbeddings]()
        for key in keys:
            own = (bags.key_of_id == bags.keys.index(key)).nonzero().squeeze(1)
            weights = None if bags.weights is None else bags.weights.index_select(0, own)
            lengths = bags.of_key(bags.lengths, key)
            found[key] = _TraceableJagged(vectors.index_select(0, own), lengths, weights)
        return found

    def pooled(self, bags: _Bags) -> torch.Tensor:
        """Return a vector for each bag of the call. Those of other groups' features are zeros."""
        vectors = self._vectors(bags)
        if bags.weights is not None:
            vectors = vectors * bags.weights.float()[:, None]
        # Not index_add: it becomes ScatterND, whose threads may race on a bag in onnxruntime.
        sums = vectors.new_zeros(bags.lengths.shape[0], vectors.shape[1])
        sums = sums.scatter_add(0, bags.bag_of_id[:, None].expand_as(vectors), vectors)
        return sums / bags.lengths.clamp(min=1).float()[:, None] if self.pooling == "mean" else sums

    def _vectors(self, bags: _Bags) -> torch.Tensor:
        spans = [self.spans.get(key, (0, 0)) for key in bags.keys]
        first, end = (bags.for_each_id([span[side] for span in spans]) for side in (0, 1))
        if self.ids is None:
            rows = first + bags.ids
            # An id outside its table must fail in the lookup, and not reach the next table.
            rows = torch.where((rows >= first) & (rows < end), rows, self.rows.num_embeddings)
            rows = torch.where((bags.ids == NO_ID) | (end == 0), 0, rows)
        else:
            rows = self._search(self.ids, bags.ids, first, end)
        vectors: torch.Tensor = self.rows(rows)
        return vectors.float()

    def _search(
        self, known: torch.Tensor, ids: torch.Tensor, first: torch.Tensor, end: torch.Tensor
    ) -> torch.Tensor:
        """Return each id's row between its `first` and `end`, or 0, by a binary search."""
        longest = max(stop - start for start, stop in self.spans.values())
        last = (end - 1).clamp(min=0)
        rows = torch.minimum(first, last)
        for bit in reversed(range(max(0, longest - 1).bit_length())):
            further = torch.minimum(rows + (1 << bit), last)
            rows = torch.where(known.index_select(0, further) <= ids, further, rows)
        return torch.where((first < end) & (known.index_select(0, rows) == ids), rows, 0)


class _TraceableJagged(JaggedEmbeddings):
    """Pads without turning a size into a Python number, which would fix it in the graph."""

    def to_padded_dense(
        self, desired_length: int | None = None, padding_value: float = 0.0, *, side: str = "right"
    ) -> torch.Tensor:
        is_padding, rows = self.padding_mask(desired_length, side=side), self.values()
        length, ends = is_padding.shape[1], self.lengths().cumsum(0)
        starts = ends - self.lengths() if side == "right" else ends - length
        places = starts[:, None] + torch.arange(length, device=rows.device)
        padded = torch.cat([rows.new_full((1, rows.shape[1]), padding_value), rows])
        return nn.functional.embedding(torch.where(is_padding, 0, places + 1), padded)

    def padding_mask(
        self, desired_length: int | None = None, *, side: str = "right"
    ) -> torch.Tensor:
        if desired_length is not None or side not in ("left", "right"):
            return super().padding_mask(desired_length, side=side)
        lengths = self.lengths()
        longest = nn.functional.pad(lengths, (1, 0)).max().item()
        places = torch.arange(longest, device=lengths.device)
        return (places if side == "right" else longest - 1 - places) >= lengths[:, None]

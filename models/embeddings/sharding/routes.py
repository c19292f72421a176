"""Which rank serves which features. All ranks derive the same answer from the shardings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..config import shape_of
from ..kernels.layout import has_short_ids
from ..storage.placement import follows_model
from .base import TableSharding
from .row_wise import RowWiseSharding


class Buffer(NamedTuple):
    """What sums must share to be looked up and sent back in one tensor."""

    on_host: bool
    is_sequence: bool
    dim: int


class Unit(NamedTuple):
    """Ids that are split and sent together: one pooled feature's, or all of a sequence table's.

    Attributes:
        sharding: That of its table.
        features: Its features.
        buffer: The index of its buffer in `Routes.buffers`.
    """

    sharding: TableSharding
    features: tuple[str, ...]
    buffer: int


class Routes:
    """The units of a module's tables, and where each is served.

    Attributes:
        buffers: The tensors that an exchange of embeddings has, unless the call is plain.
        units: All units. Those in host memory come first.
        serves: By rank and unit, whether the rank has a shard for it.
        served_by: For each rank, the indices of those units.
        can_be_plain: Whether the tables allow it. See Note [Plain calls].
        plain_columns: Of a plain call's result: its keys, their widths, and each rank's total.
        has_short_ids: Whether ids travel in 32 bits.
    """

    def __init__(
        self, shardings: Sequence[TableSharding], world_size: int, device: torch.device
    ) -> None:
        tables = [sharding.table for sharding in shardings]
        kinds = [
            Buffer(device.type == "cpu" or not follows_model(t), t.pooling is None, t.dim)
            for t in tables
        ]
        self.buffers = sorted(set(kinds))
        units = [
            Unit(sharding, tuple(features), self.buffers.index(kind))
            for sharding, table, kind in zip(shardings, tables, kinds, strict=True)
            for features in ([table.features] if kind.is_sequence else zip(table.features))
        ]
        self.units = sorted(units, key=lambda unit: not self.buffers[unit.buffer].on_host)
        self.serves = np.zeros((world_size, len(self.units)), bool)
        for at, unit in enumerate(self.units):
            self.serves[unit.sharding.ranks, at] = True
        self.served_by = [np.flatnonzero(own).tolist() for own in self.serves]
        # A row-wise table leaves out empty bags, even if a plan gives it only one rank.
        self.can_be_plain = all(
            s.table.pooling and len(s.ranks) == 1 and not isinstance(s, RowWiseSharding)
            for s in shardings
        )
        dims = [[self.units[at].sharding.table.dim for at in own] for own in self.served_by]
        keys = [self.units[at].features[0] for own in self.served_by for at in own]
        self.plain_columns = keys, [dim for own in dims for dim in own], list(map(sum, dims))
        self.has_short_ids = has_short_ids(map(shape_of, tables))

    def is_sequence(self, unit: int) -> bool:
        return self.buffers[self.units[unit].buffer].is_sequence

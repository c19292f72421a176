"""Holding table updates back, to merge, scale, clip or drop them."""

import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from . import torchrec_adapter
from .embedding_tables import EmbeddingTables
from .table_group import HeldGradients


class HeldUpdates:
    """Within `with`, backward adds the tables' gradients here and leaves the tables as they are.

    It covers a model's `EmbeddingTables` and its accelerated tables, and refuses a model with any
    that fbgemm updates. Gradients of the same row are summed. Under SemiSync, call the pipeline's
    `synchronize()` before each method, and before entering and leaving.
    """

    def __init__(self, model: nn.Module) -> None:
        self._owners: list[Any] = [m for m in model.modules() if isinstance(m, EmbeddingTables)]
        groups = [owner.output_dist_group for owner in self._owners]
        accelerated, their_groups = torchrec_adapter.accelerated_lookups(model)
        self._owners += accelerated
        if not (groups or their_groups):
            raise ValueError("The model has no EmbeddingTables and no accelerated table to hold.")
        self._group = next((group for group in groups + their_groups if group is not None), None)
        self._held = [HeldGradients() for _ in self._owners]

    def __enter__(self) -> "HeldUpdates":
        if any(owner.held is not None for owner in self._owners):
            raise RuntimeError("This model's updates are being held already.")
        for owner, held in zip(self._owners, self._held, strict=True):
            owner.held = held
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        for owner in self._owners:
            owner.held = None
        if failure is not None:
            self.drop()
        elif any(held.tables for held in self._held):
            raise RuntimeError("Table updates are still held. Call apply() or drop() for them.")

    def _gradients(self) -> list[torch.Tensor]:
        return [total for held in self._held for _, total in held.tables.values()]

    def scale(self, factor: float) -> None:
        for total in self._gradients():
            total.mul_(factor)

    def norm(self) -> float:
        """Return the 2-norm of what is held. With sharded tables, every rank must call this."""
        norms = [torch.linalg.vector_norm(t, dtype=torch.float64) for t in self._gradients()]
        squares: list[Any] = [sum(norm.item() ** 2 for norm in norms)]
        if self._group is not None:
            mine, squares = squares[0], [None] * self._group.size()
            dist.all_gather_object(squares, mine, self._group)
        return float(sum(squares) ** 0.5)

    def clip(self, max_norm: float) -> float:
        """Scale down to at most `max_norm`, and return the norm from before."""
        if not max_norm > 0:
            raise ValueError(f"max_norm must be above 0, not {max_norm}.")
        norm = self.norm()
        if not math.isfinite(norm):
            raise FloatingPointError(f"The held updates have the norm {norm}. Call drop().")
        if norm > max_norm:
            self.scale(max_norm / norm)
        return norm

    def drop(self) -> None:
        for held in self._held:
            held.tables.clear()

    def apply(self) -> None:
        """Take one optimizer step with what is held, at the present learning rate."""
        pairs = zip(self._owners, self._held, strict=True)
        work = [(owner, *request) for owner, held in pairs for request in held.requests()]
        try:
            for _, request, _ in work:
                request.acquire()  # all first: if a cache is too small, no table has changed
            for owner, request, total in work:
                request.update(np.empty(0, np.float32), total, owner.current_optimizer())
        finally:
            for _, request, _ in work:
                request.release()
        self.drop()

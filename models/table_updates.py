"""A handle on what backward does to some tables. Pipelines and `HeldUpdates` work through it."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from .table_group import HeldGradients, Owner


class TableUpdates:
    """It follows `embedline.pipelines.tables.TableUpdates`."""

    def __init__(self, owners: Sequence[Owner]) -> None:
        self._parts = [(owner, HeldGradients()) for owner in owners]
        self.names = {store.shape.name for owner in owners for store in owner._local_stores()}
        self.clamps = any(owner._clamps_gradients() for owner in owners)

    def engage(self, hold: bool, frozen: Collection[str] | None = None) -> None:
        if hold and any(owner.held is not None for owner, _ in self._parts):
            raise RuntimeError("This model's updates are being held already.")
        self._freezes = frozen is not None
        for owner, held in self._parts:
            owner.held = held if hold else owner.held
            owner._frozen = owner._frozen if frozen is None else frozen

    def release(self) -> None:
        for owner, held in self._parts:
            owner.held = None if owner.held is held else owner.held
            owner._frozen = () if self._freezes else owner._frozen

    def gradients(self) -> list[torch.Tensor]:
        return [total for _, held in self._parts for _, total in held.tables.values()]

    def drop(self) -> None:
        for _, held in self._parts:
            held.tables.clear()

    def apply(self) -> None:
        work = [(owner, *request) for owner, held in self._parts for request in held.requests()]
        try:
            for _, request, _ in work:
                request.acquire()  # all first: if a cache is too small, no table has changed
            for owner, request, total in work:
                request.update(np.empty(0, np.float32), total, owner.current_optimizer())
        finally:
            for _, request, _ in work:
                request.release()
        self.drop()

    def state_dict(self) -> list[dict[int, tuple[np.ndarray, torch.Tensor]]]:
        return [
            {
                at: (held.tables[store][0], held.tables[store][1].cpu())
                for at, store in enumerate(owner._local_stores())
                if store in held.tables
            }
            for owner, held in self._parts
        ]

    def load_state_dict(self, state: Any) -> None:
        for (owner, held), saved in zip(self._parts, state, strict=True):
            stores = owner._local_stores()
            held.tables = {
                stores[at]: (rows, total.to(stores[at].device))
                for at, (rows, total) in saved.items()
            }

    def at_present_rate(self) -> contextlib.AbstractContextManager[None]:
        present = [(owner, owner.current_optimizer()) for owner, _ in self._parts]

        @contextlib.contextmanager
        def scope() -> Iterator[None]:
            for owner, optimizer in present:
                owner._late_optimizer = optimizer
            try:
                yield
            finally:
                for owner, _ in present:
                    owner._late_optimizer = None

        return scope()

    def rate_groups(self) -> list[dict[str, Any] | None]:
        return [group for owner, _ in self._parts for group in owner._rate_groups()]

"""The model, optimizer and batches that every contender gets."""

import importlib
import inspect
import itertools
import os
import runpy
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from embedline import models
from embedline.models.torchrec_adapter import collections
from embedline.readers import synthetic_batches
from embedline.readers.criteo import read_click_log

from . import torchrec_adapter
from .settings import MODELS, BenchError, Settings, Setup

_DENSE_LR, _TABLE_LR = 0.01, 0.002  # at higher rates, sums of 20 ids a bag diverge
_DISTINCT_BATCHES = 64


@dataclass
class Subject:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    batches: Callable[[], Iterator[Any]]
    """Returns an endless iterator that starts at the first batch."""

    def feed(self, count: int, seconds: float) -> Iterator[Any]:
        batches = self.batches()
        for _ in range(count):
            if seconds:
                time.sleep(seconds)
            yield next(batches)


class Subjects:
    """Builds the same subject afresh for each run, so that no run inherits another's state."""

    def __init__(self, settings: Settings, setup: Setup) -> None:
        self._settings, self._setup = settings, setup
        is_built_in = settings.model in MODELS
        self._factory: Callable[..., Any] = (
            self._built_in if is_built_in else _load_factory(settings.model)
        )
        rows = settings.batches * setup.batch_size * setup.world_size
        self.log = read_click_log(settings.data, rows) if settings.data else None
        self._premade: list[Any] = []
        self.uses_own_batches = False

    def build(self) -> Subject:
        torch.manual_seed(self._settings.seed)
        takes_setup = inspect.signature(self._factory).parameters
        made = self._factory(self._setup) if takes_setup else self._factory()
        parts = made if isinstance(made, tuple) else (made,)
        if not 1 <= len(parts) <= 3 or not isinstance(parts[0], nn.Module):
            raise BenchError(
                f"{self._settings.model} returned a {type(made).__name__}. Return a model, (model, "
                "optimizer) or (model, optimizer, batches)."
            )
        model, (optimizer, batches) = parts[0], (*parts[1:], None, None)[:2]
        if optimizer is None:
            if collections(model):
                model = models.shard(
                    model, self._setup.device, sharding="table_wise", table_lr=_TABLE_LR
                )
            elif not hasattr(model, "fused_optimizer"):
                model = model.to(self._setup.device)
                if self._setup.world_size > 1:
                    raise BenchError(
                        f"{self._settings.model} has no TorchRec collection to shard, so its ranks "
                        "would train apart. Wrap it in DDP, and return (model, optimizer)."
                    )
            optimizer = models.make_optimizer(model, lr=_DENSE_LR)
        return Subject(model.train(), optimizer, self._batches(batches))

    def _built_in(self, setup: Setup) -> nn.Module:
        name, top_mlp = self._settings.model, self._settings.workload.top_mlp
        if name == "torchrec-dlrm":
            return torchrec_adapter.dlrm(setup.tables, setup.dense_features, top_mlp)
        network = models.DLRM if name == "dlrm" else models.DCNv2
        return network(setup.tables, top_mlp=top_mlp, table_device="meta")

    def _batches(self, given: Iterable[Any] | None) -> Callable[[], Iterator[Any]]:
        count = min(self._settings.batches, _DISTINCT_BATCHES)
        if given is not None:
            self.uses_own_batches = True
            if self.log or self._settings.workload.on_the_fly:
                raise BenchError(
                    f"{self._settings.model} has its own batches. Leave out --data, and pass "
                    "--no-on-the-fly if the workload has that."
                )
            if not (own := list(itertools.islice(given, count))):
                raise BenchError(f"{self._settings.model} returned no batches.")
            return lambda: itertools.cycle(own)
        if self._settings.workload.on_the_fly:
            return self._generate
        if not self._premade:
            count = self._settings.batches if self.log else count
            self._premade = list(itertools.islice(self._generate(), count))
        return lambda: itertools.cycle(self._premade)

    def _generate(self) -> Iterator[Any]:
        setup = self._setup
        if self.log:
            return self.log.batches(setup.tables, setup.batch_size, setup.rank, setup.world_size)
        return synthetic_batches(
            setup.tables,
            setup.batch_size,
            ids_per_bag=self._settings.workload.ids_per_bag,
            seed=self._settings.seed * setup.world_size + setup.rank,
        )


def _load_factory(spec: str) -> Callable[..., Any]:
    where, _, name = spec.rpartition(":")
    sys.path.insert(0, os.getcwd())
    if where.endswith(".py"):
        if not os.path.isfile(where):
            raise BenchError(f"--model: there is no file {where}.")
        sys.path.insert(0, os.path.dirname(os.path.abspath(where)))
        members = runpy.run_path(where)
    else:
        try:
            members = vars(importlib.import_module(where))
        except ModuleNotFoundError as error:
            raise BenchError(
                f"--model: cannot import {where}: {error}. Run from the folder that holds it, set "
                "PYTHONPATH, or give its path as file.py:factory."
            ) from None
    factory: Callable[..., Any] | None = members.get(name)
    if not callable(factory):
        raise BenchError(f"--model: {where} has no function {name}.")
    return factory

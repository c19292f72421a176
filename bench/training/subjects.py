"""The model, optimizer and batches that every contender gets."""

import contextlib
import importlib
import inspect
import itertools
import math
import os
import runpy
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ... import models
from ...common.transfer import pin
from ...models.integration import collections
from ...readers import synthetic_batches
from .. import torchrec_adapter
from ..click_log import read_click_log
from ..settings import (
    ACCELERATED,
    COMPILED,
    EMBEDDING_BAG,
    FSDP,
    IN_RAM,
    OWN_STACK,
    OWN_TABLES,
    SEQUENCE_MODELS,
    TAIL_BATCHES,
    BenchError,
    Settings,
    Setup,
)
from . import sequences, table_files
from .embedding_bags import EmbeddingBags

# At higher rates, sums of 20 ids a bag diverge.
DENSE_LR, TABLE_OPTIMIZER = 0.01, models.TableOptimizer("rowwise_adagrad", 0.002)
_DISTINCT_BATCHES = 64


@dataclass
class Subject:
    """What one run of a row trains."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    batches: Callable[[], Iterator[Any]]
    """Returns an endless iterator that starts at the first batch."""
    before_batch: Callable[[int], None] = lambda number: None

    def feed(self, count: int | None, wait: Callable[[], None]) -> Iterator[Any]:
        """Yield `count` batches, or endless ones. Call `wait` before each, for a slow loader."""
        batches = self.batches()
        for number in itertools.islice(itertools.count(), count):
            self.before_batch(number)
            wait()
            yield next(batches)

    def own_tables(self) -> list[models.EmbeddingTables]:
        return [m for m in self.model.modules() if isinstance(m, models.EmbeddingTables)]


class SubjectFactory:
    """Builds the same subject afresh for each run, so that no run inherits another's state."""

    def __init__(self, settings: Settings, setup: Setup, folder: Path) -> None:
        self._settings, self._setup = settings, setup
        self._folder, self._in_ram = folder / f"tables-{setup.rank}", False
        self._factory: Callable[..., Any] = (
            self._built_in if settings.is_built_in else _load_factory(settings.model)
        )
        rows = settings.batches * setup.batch_size * setup.world_size
        self.log = read_click_log(settings.data, rows) if settings.data else None
        self._name = settings.model
        self._wrap: str | None = None
        self._on_bags = False
        self._premade: list[Any] = []
        self.uses_own_batches = False

    @contextlib.contextmanager
    def build(self, variant: str) -> Iterator[Subject]:
        workload, self._in_ram = self._settings.workload, variant == IN_RAM
        self._wrap = self._settings.wrap if FSDP in variant else None
        self._on_bags = variant == EMBEDDING_BAG
        is_own_stack = OWN_STACK in variant or (self._on_bags and self._settings.own_stack)
        self._name = "dlrm" if is_own_stack else self._settings.model
        if OWN_TABLES in variant:
            self._name = SEQUENCE_MODELS[1]
        subject = self._make()
        if ACCELERATED in variant:
            models.accelerate(subject.model)
        if COMPILED in variant:
            torch.compiler.reset()  # or each rebuilt model would count towards the recompile limit
            models.compile_dense(subject.model)
        for tables in subject.own_tables():
            tables.open()
        table_files.prepare(self._folder, workload.files)
        if workload.files == "cold":
            subject.before_batch = self._keep_cold
        yield subject
        for tables in subject.own_tables():
            tables.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _keep_cold(self, batch: int) -> None:
        if (
            batch >= self._settings.workload.warmup - TAIL_BATCHES
        ):  # the cache fills sooner without it
            table_files.drop_from_page_cache(self._folder)

    def _make(self) -> Subject:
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
        if self._wrap and (optimizer is not None or hasattr(model, "fused_optimizer")):
            raise BenchError("--wrap needs a factory that returns just a model, not yet sharded.")
        if optimizer is None:
            model = self._place(model)
            optimizer = models.make_optimizer(model, lr=DENSE_LR)
        return Subject(model.train(), optimizer, self._batches(batches))

    def _place(self, model: nn.Module) -> nn.Module:
        device, is_alone = self._setup.device, self._setup.world_size == 1
        policy = _wrap_policy(self._wrap, model) if self._wrap else None
        if self._settings.has_sequences:  # sharded already, unless it has no need to be
            return model
        if collections(model):
            return models.shard(
                model, device, sharding="table_wise", table_optimizer=TABLE_OPTIMIZER,
                wrap_policy=policy,
            )  # fmt: skip
        if policy:
            return models.shard(model, device, wrap_policy=policy)
        if hasattr(model, "fused_optimizer"):
            return model
        if is_alone and not self._settings.peers:  # TorchRec's pipelines need a sharded model
            return model.to(device)
        if any(isinstance(module, models.EmbeddingTables) for module in model.modules()):
            return models.shard(model, device)
        if is_alone:
            return model.to(device)
        raise BenchError(
            f"{self._settings.model} has no tables to shard, so its ranks would train apart. Wrap "
            "it in DDP, and return (model, optimizer)."
        )

    def _built_in(self, setup: Setup) -> nn.Module:
        name, workload, tables = self._name, self._settings.workload, list(setup.tables)
        if name in SEQUENCE_MODELS:
            return sequences.model(setup, name == SEQUENCE_MODELS[1], TABLE_OPTIMIZER)
        if name == "torchrec-dlrm":
            return torchrec_adapter.dlrm(tables, setup.dense_features, workload.top_mlp)
        if not self._in_ram:
            budget = math.ceil(workload.cache_fraction * 4 * workload.rows * workload.dim) or None
            path = self._folder if workload.placement == "disk" else None
            tables = [
                replace(t, placement=workload.placement, cache_bytes=budget, path=path)
                for t in tables
            ]
        network = models.DLRM if name == "dlrm" else models.DCNv2
        embeddings = models.EmbeddingTables(tables, TABLE_OPTIMIZER)
        model = network(embeddings, top_mlp=workload.top_mlp)
        if self._on_bags:
            model.embeddings = EmbeddingBags(embeddings.to(setup.device))
        return model

    def _batches(self, given: Iterable[Any] | None) -> Callable[[], Iterator[Any]]:
        count = min(self._settings.batches, _DISTINCT_BATCHES)
        if given is not None:
            self.uses_own_batches = True
            if self.log or self._settings.workload.on_the_fly:
                raise BenchError(
                    f"{self._settings.model} has its own batches. Leave out --data, and pass "
                    "--no-on-the-fly if the workload has that."
                )
            if not (own := list(self._pinned(itertools.islice(given, count)))):
                raise BenchError(f"{self._settings.model} returned no batches.")
            return lambda: itertools.cycle(own)
        if self._settings.workload.on_the_fly:
            return lambda: self._pinned(self._generate())
        if not self._premade:
            # A cache must not see the same batches again.
            is_whole = self.log or self._settings.workload.cache_fraction
            count = self._settings.batches if is_whole else count
            self._premade = list(self._pinned(itertools.islice(self._generate(), count)))
        return lambda: itertools.cycle(self._premade)

    def _pinned(self, batches: Iterator[Any]) -> Iterator[Any]:
        """On a GPU, pin the batches for all rows, since only our pipelines do so themselves."""
        return map(pin, batches) if self._setup.device.type == "cuda" else batches

    def _generate(self) -> Iterator[Any]:
        setup = self._setup
        if self._settings.has_sequences:
            return sequences.batches(
                setup, self._settings.workload.ids_per_bag, self._settings.seed
            )
        if self.log:
            return self.log.batches(setup.tables, setup.batch_size, setup.rank, setup.world_size)
        return synthetic_batches(
            setup.tables,
            setup.batch_size,
            ids_per_bag=self._settings.workload.ids_per_bag,
            seed=self._settings.seed * setup.world_size + setup.rank,
        )


def _wrap_policy(text: str, model: nn.Module) -> Any:
    # The trainer needs PyArrow, which the benchmark otherwise does without.
    from ...trainer.integration import UserError, wrap_policy

    try:
        return wrap_policy(text, model)
    except UserError as error:
        raise BenchError(str(error)) from None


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

"""The rows of the benchmark."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from ... import pipelines
from .. import host, torchrec_adapter
from ..settings import EMBEDDING_BAG, IN_RAM, PIPELINES, Settings, row_name
from . import sequences
from .loops import PlainLoop, StaleLoop, under_autocast
from .subjects import Subject


@dataclass(frozen=True)
class Contender:
    """One row: the loop or pipeline that trains, and its options."""

    source: str
    """"plain", "embedline" or "torchrec"."""
    pipeline: str = ""
    free_tensors: bool = True
    variant: str = ""
    """How its model differs from the run's: `Settings.variant`, IN_RAM or EMBEDDING_BAG."""
    prefetch_batches: int = 1
    micro_batches: int = 1
    autocast: bool = False
    balanced: bool = False
    """Whether a stage evens out the ranks' tokens."""
    stale_modules: frozenset[str] | None = None
    """Makes a plain loop the reference for SemiSync, which looks these modules up ahead."""

    @property
    def name(self) -> str:
        return row_name(
            self.source, self.pipeline, self.free_tensors, self.variant, self.micro_batches,
            self.autocast, self.balanced,
        )  # fmt: skip

    @property
    def is_stale(self) -> bool:
        return self.pipeline == "semi-sync"

    @contextmanager
    def running(self, subject: Subject, device: torch.device) -> Iterator[Any]:
        """Yield this row's loop or pipeline over `subject`."""
        arguments = subject.model, subject.optimizer, device
        options: dict[str, Any] = {"start_batch": 0} if self.is_stale else {}
        if self.source != "embedline":
            with under_autocast(subject.model, device) if self.autocast else nullcontext():
                if self.source == "torchrec":
                    peer = torchrec_adapter.pipeline_class(PIPELINES[self.pipeline])
                    yield peer(*arguments, **options)
                elif self.stale_modules is not None:
                    yield StaleLoop(*arguments, self.stale_modules)
                else:
                    yield PlainLoop(*arguments)
            return
        if self.pipeline == "prefetch":
            options = {"prefetch_batches": self.prefetch_batches}
        if self.micro_batches > 1:  # the output is then the whole batch's losses
            options["micro_batches"] = self.micro_batches
            options["custom_model_fwd"] = lambda batch: (subject.model(batch)[0],) * 2
        if self.autocast:
            options["autocast"] = torch.bfloat16
        if self.balanced:
            options["schedule"] = sequences.with_balancing
        kind = getattr(pipelines, PIPELINES[self.pipeline])
        with kind(*arguments, **options, free_tensors=self.free_tensors) as pipeline:
            yield pipeline


def contenders(settings: Settings) -> list[Contender]:
    """Return the rows that the settings ask for, with the references that they need."""
    freeing = (True, False) if settings.compare_freeing else (True,)
    variant = settings.variant
    workload, chosen = settings.workload, settings.pipelines
    # A SparseDist is what every ratio refers to: TorchRec's, or ours if there is a cache.
    with_baseline = [key for key in PIPELINES if key in chosen or key == "sparse-dist"]
    rows = [Contender("plain"), *([Contender("plain", variant=variant)] if variant else [])]
    for key in with_baseline if workload.cache_fraction else chosen:
        rows += [
            Contender("embedline", key, f, variant, settings.prefetch_batches) for f in freeing
        ]
        if settings.micro_batches > 1 and key not in ("base", "semi-sync"):
            rows.append(replace(rows[-len(freeing)], micro_batches=settings.micro_batches))
        if settings.has_sequences and workload.ranks > 1 and key == "sparse-dist":
            rows.append(replace(rows[-len(freeing)], balanced=True))
    if workload.placement == "disk" and settings.table_bytes < host.ram_bytes() / 2:
        rows.append(Contender("embedline", "sparse-dist", variant=IN_RAM))
    if settings.embedding_bag:
        rows.append(Contender("plain", variant=EMBEDDING_BAG))
    rows += [Contender("torchrec", key) for key in with_baseline if settings.peers]
    precisions = (False, True) if settings.compare_autocast else (settings.autocast,)
    return [replace(row, autocast=autocast) for row in rows for autocast in precisions]

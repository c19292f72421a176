"""The rows of the benchmark."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from embedline import pipelines

from . import torchrec_adapter
from .loops import PlainLoop
from .settings import PIPELINES, Settings
from .subjects import Subject


@dataclass(frozen=True)
class Contender:
    source: str
    """"plain", "embedline" or "torchrec"."""
    pipeline: str = ""
    free_tensors: bool = True

    @property
    def name(self) -> str:
        if self.source == "plain":
            return "plain loop"
        prefix = "torchrec." if self.source == "torchrec" else ""
        return prefix + PIPELINES[self.pipeline] + ("" if self.free_tensors else " (no freeing)")

    @property
    def is_stale(self) -> bool:
        return self.pipeline == "semi-sync"

    @contextlib.contextmanager
    def running(self, subject: Subject, device: torch.device) -> Iterator[Any]:
        arguments = subject.model, subject.optimizer, device
        options = {"start_batch": 0} if self.is_stale else {}
        if self.source == "plain":
            yield PlainLoop(*arguments)
        elif self.source == "torchrec":
            yield torchrec_adapter.pipeline_class(PIPELINES[self.pipeline])(*arguments, **options)
        else:
            kind = getattr(pipelines, PIPELINES[self.pipeline])
            with kind(*arguments, **options, free_tensors=self.free_tensors) as pipeline:
                yield pipeline


PLAIN = Contender("plain")


def contenders(settings: Settings) -> list[Contender]:
    freeing = (True, False) if settings.compare_freeing else (True,)
    ours = [Contender("embedline", key, free) for key in settings.pipelines for free in freeing]
    # TorchRec's SparseDist is what every ratio refers to.
    keys = [key for key in PIPELINES if key in settings.pipelines or key == "sparse-dist"]
    return [PLAIN, *ours, *(Contender("torchrec", key) for key in keys if settings.peers)]

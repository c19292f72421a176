"""`--task click`: a label for each row."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from ....common.devices import is_gpu
from ....pipelines import TrainPipeline
from ....readers import Batches
from ...options.defaults import with_defaults
from ...options.settings import Settings
from .. import assembly, divergence, reading, run_folder, vocabulary
from ..launch import Rank
from ..running_loss import mean_over_ranks
from .base import Metrics, Say, Task, Vote, outputs


class ClickTask(Task):
    def __init__(self, settings: Settings, rank: Rank, say: Say) -> None:
        files = rank.run_on_first(lambda: reading.open_files(settings, say))
        self._data, self._rank = (data := files.train), rank
        # Store the files themselves: a folder may hold others when the run is resumed.
        settings = replace(settings, ranks=rank.count, files=list(map(str, data.paths)))
        settings = with_defaults(settings, data.rows, len(data.encoding.features), rank.count)
        valid_checksum = files.valid.checksum if files.valid else None
        self.run = run_folder.Run(settings, data.encoding, data.rows, data.checksum, valid_checksum)
        loaders = reading.make_loaders(settings, files, rank)
        self.train, self.valid, self.test = loaders.train, loaders.valid, loaders.test
        self._spellings: dict[str, Any] = {}
        rank.run_on_first(self._collect_spellings)
        if is_gpu(rank.device) and assembly.keeps_tables_on_host(settings, data.encoding):
            say("  note: growing tables stay in host memory. --table-rows lifts that")

    def _collect_spellings(self) -> None:
        out, start = self.run.settings.out, self.run.settings.start_from
        if out and not (self.run.settings.resume and Path(out, vocabulary.NAME).exists()):
            earlier = run_folder.find(Path(start))[0] if start else None
            self._spellings = vocabulary.collect(self._data, earlier)

    @contextlib.contextmanager
    def network(self) -> Iterator[nn.Module]:
        settings, rank = self.run.settings, self._rank
        with assembly.network(settings, self.run.encoding, rank.count) as network:
            self._head = network.head
            labels = rank.run_on_first(lambda: reading.some_labels(settings, self._data))
            self._head.calibrate(labels)
            self.loss_limit = divergence.loss_limit(self._head, labels)
            yield network

    def pipeline_options(self) -> dict[str, Any]:
        is_split = self.run.settings.micro_batches > 1
        return {"uneven": "pad", "loss_reduction": "mean" if is_split else None}  # as every head's

    def weight_of(self, output: Any) -> int:
        return len(output.labels)

    def evaluate(
        self, data: Batches, pipeline: TrainPipeline[Any, Any], stops: Vote
    ) -> Metrics | None:
        metrics, loss_sum, rows = self._head.metrics(), 0.0, 0
        # A rank that has run out waits inside progress(), and cannot vote.
        on_every_rank = min(len(data), data.rows // self._rank.count)
        for done, output in enumerate(outputs(pipeline, data), 1):
            metrics.update(output.logits, output.labels)
            loss_sum += float(output.loss) * len(output.labels)
            rows += len(output.labels)
            if done <= on_every_rank and stops():
                return None
        labels = [each.name for each in self.run.encoding.labels]
        values = metrics.compute(self._rank.group, labels)
        defined = {key: value if math.isfinite(value) else None for key, value in values.items()}
        return {**defined, "loss": mean_over_ranks(loss_sum, rows, self._rank)}

    def write_ids(self, folder: Path) -> None:
        if self._spellings:
            vocabulary.write(folder, self._spellings)
            self._spellings = {}

    def facts(self) -> dict[str, Any]:
        return {
            "train_rows": self.train.rows,
            "valid_rows": 0 if self.valid is None else self.valid.rows,
            **({} if self.test is None else {"test_rows": self.test.rows}),
        }

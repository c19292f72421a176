"""`--task next-item` and `retrieval`: ranking all items for a user's history."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ....models import NegativeSampler, balance_tokens
from ....pipelines import CustomStage, PipelineSchedule, TrainPipeline
from ....readers import EventBatches
from ...errors import UserError
from ...files.writing import replacing
from ...options.defaults import with_event_defaults
from ...options.settings import Settings
from .. import run_folder
from ..launch import Rank
from . import item_network, ranker
from .base import Metrics, Say, Task, Vote
from .event_split import HeldOut, open_log
from .ranking_metrics import summed_metrics

_METRICS = {"next-item": (10, ("hr@10", "ndcg@10")), "retrieval": (20, ("recall@20", "ndcg@20"))}
_MOST_LOSS = 20
"""Times the loss of equal scores for all items."""
_MANY_SEEN = 0.05


class RankingTask(Task):
    def __init__(self, settings: Settings, rank: Rank, say: Say) -> None:
        # Each rank sorts the log for itself, so the hosts need share no temporary folder.
        self._log, self._rank = (log := open_log(settings, say)), rank
        self.valid, self.test, self._items = log.valid, log.test, len(log.events.item_ids)
        options: dict[str, Any] = {"task": settings.task, "max_length": settings.max_length}
        if not (sequences := EventBatches(log.train, 1, **options).sequences):
            fix = "" if settings.holdout == 0 else ", or pass --holdout 0"
            raise UserError(f"No user has two events to train on. Check --user{fix}.")
        settings = replace(settings, ranks=rank.count, files=list(map(str, log.paths)))
        settings = with_event_defaults(settings, sequences, rank.count)
        assert settings.batch_size and settings.negatives
        options.update(seed=settings.seed, rank=rank.number, ranks=rank.count)
        self.train = EventBatches(log.train, settings.batch_size, **options)
        self._sampler = NegativeSampler(log.train.item_counts(), settings.negatives)
        self.run = run_folder.Run(
            settings, None, log.events.rows, log.events.checksum, log.valid_checksum
        )
        self.loss_limit = _MOST_LOSS * math.log(self._items + 1)
        for name, held_out in ("validation", log.valid), ("test", log.test):
            if held_out and not settings.keep_seen and (seen := _seen_share(held_out)) > _MANY_SEEN:
                say(
                    f"  note: {seen:.0%} of the {name}'s items are in their user's history, and "
                    "count as misses. To rank such items too, pass --keep-seen"
                )
        rank.wait_for_readers()

    @contextlib.contextmanager
    def network(self) -> Iterator[nn.Module]:
        with item_network.network(self.run.settings, self._rank.count) as self._network:
            yield self._network

    def pipeline_options(self) -> dict[str, Any]:
        # The batches' weights have made each step's loss a mean over all ranks' targets.
        return {"schedule": self._with_stages, "loss_reduction": "mean", "count_rows": lambda _: 1}

    def _with_stages(self, schedule: PipelineSchedule) -> PipelineSchedule:
        stage = CustomStage("negatives", self._sampler, reads="host_batch", writes="host_batch")
        schedule = schedule.insert(stage, after="load")
        if not self.run.settings.balance_tokens:
            return schedule
        stage = CustomStage(
            "balance", balance_tokens, reads="batch", writes="batch", communicates=True
        )
        return schedule.insert(stage, after="copy", lane="balance")

    def weight_of(self, output: Any) -> int:
        return 1

    def evaluate(
        self, data: HeldOut, pipeline: TrainPipeline[Any, Any], stops: Vote
    ) -> Metrics | None:
        settings, rank, sums = self.run.settings, self._rank, np.zeros(2)
        pipeline.synchronize()
        model = ranker.Ranker(self._network, self._items, settings, rank.device)
        (top, names), blocks = _METRICS[settings.task], ranker.blocks(data.known, data.users)
        for first in range(0, len(blocks), rank.count):
            for block in blocks[first + rank.number :][:1]:
                users, best, _ = model.top(data.known, block, top, settings.keep_seen)
                sums += summed_metrics(
                    best, data.targets.read(users), data.targets.lengths[users], top
                )
            if stops():
                return None
        means = rank.sum(torch.from_numpy(sums)) / len(data.users)
        return dict(zip(names, means.tolist(), strict=True))

    def write_ids(self, folder: Path) -> None:
        if not (path := folder / run_folder.HISTORIES).exists():
            with replacing(path) as file:
                self._log.events.save(file.buffer)  # type: ignore[attr-defined]

    def facts(self) -> dict[str, Any]:
        log, (user, item, time, _) = self._log, self._log.events.columns
        facts = {
            "columns": {"user": user, "item": item, "time": time},
            "users": len(log.events.lengths),
            "items": self._items,
            "short_users": log.short_users,
            "train_rows": int(log.train.lengths.sum()),
            "valid_rows": log.valid.rows if log.valid else 0,
            "valid_users": len(log.valid.users) if log.valid else 0,
        }
        if log.test:
            facts.update(test_rows=log.test.rows, test_users=len(log.test.users))
        return facts


def _seen_share(held_out: HeldOut) -> float:
    """Return the share of the targets that their users have had before."""
    seen = 0
    for users in ranker.blocks(held_out.known, held_out.users):
        known, targets = (
            (users.repeat(events.lengths[users]) << 32) | events.read(users)
            for events in (held_out.known, held_out.targets)
        )
        seen += int(np.isin(targets, known).sum())
    return seen / held_out.rows

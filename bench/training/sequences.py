"""The model and the batches of the `sequence` workload."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from ... import models
from ...models.integration import jagged
from ...pipelines import CustomStage, PipelineSchedule
from ...readers import synthetic_batches
from .. import torchrec_adapter
from ..settings import Setup

_KEYS = "history", "target", "negative"
_LONGEST, _NEGATIVES, _SEEN_IDS = 500, 256, 10**6


def model(setup: Setup, has_own_tables: bool, optimizer: models.TableOptimizer) -> nn.Module:
    """Return a row-wise sharded SASRec. Its first weights are the same on either kind of table."""
    table = replace(setup.tables[0], features=_KEYS, pooling=None, init=0.03)
    own = models.EmbeddingTables([table], optimizer)
    embeddings = own if has_own_tables else torchrec_adapter.sequence_collection(table)
    # Rows that take turns in one process would draw each other's random numbers, so no dropout.
    network = models.SASRec(embeddings, max_length=_LONGEST, dropout=0)
    if has_own_tables:
        if setup.world_size == 1:
            return network.to(setup.device)
        return models.shard(network, setup.device, sharding="row_wise")
    sharded = models.shard(network, setup.device, sharding="row_wise", table_optimizer=optimizer)
    for shard in sharded.state_dict()[f"embeddings.embeddings.{table.name}.weight"].local_shards():
        rows = shard.metadata.shard_offsets[0] + torch.arange(len(shard.tensor))
        shard.tensor.detach().copy_(own.read(table.name, rows))
    return sharded


def batches(setup: Setup, median_length: int, seed: int) -> Iterator[models.SequenceBatch]:
    """Yield this rank's batches of log-normal lengths, with their negatives."""
    table = setup.tables[0]

    def zipf(count: int, seed: int) -> torch.Tensor:
        batch = next(synthetic_batches([table], 1, ids_per_bag=count, seed=seed))
        ids: torch.Tensor = batch.sparse_features.values()
        return ids

    counts = torch.bincount(zipf(_SEEN_IDS, seed), minlength=table.rows or 0)
    sampler, random = models.NegativeSampler(counts, _NEGATIVES), np.random.default_rng(seed)
    for step in itertools.count():
        shape = setup.world_size, setup.batch_size
        drawn = random.lognormal(np.log(median_length), 1, shape).round().clip(1, _LONGEST)
        lengths = torch.from_numpy(drawn[setup.rank]).long()
        seeds = random.integers(2**62, size=setup.world_size).tolist()
        walks = zipf(int(lengths.sum()) + len(lengths), seeds[setup.rank]).split(
            (lengths + 1).tolist()
        )
        values = torch.cat([walk[:-1] for walk in walks] + [walk[1:] for walk in walks])
        ids = jagged(_KEYS[:2], values, lengths.repeat(2).int())
        weights = torch.full((len(lengths),), setup.world_size / drawn.sum())
        yield sampler(models.SequenceBatch(ids, weights, step))


def with_balancing(schedule: PipelineSchedule) -> PipelineSchedule:
    stage = CustomStage(
        "balance", models.balance_tokens, reads="batch", writes="batch", communicates=True
    )
    return schedule.insert(stage, after="copy", lane="balance")

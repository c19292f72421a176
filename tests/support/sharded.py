"""A model over TorchRec's real sharded collections, with each sharding chosen by the test."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from embedline.models import make_optimizer

ROWS, DIM, SIZE = 20, 8, 6
KEYS = ["a", "b"]


@dataclass
class Batch(torchrec.Pipelineable):
    number: int
    ids: torchrec.KeyedJaggedTensor
    more: torchrec.KeyedJaggedTensor | None
    labels: torch.Tensor

    def to(self, device, non_blocking=False):
        more = None if self.more is None else self.more.to(device)
        return Batch(self.number, self.ids.to(device), more, self.labels.to(device))

    def record_stream(self, stream):
        self.ids.record_stream(stream)


def make_batches(count=6, weighted=False, start=0):
    def jagged(generator):
        lengths = torch.randint(4, (len(KEYS) * SIZE,), generator=generator, dtype=torch.int32)
        values = torch.randint(ROWS, (int(lengths.sum()),), generator=generator)
        weights = torch.rand(len(values), generator=generator) if weighted else None
        # Not in the tables' order, so that TorchRec has to permute them.
        return torchrec.KeyedJaggedTensor(KEYS[::-1], values, weights, lengths)

    def batch(number):
        generator = torch.Generator().manual_seed(1000 * dist.get_rank() + number)
        ids, more = jagged(generator), jagged(generator)
        return Batch(number, ids, more, torch.rand(SIZE, generator=generator))

    return [batch(number) for number in range(start, start + count)]


def collection(kind):
    shared = {"num_embeddings": ROWS, "embedding_dim": DIM}
    if kind == "sequence":
        configs = [torchrec.EmbeddingConfig(name=k, feature_names=[k], **shared) for k in KEYS]
        return torchrec.EmbeddingCollection(configs)
    pooling = torchrec.PoolingType.MEAN if kind == "mean" else torchrec.PoolingType.SUM
    configs = [
        torchrec.EmbeddingBagConfig(name=k, feature_names=[k], pooling=pooling, **shared)
        for k in KEYS
    ]
    return torchrec.EmbeddingBagCollection(configs, is_weighted=kind == "weighted")


def pool(result, key):
    embeddings = result[key]
    if hasattr(embeddings, "lengths"):
        return torch.stack([bag.sum(0) for bag in embeddings.to_dense()])
    return embeddings * 1  # TorchRec's lazy item becomes a tensor


def one_call(model, batch):
    return [model.first(batch.ids)]


class Model(nn.Module):
    """`embed(model, batch)` calls the collections and returns the results that count."""

    def __init__(self, kind, embed, keys):
        super().__init__()
        self.first, self.second = collection(kind), collection(kind)
        self.dense = nn.Sequential(nn.Linear(DIM, 4), nn.Tanh(), nn.Linear(4, 1))
        self.embed, self.keys = embed, keys

    def look_up(self, batch):
        return self.embed(self, batch)

    def forward(self, batch, looked_up=None):
        results = self.look_up(batch) if looked_up is None else looked_up
        parts = [pool(result, key) for result in results for key in self.keys]
        predictions = self.dense(sum((at + 1) * part for at, part in enumerate(parts))).squeeze(1)
        return (predictions - batch.labels).square(), predictions.detach()


def placement(sharding, table):
    ranks = dist.get_world_size()
    return {
        "table_wise": lambda: sharding_plan.table_wise(table % ranks),
        "last_rank": lambda: sharding_plan.table_wise(ranks - 1),
        "row_wise": sharding_plan.row_wise,
        "column_wise": lambda: sharding_plan.column_wise([0, ranks - 1]),
        "data_parallel": sharding_plan.data_parallel,
    }[sharding]()


def module_plan(module, sharder, shardings):
    ranks = dist.get_world_size()
    tables = {key: placement(shardings[at], at) for at, key in enumerate(KEYS)}
    return sharding_plan.construct_module_sharding_plan(
        module, tables, sharder, local_size=ranks, world_size=ranks, device_type="cpu"
    )


def build(
    kind="sum",
    shardings=("table_wise", "table_wise"),
    embed=one_call,
    keys=KEYS,
    fused=RowWiseAdagrad,
    fused_params=None,
):
    torch.manual_seed(0)
    model = Model(kind, embed, keys)
    kind_of_sharder = (
        EmbeddingCollectionSharder if kind == "sequence" else EmbeddingBagCollectionSharder
    )
    sharder = kind_of_sharder(fused_params=fused_params)
    plans = {}
    for name in ("first", "second"):
        module = getattr(model, name)
        for parameter, sharding in zip(module.parameters(), shardings, strict=True):
            if sharding != "data_parallel":
                apply_optimizer_in_backward(fused, [parameter], {"lr": 0.1})
        plans[name] = module_plan(module, sharder, shardings)
    sharded = DistributedModelParallel(model, plan=ShardingPlan(plans), sharders=[sharder])
    return sharded, make_optimizer(sharded, lr=0.01, momentum=0.9)


def build_processed(sharding):
    torch.manual_seed(0)
    model = Model("weighted", one_call, KEYS)
    positions = PositionWeightedModuleCollection(dict.fromkeys(KEYS, 4))
    model.first = FeatureProcessedEmbeddingBagCollection(model.first, positions)
    del model.second
    sharder = FeatureProcessedEmbeddingBagCollectionSharder()
    plan = ShardingPlan({"first": module_plan(model.first, sharder, [sharding] * 2)})
    sharded = DistributedModelParallel(model, plan=plan, sharders=[sharder])
    return sharded, make_optimizer(sharded, lr=0.01)

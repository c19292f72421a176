"""Everything that the models take from TorchRec. It is imported at first use."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .batch import Batch
from .installation import import_torchrec
from .tables import Table

_RESERVED_FOR_DENSE_WORK = 0.15


def jagged(keys: Sequence[str], values: torch.Tensor, lengths: torch.Tensor) -> Any:
    torchrec = import_torchrec()
    torchrec.Pipelineable.register(Batch)  # TorchRec's pipelines ask for the type
    return torchrec.KeyedJaggedTensor(keys=list(keys), values=values, lengths=lengths)


def bag_collection(tables: Sequence[Table], device: torch.device | str | None) -> nn.Module:
    torchrec = import_torchrec()
    torchrec.Pipelineable.register(Batch)
    configs = [
        torchrec.EmbeddingBagConfig(
            name=table.name,
            num_embeddings=table.rows,
            embedding_dim=table.dim,
            feature_names=list(table.features),
            pooling=torchrec.PoolingType[table.pooling.upper()],
        )
        for table in tables
    ]
    collection: nn.Module = torchrec.EmbeddingBagCollection(
        configs, device=None if device is None else torch.device(device)
    )
    return collection


def collections(model: nn.Module) -> list[Any]:
    """Return the model's bag and sequence collections that are not sharded yet."""
    torchrec = import_torchrec()
    kinds = (torchrec.EmbeddingBagCollection, torchrec.EmbeddingCollection)
    return [module for module in model.modules() if isinstance(module, kinds)]


def _sharders(shardings: list[str]) -> list[Any]:
    from torchrec.distributed.embedding import EmbeddingCollectionSharder
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

    class OnlyTheseShardings:
        # On a CPU the planner offers row-wise shards only if the sharder names them.
        def sharding_types(self, compute_device_type: str) -> list[str]:
            return shardings

    class BagSharder(OnlyTheseShardings, EmbeddingBagCollectionSharder):
        pass

    class SequenceSharder(OnlyTheseShardings, EmbeddingCollectionSharder):
        pass

    return [BagSharder(), SequenceSharder()]


def distribute(
    model: nn.Module,
    device: torch.device,
    shardings: list[str],
    table_optimizer: str,
    table_lr: float,
    group: dist.ProcessGroup | None,
) -> nn.Module:
    found = collections(model)
    if not found:
        raise ValueError(
            "The model has no EmbeddingBagCollection or EmbeddingCollection to shard. "
            "If it is sharded already, use it as it is."
        )
    from torchrec.distributed import DistributedModelParallel, ShardingEnv
    from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
    from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
    from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

    group = group or dist.group.WORLD
    assert group is not None
    optimizer = {
        "rowwise_adagrad": RowWiseAdagrad, "adagrad": torch.optim.Adagrad, "sgd": torch.optim.SGD,
    }[table_optimizer]  # fmt: skip
    if shardings != ["data_parallel"]:
        for parameter in (p for collection in found for p in collection.parameters()):
            # The sharders read these two. torch's apply_optimizer_in_backward would also build
            # the optimizer, with state as large as the whole table.
            parameter._optimizer_classes = [optimizer]
            parameter._optimizer_kwargs = [{"lr": table_lr}]

    local_ranks = min(int(os.environ.get("LOCAL_WORLD_SIZE", group.size())), group.size())
    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    on_gpu = device.type == "cuda"
    topology = Topology(
        world_size=group.size(),
        local_world_size=local_ranks,
        compute_device=device.type,
        hbm_cap=torch.cuda.get_device_properties(device).total_memory if on_gpu else None,
        ddr_cap=host_memory // local_ranks,
    )
    sharders = _sharders(shardings)
    reservation = FixedPercentageStorageReservation(_RESERVED_FOR_DENSE_WORK)
    planner = EmbeddingShardingPlanner(topology, storage_reservation=reservation)
    plan = planner.collective_plan(model, sharders, group)
    tables = {id(p) for collection in found for p in collection.parameters() if not p.is_meta}
    weights = {name: p for name, p in model.named_parameters() if id(p) in tables}
    sharded: nn.Module = DistributedModelParallel(
        model, ShardingEnv.from_process_group(group), device, plan, sharders
    )
    _copy_weights(weights, sharded, group)
    return sharded


@torch.no_grad()
def _copy_weights(weights: dict[str, Any], sharded: nn.Module, group: dist.ProcessGroup) -> None:
    """TorchRec draws new weights for tables that were on the CPU."""
    state = sharded.state_dict()
    for name, whole in weights.items():
        if not hasattr(state[name], "local_shards"):
            state[name].copy_(whole)
            dist.broadcast(state[name], group=group, group_src=0)  # replicas must start equal
            continue
        for shard in state[name].local_shards():
            (row, column), (rows, columns) = shard.metadata.shard_offsets, shard.tensor.shape
            shard.tensor.copy_(whole[row : row + rows, column : column + columns])


def combined_optimizer(
    model: nn.Module, dense_optimizer: Callable[[list[Any]], torch.optim.Optimizer]
) -> torch.optim.Optimizer:
    import_torchrec()
    from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
    from torchrec.optim.optimizers import in_backward_optimizer_filter

    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    fused = [model.fused_optimizer] if hasattr(model, "fused_optimizer") else []
    combined: torch.optim.Optimizer = CombinedOptimizer(
        [*fused, KeyedOptimizerWrapper(dense, dense_optimizer)]
    )
    return combined

"""From a model on one process to a sharded model and its optimizer."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from . import torchrec_adapter

SHARDINGS = ("table_wise", "row_wise", "column_wise", "data_parallel")
TABLE_OPTIMIZERS = ("rowwise_adagrad", "adagrad", "sgd")


def shard(
    model: nn.Module,
    device: torch.device | str,
    *,
    sharding: str | None = None,
    table_optimizer: str = "rowwise_adagrad",
    table_lr: float = 0.05,
    process_group: dist.ProcessGroup | None = None,
) -> nn.Module:
    """Return the model as TorchRec's `DistributedModelParallel`. Every rank must call this.

    It shards each of TorchRec's bag and sequence collections in the model. With `sharding=None`
    the planner picks table-, row- or column-wise shards for each table. The tables are updated
    in backward by `table_optimizer`, except that data-parallel ones count as dense parameters.
    Tables keep their weights; those on the meta device get new ones.
    """
    if sharding not in (None, *SHARDINGS):
        raise ValueError(f"sharding is None or one of {', '.join(SHARDINGS)}, not {sharding!r}.")
    if table_optimizer not in TABLE_OPTIMIZERS:
        raise ValueError(
            f"table_optimizer is one of {', '.join(TABLE_OPTIMIZERS)}, not {table_optimizer!r}."
        )
    if not dist.is_initialized():
        raise RuntimeError(
            "shard() needs a process group. Under torchrun, call torch.distributed."
            "init_process_group() first; in a single process, init_process_group('gloo', "
            "store=torch.distributed.HashStore(), rank=0, world_size=1)."
        )
    shardings = [sharding] if sharding else [s for s in SHARDINGS if s != "data_parallel"]
    return torchrec_adapter.distribute(
        model, torch.device(device), shardings, table_optimizer, table_lr, process_group
    )


def make_optimizer(
    model: nn.Module,
    dense_optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.SGD,
    **options: Any,
) -> torch.optim.Optimizer:
    """Return one optimizer for a sharded model.

    It joins the tables' fused optimizer with `dense_optimizer(other parameters, **options)`, so
    that `state_dict` and learning-rate schedulers cover both.
    """
    return torchrec_adapter.combined_optimizer(
        model, lambda parameters: dense_optimizer(parameters, **options)
    )

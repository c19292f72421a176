"""What the engine knows of TorchRec's types and private names.

TorchRec is never imported here: if an object of its making exists, its module is loaded.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

GroupSlot = tuple[Any, str]
"""An object, and its attribute that holds a process group."""

_BAGS = "torchrec.distributed.embeddingbag", "ShardedEmbeddingBagCollection"
_SEQUENCES = "torchrec.distributed.embedding", "ShardedEmbeddingCollection"
_PROCESSED = "torchrec.distributed.fp_embeddingbag", "ShardedFeatureProcessedEmbeddingBagCollection"
_SHARDED = "torchrec.distributed.types", "ShardedModule"
_ONE_GROUP_SHARDINGS = {
    "data_parallel", "table_wise", "column_wise", "table_column_wise", "row_wise",
}  # fmt: skip


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def _is(value: Any, module: str, name: str) -> bool:
    return _loaded(module, name) in type(value).__mro__


def is_jagged(value: Any) -> bool:
    return _is(value, "torchrec.sparse.jagged_tensor", "KeyedJaggedTensor")


def jagged_parts(jagged: Any) -> tuple[dict[str, Any], list[str]]:
    """Return what defines a KeyedJaggedTensor, and the parts that it may still fill in itself."""
    inverse_keys, inverse_indices = jagged._inverse_indices or ((), None)
    parts = {
        "keys": repr((list(jagged._keys), list(inverse_keys))),
        "values": jagged._values,
        "weights": jagged._weights,
        "lengths": jagged._lengths,
        "offsets": jagged._offsets,
        "strides": jagged._stride_per_key_per_rank,
        "inverse_indices": inverse_indices,
    }
    return parts, [name for name in ("lengths", "offsets") if parts[name] is None]


def is_awaitable(value: Any) -> bool:
    return _is(value, "torchrec.distributed.types", "Awaitable")


def finished_awaitable(value: Any) -> Any:
    return _loaded("torchrec.distributed.types", "LazyNoWait")(value)


def is_torchrec_module(module: nn.Module) -> bool:
    return _is(module, *_SHARDED)


def is_driven_by_torchrec(module: nn.Module) -> bool:
    """Whether one of TorchRec's own pipelines has replaced the module's forward."""
    return hasattr(vars(module).get("forward"), "set_context")


def _collection(module: Any) -> Any:
    """Return the bag or sequence collection that does all of a module's communication."""
    for kind in (_BAGS, _SEQUENCES, _PROCESSED):
        if _is(module, *kind):
            base = _loaded(*kind)
            steps = ("input_dist", "compute", "output_dist", "compute_and_output_dist")
            if any(getattr(type(module), step) is not getattr(base, step) for step in steps):
                return None
            return _collection(module._embedding_bag_collection) if kind is _PROCESSED else module
    return None


def _shardings(collection: Any) -> set[str]:
    if _is(collection, *_BAGS):
        return set(collection._sharding_types)
    return set(collection._sharding_type_to_sharding)


def process_group(module: Any) -> dist.ProcessGroup | None:
    """Return the group whose ranks must make each call together."""
    collection = _collection(module)
    if collection is not None and _shardings(collection) == {"data_parallel"}:
        return None
    env = getattr(module, "_env", None)
    return dist.group.WORLD if env is None else env.process_group


def can_switch_groups(module: nn.Module) -> bool:
    collection = _collection(module)
    return collection is not None and _shardings(collection) <= _ONE_GROUP_SHARDINGS


def group_slots(module: nn.Module, half: str) -> list[GroupSlot]:
    """Find the groups of the "input" or "output" half. TorchRec has no public way to set them."""
    return [
        (part, name)
        for exchange in getattr(_collection(module), f"_{half}_dists")
        for part in exchange.modules()
        for name, value in vars(part).items()
        if isinstance(value, dist.ProcessGroup)
    ]


def why_ids_cannot_go_ahead(module: Any) -> str:
    if _is(module, *_PROCESSED) and module._row_wise_sharded:
        return "its row-wise feature processors compute the input from trained weights"
    return ""


def why_lookup_cannot_go_ahead(module: nn.Module) -> str:
    if not any(_is(module, *kind) for kind in (_BAGS, _SEQUENCES, _PROCESSED)):
        return f"a {type(module).__name__} may change its state in a lookup"
    if any(kernel.lxu_cache_weights.numel() for kernel in _kernels(module)):
        return "a lookup could evict rows from fbgemm's cache before their update"
    return ""


def _kernels(module: nn.Module) -> Iterator[Any]:
    """Yield the fbgemm operators that can have a cache."""
    lookups = {
        id(lookup): lookup for part in module.modules() for lookup in vars(part).get("_lookups", ())
    }
    for lookup in lookups.values():
        yield from (part for part in lookup.modules() if hasattr(part, "timesteps_prefetched"))


def lacks_prefetch_pipeline(module: nn.Module) -> bool:
    return any(k.lxu_cache_weights.numel() and not k.prefetch_pipeline for k in _kernels(module))


def forget_prefetches(module: nn.Module) -> None:
    """Keep a forward from taking cache slots that were found for another batch.

    fbgemm pairs prefetches with forwards by position. With none queued, a forward does its own.
    """
    for kernel in _kernels(module):
        kernel.timesteps_prefetched.clear()
        kernel.lxu_cache_locations_list.clear()


def fused_optimizers(module: Any) -> list[torch.optim.Optimizer]:
    is_fused = _is(module, "torchrec.optim.fused", "FusedOptimizerModule")
    return [module.fused_optimizer] if is_fused else []


def replica_sync(model: Any) -> Callable[[], None] | None:
    """Return the call that averages the table replicas of a 2D-sharded model."""
    is_2d = _is(model, "torchrec.distributed.model_parallel", "DMPCollection")
    return model.sync if is_2d else None

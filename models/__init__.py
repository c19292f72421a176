"""Embedding tables and their kernels, the networks on them, and their sharding.

`docs/architecture.md` has a map of this package. Start reading at `embeddings/__init__.py`.
"""

from . import old_paths
from .batch import Batch
from .compat.installation import InstallationError
from .embeddings.config import Table
from .embeddings.jagged import JaggedEmbeddings
from .embeddings.keyed import KeyedEmbeddings, KeyedIds
from .embeddings.module import EmbeddingTables
from .embeddings.optimizers import TableOptimizer
from .embeddings.storage.base import CacheStats, StorageError
from .heads import Head, build_head, register_head
from .heads.metrics import Metrics
from .held_updates import HeldUpdates
from .networks import DLRM, DCNv2, Output
from .parallel.api import accelerate, make_optimizer, shard, tables_sharder
from .parallel.compile import compile_dense
from .parallel.fsdp import always_wrap, wrap_by_class, wrap_by_size
from .plain import to_plain
from .sequences.balancing import balance_tokens
from .sequences.batch import SequenceBatch
from .sequences.negatives import NegativeSampler
from .sequences.networks import SASRec, TwoTower
from .sequences.ranking import top_items

__all__ = [
    "DLRM",
    "Batch",
    "CacheStats",
    "DCNv2",
    "EmbeddingTables",
    "Head",
    "HeldUpdates",
    "InstallationError",
    "JaggedEmbeddings",
    "KeyedEmbeddings",
    "KeyedIds",
    "Metrics",
    "NegativeSampler",
    "Output",
    "SASRec",
    "SequenceBatch",
    "StorageError",
    "Table",
    "TableOptimizer",
    "TwoTower",
    "accelerate",
    "always_wrap",
    "balance_tokens",
    "build_head",
    "compile_dense",
    "make_optimizer",
    "register_head",
    "shard",
    "tables_sharder",
    "to_plain",
    "top_items",
    "wrap_by_class",
    "wrap_by_size",
]

old_paths.register()

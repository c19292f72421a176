"""Embedding tables and their kernels, DLRM and DCN-v2, and their sharding."""

from .batch import Batch
from .compiling import compile_dense
from .embedding_tables import EmbeddingTables
from .heads import Head, build_head, register_head
from .held_updates import HeldUpdates
from .installation import InstallationError
from .keyed import KeyedEmbeddings, KeyedIds
from .metrics import Metrics
from .networks import DLRM, DCNv2, Output
from .sharding import accelerate, make_optimizer, shard, tables_sharder
from .storage.cache import CacheStats
from .storage.store import StorageError
from .table_optimizer import TableOptimizer
from .tables import Table
from .wrapping import always_wrap, wrap_by_class, wrap_by_size

__all__ = [
    "DLRM",
    "Batch",
    "CacheStats",
    "DCNv2",
    "EmbeddingTables",
    "Head",
    "HeldUpdates",
    "InstallationError",
    "KeyedEmbeddings",
    "KeyedIds",
    "Metrics",
    "Output",
    "StorageError",
    "Table",
    "TableOptimizer",
    "accelerate",
    "always_wrap",
    "build_head",
    "compile_dense",
    "make_optimizer",
    "register_head",
    "shard",
    "tables_sharder",
    "wrap_by_class",
    "wrap_by_size",
]

"""Embedding tables and their kernels, DLRM and DCN-v2, and their sharding."""

from .batch import Batch
from .embedding_tables import EmbeddingTables
from .held_updates import HeldUpdates
from .keyed import KeyedEmbeddings, KeyedIds
from .networks import DLRM, DCNv2, Output
from .sharding import accelerate, make_optimizer, shard, tables_sharder
from .storage.cache import CacheStats
from .storage.store import StorageError
from .table_optimizer import TableOptimizer
from .tables import Table

__all__ = [
    "DLRM",
    "Batch",
    "CacheStats",
    "DCNv2",
    "EmbeddingTables",
    "HeldUpdates",
    "KeyedEmbeddings",
    "KeyedIds",
    "Output",
    "StorageError",
    "Table",
    "TableOptimizer",
    "accelerate",
    "make_optimizer",
    "shard",
    "tables_sharder",
]

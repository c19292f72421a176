"""DLRM and DCN-v2, planned and sharded by TorchRec."""

from .batch import Batch
from .networks import DLRM, DCNv2, Output
from .sharding import make_optimizer, shard
from .tables import Table

__all__ = ["DLRM", "Batch", "DCNv2", "Output", "Table", "make_optimizer", "shard"]

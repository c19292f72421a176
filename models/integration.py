"""What Embedline's readers, trainer and benchmark may use of the models, beyond the public names.

This is no interface for users, and it may change in any release.
"""

from .compat.installation import InstallationError, import_torchrec
from .embeddings.config import dtype_name
from .embeddings.module import left_out_of_state_dict, local_storages
from .embeddings.plain import NO_ID
from .embeddings.shards import Shard
from .embeddings.storage import snapshot
from .embeddings.storage.initial_values import default_scale
from .embeddings.storage.memory import zeros
from .torchrec_adapter import bag_collection, collections, jagged

__all__ = [
    "NO_ID",
    "InstallationError",
    "Shard",
    "bag_collection",
    "collections",
    "default_scale",
    "dtype_name",
    "import_torchrec",
    "jagged",
    "left_out_of_state_dict",
    "local_storages",
    "snapshot",
    "zeros",
]

"""What a whole training run needs beside a pipeline: checkpoints."""

from .checkpoint import load_checkpoint, save_checkpoint
from .folder import CheckpointError

__all__ = ["CheckpointError", "load_checkpoint", "save_checkpoint"]

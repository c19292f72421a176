"""What turns a network's last layer into predictions, a loss and metrics."""

from . import builtin  # registers its heads
from .base import Head
from .registry import build_head, register_head

__all__ = ["Head", "build_head", "builtin", "register_head"]

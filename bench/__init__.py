"""The pipeline benchmark. Its interface is the command line, and `Setup` for model factories."""

from .settings import Setup

__all__ = ["Setup"]

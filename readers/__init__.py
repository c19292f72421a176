"""Files and generators to batches."""

from .synthetic import synthetic_batches

__all__ = ["synthetic_batches"]

"""Files and generators to batches."""

from .batches import Batches
from .data import Data, open_data
from .encoding import Encoding
from .limits import DataError
from .synthetic import synthetic_batches

__all__ = ["Batches", "Data", "DataError", "Encoding", "open_data", "synthetic_batches"]

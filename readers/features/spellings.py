"""A column's ids as the files spell them, beside what a table knows them by."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..cells.ids import hash_bags, items_of
from ..encoding import Sparse
from ..formats.base import Block
from ..formats.parquet import as_text
from .encoder import table_ids


def spellings(block: Block, column: Sparse, mark: str) -> Any:
    """Return a table of the block's distinct ids: each one's text as `id`, and its `key`."""
    texts = pc.unique(items_of(pc.unique(as_text(block.columns[column.name]))))
    hashes, lengths = hash_bags(texts, mark)
    is_one_id = lengths == 1
    keys = table_ids(hashes[is_one_id.repeat(lengths)], column).astype(np.int64)
    return pa.table({"id": texts.filter(is_one_id).cast(pa.large_string()), "key": keys})

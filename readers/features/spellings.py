"""A column's ids as the files spell them, beside what a table knows them by."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..cells.ids import hash_bags, items_of, joined_ids
from ..cells.notation import Notation
from ..encoding import Sparse
from ..formats.base import Block
from .encoder import table_ids


def spellings(block: Block, column: Sparse, notation: Notation) -> Any:
    """Return a table of the block's distinct ids: each one's text as `id`, and its `key`."""
    cells = pc.unique(joined_ids(block.columns[column.name], notation))
    texts = pc.unique(items_of(cells, notation.bag_separator))
    hashes, lengths = hash_bags(texts, notation.mark, notation.bag_separator, notation.missing)
    is_one_id = lengths == 1
    keys = table_ids(hashes[is_one_id.repeat(lengths)], column).astype(np.int64)
    return pa.table({"id": texts.filter(is_one_id).cast(pa.large_string()), "key": keys})

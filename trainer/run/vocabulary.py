"""A run's `vocabulary.parquet`: the ids as the files spell them, which the tables do not keep.

It has a row for each spelling of an id: `feature`, `id`, and the `key` that a batch has for it.
Within a feature, the spellings are in the order in which they were first seen.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...readers import Data
from ..errors import UserError
from ..files.writing import replacing

NAME = "vocabulary.parquet"
_SCHEMA = pa.schema(
    [("feature", pa.string()), ("id", pa.large_string()), ("key", pa.int64())],
    metadata={"format_version": "1"},
)
_LEAST_TO_MERGE = 1 << 16


def collect(data: Data, earlier: Path | None = None) -> dict[str, Any]:
    """Return each feature's table of `id` and `key`, with those of the run in `earlier`."""
    parts: dict[str, list[Any]] = defaultdict(list)
    if earlier is not None and (earlier / NAME).exists():
        for column in data.encoding.sparse:
            parts[column.feature].append(read(earlier, column.feature))
    for block in data.spellings():
        for feature, table in block.items():
            (own := parts[feature]).append(table)
            if sum(map(len, own)) > max(_LEAST_TO_MERGE, 2 * len(own[0])):
                own[:] = [_distinct(own)]
    return {feature: _distinct(own) for feature, own in parts.items()}


def _distinct(tables: list[Any]) -> Any:
    joined = pa.concat_tables(tables).combine_chunks()
    if not len(joined):
        return joined
    numbers = pc.dictionary_encode(joined["id"].chunk(0)).indices.to_numpy()
    return joined.take(np.unique(numbers, return_index=True)[1])


def write(folder: Path, tables: dict[str, Any]) -> None:
    with replacing(folder / NAME) as file, pq.ParquetWriter(file.buffer, _SCHEMA) as writer:  # type: ignore[attr-defined]
        for feature, table in tables.items():
            writer.write_table(table.add_column(0, "feature", pa.repeat(feature, len(table))))


def read(folder: Path, feature: str) -> Any:
    """Return one feature's table of `id` and `key`."""
    try:
        table = pq.read_table(
            folder / NAME, columns=["id", "key"], filters=[("feature", "==", feature)]
        )
    except pa.ArrowInvalid as error:
        raise UserError(f"{folder / NAME} is damaged ({error}). Restore it from a copy.") from None
    return table.replace_schema_metadata()

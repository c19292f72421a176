"""Each table's vectors beside their ids, as Parquet. A block at a time, so any size fits."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from torch import Tensor, nn

from ...models import EmbeddingTables, Table
from ...models.integration import snapshot
from ..errors import UserError
from ..files.writing import naming_file
from ..run import vocabulary

_MOST_ROWS_PER_BLOCK = 1 << 16


def check_vocabulary(path: Path) -> None:
    """Refuse a damaged file, which would otherwise be copied as it is."""
    try:
        with pq.ParquetFile(path) as file:
            for _ in file.iter_batches():
                pass
    except (pa.ArrowException, OSError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{path} is damaged ({cause}). Restore it from a copy.") from None


def write(
    folder: Path, subfolder: str, model: nn.Module, has_vocabulary: bool
) -> list[dict[str, Any]]:
    """Write a file for each table, with the ids of the vocabulary in `folder`. Describe them."""
    spellings, written = folder / vocabulary.NAME if has_vocabulary else None, []
    for name, tables in model.named_modules():
        for table in tables.tables if isinstance(tables, EmbeddingTables) else ():
            path = Path(subfolder, name, f"{table.name}.parquet")
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            _write_table(folder / path, tables, table, spellings)
            written.append(
                {"path": path.as_posix(), "features": list(table.features), "dim": table.dim}
            )
    return written


def _write_table(path: Path, tables: Any, table: Table, spellings: Path | None) -> None:
    columns = {"feature": pa.string(), "id": pa.large_string(), "key": pa.int64()}
    blocks = (
        (block.columns, tables.read(table.name, block["key"].to_numpy()))
        for block in _ids(tables, table, spellings)
    )
    write_file(path, columns, table.dim, blocks)


def write_file(
    path: Path, columns: dict[str, Any], dim: int, blocks: Iterable[tuple[list[Any], Tensor]]
) -> None:
    """Each block has an array for each of `columns`, and the rows of the last column, `vector`."""
    schema = pa.schema(
        {**columns, "vector": pa.list_(pa.float32(), dim)}, metadata={"format_version": "1"}
    )
    with (
        naming_file(path),
        open(path, "wb") as file,
        pq.ParquetWriter(file, schema, use_dictionary=["feature"]) as writer,
    ):
        for arrays, rows in blocks:
            vectors = pa.FixedSizeListArray.from_arrays(pa.array(rows.numpy().ravel()), dim)
            writer.write_batch(pa.record_batch([*arrays, vectors], schema=schema))


def _ids(tables: EmbeddingTables, table: Table, spellings: Path | None) -> Iterator[Any]:
    """Yield blocks of `feature`, `id` and `key`: the ids with a row, or else all rows."""
    step = min(_MOST_ROWS_PER_BLOCK, snapshot.rows_per_block(table.dim))
    grown = None if table.rows else tables.ids(table.name).numpy()
    has_spellings = False
    for block in _spellings(spellings, table, step) if spellings else ():
        has_spellings = True
        if grown is not None:  # an id that only validation saw has no row
            keys = block["key"].to_numpy()
            block = block.filter(grown.searchsorted(keys, "right") > grown.searchsorted(keys))
        if len(block):
            yield block
    count = 0 if has_spellings else (table.rows or 0) if grown is None else len(grown)
    for first in range(0, count, step):
        keys = np.arange(first, min(count, first + step))
        unknown = {"feature": pa.string(), "id": pa.large_string()}
        columns = {name: pa.nulls(len(keys), kind) for name, kind in unknown.items()}
        yield pa.record_batch({**columns, "key": keys if grown is None else grown[keys]})


def _spellings(path: Path, table: Table, step: int) -> Iterator[Any]:
    """Yield the vocabulary's rows of a table's features."""
    with pq.ParquetFile(path) as file:
        for group in range(file.num_row_groups):
            span = file.metadata.row_group(group).column(0).statistics
            if span and span.has_min_max and span.min == span.max not in table.features:
                continue
            for block in file.iter_batches(step, [group], ["feature", "id", "key"]):
                own = block.filter(pc.is_in(block["feature"], pa.array(table.features)))
                if len(own):
                    yield own

"""Parquet files. A value gives the same number or id as its text in a CSV file would."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..errors import DataError
from .base import Block
from .dialect import column_name
from .typed import BLOCK_ROWS, MAX_CELL_BYTES, TypedFile, typed_block

_BLOCK_BYTES, _MAX_ROW_BYTES = 32 << 20, 256 << 20


def is_parquet(path: Path) -> bool:
    """Tell a Parquet file by its first bytes."""
    with contextlib.suppress(OSError), open(path, "rb") as file:  # the text reader says why not
        return file.read(4) == b"PAR1"
    return False


class ParquetFile(TypedFile):
    """A Parquet file. A block's address is its row group and its first row.

    Args:
        path: The file. A folder in it such as `country=US` adds a column.
        decimal: The decimal mark of numbers that are stored as text. None means a point.
    """

    _block_rows: Sequence[int] = ()
    """The rows in a block of each row group. An older pickle has none, and means `BLOCK_ROWS`."""

    def __init__(self, path: Path, decimal: str | None) -> None:
        super().__init__(path)
        self.decimal_mark = decimal or "."
        with self._opened() as file:
            self._take_columns(file.schema_arrow)
            self.has_rows, metadata = file.metadata.num_rows > 0, file.metadata
        self._block_rows = self._fitting_rows(metadata)
        # pandas and Spark put a partition's column in the folder's name: country=US/part-0.
        pairs = (part.partition("=") for part in path.parent.parts if "=" in part[1:])
        self._partition = {
            column_name(key): unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "")
            for key, _, value in pairs
            if column_name(key) not in self.names
        }
        self.names += self._partition
        self._take_sample()

    @contextlib.contextmanager
    def _opened(self, **options: Any) -> Iterator[Any]:
        try:
            with open(self.path, "rb") as stream:
                yield pq.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False, **options)
        except (pa.ArrowException, OSError) as error:
            cause = " ".join(str(error).split())
            raise DataError(f"Cannot read the Parquet file {self.path}: {cause}") from None

    def _fitting_rows(self, metadata: Any) -> list[int]:
        """Choose each row group's block size before any block is unpacked.

        A file stores a repeated text once, so its size says little about the memory it takes.
        """
        leaves, sizes = range(metadata.num_columns), []
        texts = [at for at in leaves if metadata.schema.column(at).physical_type == "BYTE_ARRAY"]
        with self._opened(metadata=metadata, read_dictionary=texts) as file:
            for number in range(metadata.num_row_groups):
                group, total = metadata.row_group(number), 0
                for at in leaves if group.num_rows else ():
                    chunk, each = group.column(at), 8
                    if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
                        each += _longest_in_dictionary(file, number, at)
                    elif chunk.physical_type == "FIXED_LEN_BYTE_ARRAY":
                        each = metadata.schema.column(at).length
                    total += max(chunk.num_values * each, chunk.total_uncompressed_size)
                row_bytes = max(1, total // max(1, group.num_rows))
                if row_bytes > _MAX_ROW_BYTES:
                    raise DataError(
                        f"{self.path} has rows of about {row_bytes:,} bytes, and a cell may have "
                        f"{MAX_CELL_BYTES:,}. Save it without its longest texts or lists."
                    )
                sizes.append(min(BLOCK_ROWS, max(1, _BLOCK_BYTES // row_bytes)))
        return sizes

    def blocks(self, names: Sequence[str], addresses: Iterable[Any] | None) -> Iterator[Block]:
        self.check_unchanged()
        stored = self._stored_names(names)
        with self._opened() as file:
            sizes = [file.metadata.row_group(at).num_rows for at in range(file.num_row_groups)]
            starts = [0, *itertools.accumulate(sizes)]
            wanted = None if addresses is None else set(addresses)
            for group in range(len(sizes)) if wanted is None else sorted({g for g, _ in wanted}):
                row = starts[group]
                size = self._block_rows[group] if self._block_rows else BLOCK_ROWS
                for batch in file.iter_batches(size, [group], list(stored.values()), False):
                    if wanted is None or (group, row) in wanted:
                        yield self._block(batch, stored, group, row)
                    row += len(batch)

    def _block(self, batch: Any, stored: dict[str, str], group: int, first: int) -> Block:
        outside = zip(self.names[len(self._stored) :], self._partition.values(), strict=True)
        columns = {name: pa.repeat(value, len(batch)) for name, value in outside}
        by_name = dict(zip(batch.schema.names, batch.columns, strict=True))
        columns |= {name: by_name[spelling] for name, spelling in stored.items()}
        return typed_block(
            columns, len(batch), (group, first), lambda n: f"{self.path}, row {first + n + 1}"
        )


def _longest_in_dictionary(file: Any, group: int, leaf: int) -> int:
    """Return the bytes of a column's longest repeated text. Its first row brings all of them."""
    values = next(file.reader.iter_batches(1, [group], [leaf], False)).column(0)
    while pa.types.is_nested(values.type):
        values = values.field(0) if pa.types.is_struct(values.type) else values.values
    if not pa.types.is_dictionary(values.type):  # a decimal, say
        return 0
    return int(pc.max(pc.binary_length(values.dictionary)).as_py() or 0)

"""Opened data: the index of the files' blocks, and reading by it.

Note [Two passes]
    `open_data` reads every cell once. It reports bad cells, chooses the encoding, and records
    the address and the first row number of each block. It keeps no rows. Each epoch then reads
    only the blocks that its rank needs, by their addresses. So the files must not change. The
    first epoch leaves the encoded blocks in a `RowCache` for the later ones.

Note [Pickled data]
    A `Data` is pickled for other ranks, and users may store one. The pickle holds the class and
    attribute names of `Data`, `_Entry`, each `TableFile`, `Dialect`, `Roles` and the encoding.
    Keep those names, and give any new attribute a default in its class.
"""

import itertools
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..common.moved import keep_old_modules
from .cells.texts import as_text
from .cells.times import parse_times
from .encoding import Encoding, Sparse
from .features import roles
from .features.encoder import dense_widths, encode, locating_errors, notation_of
from .features.row_cache import RowCache
from .features.rows import Rows
from .features.spellings import spellings
from .formats.base import Block, TableFile
from .formats.dialect import Dialect
from .formats.parquet import ParquetFile
from .formats.text import TextFile
from .holdout import LatestHoldout

_CACHES: "weakref.WeakValueDictionary[Any, RowCache]" = weakref.WeakValueDictionary()


class _Entry(NamedTuple):
    """One block in the index: its file's position, its address there, and its range of rows."""

    file: int
    address: Any
    first_row: int
    rows: int


class Data:
    """Files that `open_data` has checked and indexed. Pass it to `Batches`.

    It holds no rows, unless it was given a table in memory. It can be pickled to send it to other
    ranks. Printing it shows each column's role, and anything unusual in the files. Only `open_data`
    should construct one.

    Args:
        files: The opened files.
        index: Their blocks, in order.
        encoding: How the columns become a model's inputs.
        names: The columns to read.
        found: The roles that were inferred, or None if the encoding was given.
        checksum: The checksum of the values.

    Attributes:
        rows: The number of rows in all files.
        paths: The files, in the order in which they are read.
        encoding: How the columns become a model's inputs.
        checksum: A CRC-32 of the used columns' values, in their order. None in an older pickle.
    """

    checksum: int | None = None  # for a pickle of the first release, which has none
    _latest: tuple[tuple[str, float], LatestHoldout] | None = None

    def __init__(
        self,
        files: list[TableFile],
        index: list[_Entry],
        encoding: Encoding,
        names: list[str],
        found: roles.Roles | None,
        checksum: int | None = None,
    ) -> None:
        self._files, self._index, self._names, self._roles = files, index, names, found
        self.encoding, self.paths = encoding, [file.path for file in files]
        self.rows, self.checksum = sum(entry.rows for entry in index), checksum

    def __str__(self) -> str:
        """Say what each column was taken for, and what was unusual in the files."""
        encoding, found = self.encoding, self._roles
        where = self._files[0].path if len(self._files) == 1 else f"{len(self._files)} files"
        layout = f" ({found.layout} layout)" if found and found.layout else ""
        labels = [
            each.name + (f" >= {each.positive_from:g}" if each.positive_from is not None else "")
            for each in encoding.labels
        ]
        parts = {
            "label": labels,
            "dense": [
                name if width is None else f"{name} (a vector of {width:,})"
                for name, width in dense_widths(encoding).items()
            ],
            "sparse": [_with_details(each) for each in encoding.sparse],
            "ignored": [f"{name} ({why})" for name, why in found.ignored.items()] if found else [],
        }
        lines = [
            f"  {role}: {', '.join(names)}" for role, names in parts.items() if names and found
        ]
        of_files = (note for file in self._files for note in file.notes)
        notes = [f"  note: {note}" for note in (*(found.notes if found else ()), *of_files)]
        more = [f"  note: and {len(notes) - 10} more"] * (len(notes) > 10)
        return "\n".join([f"{where}: {self.rows:,} rows{layout}", *lines, *notes[:10], *more])

    def cells(self, columns: Sequence[str]) -> Iterator[tuple[str, ...]]:
        """Read some columns as text, for example to print ids beside their scores.

        Args:
            columns: The columns, by name or by number from 1. They need not have a role.

        Returns:
            An iterator with one tuple of strings for each row.

        Raises:
            DataError: A file lacks one of the columns, or has changed since it was opened.
        """
        names = self._resolve(columns)
        texts = (
            [as_text(block.columns[name]).to_pylist() for name in names]
            for _, _, block in self._blocks(names, 0, self.rows)
        )
        return itertools.chain.from_iterable(zip(*block, strict=True) for block in texts)

    def spellings(self) -> Iterator[dict[str, Any]]:
        """Read the ids as the files spell them, which a table does not keep.

        Returns:
            An iterator with a dict for each block of rows. It maps each feature to an Arrow table
            of the block's distinct ids: the text as `id`, and what a batch has for it as `key`.

        Raises:
            DataError: A file has changed since it was opened.
        """
        columns = self.encoding.sparse
        for file, _, block in self._blocks([each.name for each in columns], 0, self.rows):
            notation = notation_of(self.encoding, file.decimal_mark)
            yield {each.feature: spellings(block, each, notation) for each in columns}

    @property
    def time_columns(self) -> list[str]:
        """The columns that were left out because they hold a time."""
        ignored = self._roles.ignored if self._roles else {}
        return [name for name, why in ignored.items() if why == "a time"]

    def _resolve(self, columns: Sequence[str]) -> list[str]:
        """Return the names of the columns that a user means, which every file must have."""
        first = next(file for file in self._files if file.names)
        names = roles.resolve(columns, list(filter(None, first.names)), first.path)
        for file in self._files:
            file.require(names)
        return names

    def _latest_rows(self, column: str, share: float) -> LatestHoldout:
        (name,) = self._resolve([column])

        def times() -> Iterator[np.ndarray]:
            for file, _, block in self._blocks([name], 0, self.rows):
                with locating_errors(block, name) as cells:
                    values = parse_times(as_text(cells), file.decimal_mark)
                yield values

        if self._latest is None or self._latest[0] != (name, share):
            self._latest = (name, share), LatestHoldout(share, self.rows, name, times)
        return self._latest[1]

    def _row_cache(self) -> RowCache:
        """Return the cache that this process's loaders share. It goes with the last of them."""
        return _CACHES.setdefault((self, self.encoding, os.getpid()), RowCache())

    def _encoded_rows(
        self, start: int, end: int, cache: RowCache, cache_bytes: int
    ) -> Iterator[tuple[int, Rows]]:
        """Yield the rows from `start` to `end` by block, each with the number of its first row."""
        encoding, entries = self.encoding, self._entries(start, end)
        are_cached = [entry.first_row in cache for entry in entries]
        parsed = self._read(
            self._names, [e for e, c in zip(entries, are_cached, strict=True) if not c]
        )
        for entry, is_cached in zip(entries, are_cached, strict=True):
            file, first = self._files[entry.file], entry.first_row
            if is_cached:
                file.check_unchanged()
                rows = cache.get(first)
            else:
                rows = encode(next(parsed)[2], encoding, file.decimal_mark)
                cache.put(first, rows, cache_bytes)
            yield (
                max(start, first),
                rows.slice(max(0, start - first), min(len(rows), end - first)),
            )

    def _entries(self, start: int, end: int) -> list[_Entry]:
        return [e for e in self._index if e.first_row < end and start < e.first_row + e.rows]

    def _blocks(
        self, names: Sequence[str], start: int, end: int
    ) -> Iterator[tuple[TableFile, int, Block]]:
        """Yield the blocks that overlap these rows, each with its file and first row number."""
        return self._read(names, self._entries(start, end))

    def _read(
        self, names: Sequence[str], wanted: list[_Entry]
    ) -> Iterator[tuple[TableFile, int, Block]]:
        for at, group in itertools.groupby(wanted, lambda entry: entry.file):
            file, entries = self._files[at], list(group)
            blocks = file.blocks(names, [entry.address for entry in entries])
            for entry, block in zip(entries, blocks, strict=False):
                yield file, entry.first_row, block


def _with_details(column: Sparse) -> str:
    details = [f"{column.rows:,} rows"] if column.rows else []
    details += ["leading zeros count"] * column.keeps_zeros
    return column.name + f" ({', '.join(details)})" * bool(details)


# Where the first release had the parts of a `Data`. Unpickling one imports this module first.
keep_old_modules(
    __name__.rpartition(".")[0],
    {"dialect": [Dialect], "parquet": [ParquetFile], "roles": [roles.Roles], "text": [TextFile]},
)

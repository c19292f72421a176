"""Opening data files: one pass that checks, indexes and describes them.

Note [Two passes]
    `open_data` reads every cell once. It reports bad cells, chooses the encoding, and records
    the address and the first row number of each block. It keeps no rows. Each epoch then reads
    only the blocks that its rank needs, by their addresses. So the files must not change. The
    first epoch leaves the encoded blocks in a `RowCache` for the later ones.

Note [Pickled data]
    A `Data` is pickled for other ranks, and users may store one. The pickle holds the class and
    attribute names of `Data`, `_Entry`, `TextFile`, `ParquetFile`, `Dialect`, `Roles` and the
    encoding. Keep those names, and give any new attribute a default in its class.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..common.moved import keep_old_modules
from .cells.texts import as_text
from .cells.times import parse_times
from .encoding import Encoding, Sparse
from .errors import DataError
from .features import roles
from .features.checksums import Checksums
from .features.encoder import encode, locating_errors, notation_of
from .features.row_cache import RowCache
from .features.rows import Rows
from .features.spellings import spellings
from .features.statistics import DataStatistics
from .formats import layouts
from .formats.base import Block, TableFile
from .formats.dialect import Dialect, column_name
from .formats.memory import MemoryTable, is_table
from .formats.parquet import ParquetFile, is_parquet
from .formats.paths import Paths, expand
from .formats.text import TextFile, read_dialect
from .holdout import LatestHoldout


class _Entry(NamedTuple):
    """One block in the index: its file's position, its address there, and its range of rows."""

    file: int
    address: Any
    first_row: int
    rows: int


class Data:
    """Files that `open_data` has checked and indexed. Pass it to `Batches`.

    It holds no rows, and can be pickled to send it to other ranks. Printing it shows each column's
    role, and anything unusual in the files. Only `open_data` should construct one.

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
    _cache: tuple[Encoding, RowCache] | None = None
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
            "dense": [each.name for each in encoding.dense],
            "sparse": [_with_details(each) for each in encoding.sparse],
            "ignored": [f"{name} ({why})" for name, why in found.ignored.items()] if found else [],
        }
        lines = [
            f"  {role}: {', '.join(names)}" for role, names in parts.items() if names and found
        ]
        notes = [f"  note: {note}" for file in self._files for note in file.notes]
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

    def _resolve(self, columns: Sequence[str]) -> list[str]:
        """Return the names of the columns that a user means, which every file must have."""
        first = self._files[0]
        names = roles.resolve(columns, list(filter(None, first.names)), first.path)
        for file in self._files:
            _require(file, names)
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

    def _spellings(self) -> Iterator[dict[str, Any]]:
        """Yield, for each block, each feature's table of `spellings`."""
        columns = self.encoding.sparse
        for file, _, block in self._blocks([each.name for each in columns], 0, self.rows):
            notation = notation_of(self.encoding, file.decimal_mark)
            yield {each.feature: spellings(block, each, notation) for each in columns}

    def _encoded_rows(self, start: int, end: int, cache_bytes: int) -> Iterator[tuple[int, Rows]]:
        """Yield the rows from `start` to `end` by block, each with the number of its first row."""
        if (
            self._cache is None
            or self._cache[0] is not self.encoding
            or self._cache[1].is_inherited
        ):
            self._cache = self.encoding, RowCache()
        (encoding, cache), entries = self._cache, self._entries(start, end)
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


def open_data(
    paths: Paths | Any,
    *,
    label: Sequence[str] | str | None = None,
    dense: Sequence[str] | None = None,
    sparse: Sequence[str] | None = None,
    ignore: Sequence[str] = (),
    positive_from: float | None = None,
    binary: bool = True,
    table_rows: int | None = None,
    growing: bool = False,
    like: Encoding | None = None,
    labelled: bool = True,
    encoding: str | None = None,
    decimal: str | None = None,
    separator: str | None = None,
    bag_separator: str | None = None,
    missing: Sequence[str] | None = None,
) -> Data:
    """Read files once, to check every cell and to choose their encoding.

    Columns are given by name or by number from 1. The roles of the others are inferred, unless both
    `dense` and `sparse` are given.

    Args:
        paths: Files, globs or folders. Each file is CSV, TSV, `::`-separated text or Parquet.
        label: The label column, or several. By default it is found by its name or its values.
        dense: The columns of numbers.
        sparse: The columns of ids. A cell such as `a|b|c` is a bag.
        ignore: The columns to leave out.
        positive_from: The least label that counts as 1.
        binary: Whether labels must be 0 or 1, or be made so. With False they may be any number.
        table_rows: The size of every table. By default it follows the number of distinct ids.
        growing: Without `table_rows`, whether the tables grow, so that no two ids share a row.
        like: An earlier encoding to apply. The arguments from `label` to `growing` are then not
            used.
        labelled: With `like`, False means that labels are not read. The batches' labels are 0.
        encoding: The character encoding, such as "cp1251", of text that is not UTF-8, UTF-16 or
            Windows-1252. A byte-order mark overrides it.
        decimal: The decimal mark, "." or ",". By default each file's numbers show it.

    Returns:
        The indexed files, with their encoding.

    Raises:
        DataError: A file is missing, a cell is bad, or the columns' roles are unclear.

    Example:
        >>> data = open_data("clicks/*.csv.gz", label="clicked", ignore=["session"])
        >>> print(data)  # each column's role, and anything unusual
    """
    _check(encoding, decimal, table_rows)
    given = [label] if isinstance(label, str) else label or ()
    known = {
        *roles.USUAL_NAMES,
        *map(column_name, map(str, (*given, *(dense or ()), *(sparse or ())))),
    }
    files = _open(paths, like, like.columns if like else known, encoding, decimal)
    if like is not None:
        used: Any = (*(like.labels if labelled else ()), *like.dense, *like.sparse)
        names = list(dict.fromkeys(column.name for column in used))
        checksums = Checksums()
        index = _scan(files, names, lambda block, mark: checksums.add_block(block, mark, like))
        return Data(files, index, like, names, None, checksums.of_used_columns(like))
    first = next((file for file in files if file.sample and file.sample[0]), None)
    if first is None:
        raise DataError(f"{files[0].path} has no rows.")
    statistics = DataStatistics(roles.infer(first, label, dense, sparse, ignore))
    for file in files:
        if extra := [name for name in file.names if name and name not in first.names]:
            file.notes.append(f"{file.path}: {first.path} has no {', '.join(extra[:5])}; left out")
    index = _scan(files, statistics.names, statistics.add)
    chosen = statistics.encoding(
        list(filter(None, first.names)), positive_from, binary, table_rows, growing
    )
    chosen = replace(chosen, had_decimal_comma=_has_decimal_comma(files), trims_fractions=True)
    used = (*chosen.labels, *chosen.dense, *chosen.sparse)
    names = [column.name for column in used]
    checksum = statistics.checksums.of_used_columns(chosen)
    return Data(files, index, chosen, list(dict.fromkeys(names)), statistics.roles, checksum)


def _check(encoding: str | None, decimal: str | None, table_rows: int | None) -> None:
    if decimal not in (None, ".", ","):
        raise DataError(f"The decimal mark is '.' or ',', not {decimal!r}.")
    if table_rows is not None and not 0 < table_rows < 2**32:
        raise DataError(f"A table has 1 to {2**32 - 1:,} rows, not {table_rows:,}.")
    try:
        "x".encode(encoding or "utf-8")
    except LookupError:
        raise DataError(f"There is no text encoding {encoding!r}. Try cp1251 or gbk.") from None


def _open(
    paths: Paths,
    like: Encoding | None,
    known: Collection[str],
    encoding: str | None,
    decimal: str | None,
) -> list[TableFile]:
    """Open the files and name their columns. `known` are names that a header may have."""
    files: list[TableFile] = []
    orders: list[Sequence[str]] = []
    if like is not None:
        labels = {each.name for each in like.labels}
        orders = [like.columns, [name for name in like.columns if name not in labels]]
    for path in [Path()] if is_table(paths) else expand(paths):
        file: TableFile
        if is_table(paths):
            file = MemoryTable(paths, decimal)
        elif is_parquet(path):
            file = ParquetFile(path, decimal)
        else:
            dialect = read_dialect(path, encoding, known, has_expected_columns=bool(orders))
            file = TextFile(path, dialect, encoding, decimal)
        layouts.name_columns(file, orders)
        known = {*known, *file.names} - {""} if file.has_header else known
        orders = orders or [list(filter(None, file.names))]
        if any(each.sample and each.sample[0] for each in files):
            file.sample = []  # only the first file's is needed, and there may be thousands
        files.append(file)
    if _has_decimal_comma(files) or (like and like.had_decimal_comma):
        for file in files:
            file.mark_points_ambiguous()
    return files


def _has_decimal_comma(files: list[TableFile]) -> bool:
    return any(file.decimal_mark == "," for file in files)


def _require(file: TableFile, names: Sequence[str]) -> None:
    """Raise `DataError` if the file lacks one of these columns."""
    for name in names:
        if name not in file.names:
            there = list(filter(None, file.names))
            raise DataError(
                f"{file.path} lacks the column {name}. It has {', '.join(there[:12])}"
                f"{', ...' * (len(there) > 12)}."
            )


def _scan(
    files: list[TableFile], names: list[str], visit: Callable[[Block, str], None]
) -> list[_Entry]:
    """Call `visit(block, decimal_mark)` on every block that has rows, and return their index."""
    for file in files:
        _require(file, names)
    index, rows = [], 0
    for at, file in enumerate(files):
        file.sample = []
        for block in file.blocks(names, None):
            if block.rows:
                visit(block, file.decimal_mark)
                index.append(_Entry(at, block.address, rows, block.rows))
                rows += block.rows
    return index


# Where the first release had the parts of a `Data`. Unpickling one imports this module first.
keep_old_modules(
    __name__.rpartition(".")[0],
    {"dialect": [Dialect], "parquet": [ParquetFile], "roles": [roles.Roles], "text": [TextFile]},
)

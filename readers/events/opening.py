"""`open_events`: one pass over a log, and then its sorting by user."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ..cells.ids import joined_ids
from ..cells.notation import MISSING_WORDS, Notation
from ..cells.texts import as_text
from ..cells.times import parse_times
from ..errors import CellError, DataError
from ..features.encoder import locating_errors, sparse_values
from ..formats.base import Block, ReadOptions, TableFile
from ..formats.choosing import open_files
from ..formats.dialect import column_name
from ..formats.paths import Paths
from ..opening import check_options, first_with_rows, missing_words
from . import columns, continuing, sorting
from .histories import Events
from .numbering import NumberingBuilder
from .scratch import ScratchArray
from .stored import Contents

_NO_SEPARATOR = "\x1f"
"""A bar may be part of an id here, as in auth0|17."""


def open_events(
    paths: Paths | Any,
    *,
    user: str | None = None,
    item: str | None = None,
    time: str | None = None,
    ignore: Sequence[str] = (),
    like: Events | None = None,
    after: Events | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    separator: str | None = None,
    missing: Sequence[str] | None = None,
) -> Events:
    """Read a log with one event a row, and group it by user.

    Columns are given by name or by number from 1. By default they are found by their names.

    Args:
        paths: As in `open_data`: files in any of its formats, or a table in memory.
        user: The column of the users' ids.
        item: The column of the items' ids.
        time: The column of numbers or ISO dates that orders a user's events. Without one, or among
            equal times, the order is that of the rows.
        ignore: Columns that are none of those three, whatever their names.
        like: Earlier events, whose columns and items' numbers to keep. New items get the next ones.
        after: The same, but the users keep their numbers too, and their histories go on. An
            event that the files repeat, with its time, counts once. With no times, that holds only
            if the files begin with all earlier events.
        encoding: As in `open_data`.
        decimal: As in `open_data`.
        separator: As in `open_data`.
        missing: The words that are no id. A row that lacks an id is left out, with a note.

    Returns:
        The histories.

    Raises:
        DataError: A file is missing, a cell is bad, a column is unclear, or the disk is full.

    Example:
        >>> events = open_events("events.csv", user="visitor", item="sku")
        >>> longer = open_events("later.csv", after=events)
    """
    check_options(encoding, decimal, None, separator, None)
    like = after or like
    earlier = like._contents if like else None
    words = earlier.missing if earlier else MISSING_WORDS
    words = words if missing is None else missing_words(missing)
    options = ReadOptions(encoding, decimal, separator, None, frozenset({"", *words}))
    given = {"user": user, "item": item, "time": time}
    orders = _orders(earlier.columns) if earlier else []
    named = {column_name(str(name)) for name in given.values() if name}.union(*orders)
    # A column's number is no sign of a header, since an id may be that number too.
    known = {*columns.USUAL_NAMES, *(name for name in named if not name.isdecimal())}
    files = open_files(paths, options, known, orders)
    roles = columns.choose(first_with_rows(files), given, ignore, earlier and earlier.columns)
    scan = _Scan(roles, options, earlier, keeps_users=after is not None)
    for file in files:
        file.require(scan.names)
    for file in files:
        for block in file.blocks(scan.names, None):
            if block.rows:
                scan.add(file, block)
    if not scan.hashed.size:
        raise DataError(f"{files[0].path} has no row with both a user and an item.")
    users, items = (builder.finish() for builder in scan.builders)
    if max(len(users), len(items)) >= 2**31:
        raise DataError("A log has up to 2,147,483,647 users, and as many items. Split it.")
    rows, (histories, lengths) = scan.hashed.size, sorting.group(scan.hashed, users, items)
    checksum = zlib.crc32(np.array(scan.checksums, "<u4").tobytes())
    notes = scan.notes() + [note for file in files for note in file.notes]
    notes += [] if like else columns.notes(roles, ignore)
    contents = Contents(histories, lengths, lengths, users, items, roles, words, rows, checksum)
    if after is not None:
        contents, of_repeats = continuing.append(after, Events(contents))
        notes = of_repeats + notes
    return Events(contents, [file.path for file in files], notes)


def _orders(earlier: columns.Columns) -> list[Sequence[str]]:
    """Return what a file with no header may have: all earlier columns, or only those in use."""
    without_time = earlier.user, earlier.item
    kept = (*without_time, earlier.time), without_time
    return [earlier.all, *([name for name in earlier.all if name in each] for each in kept)]


class _Scan:
    """Hashes the events into a file, and collects the ids."""

    def __init__(
        self,
        roles: columns.Columns,
        options: ReadOptions,
        earlier: Contents | None,
        keeps_users: bool,
    ) -> None:
        self._roles, self._missing = roles, options.missing
        self.names = [roles.user, roles.item, *filter(None, [roles.time])]
        self.hashed, self.checksums = ScratchArray(sorting.HASHED), [0] * len(sorting.FIELDS)
        numberings = (
            (earlier.users if keeps_users else None, earlier.items) if earlier else (None, None)
        )
        self.builders = [NumberingBuilder(each) for each in numberings]
        self._left_out, self._first_left_out = 0, ""
        self._has_dates: bool | None = None

    def add(self, file: TableFile, block: Block) -> None:
        notation = Notation(file.decimal_mark, _NO_SEPARATOR, self._missing)
        found = [_single_ids(block, name, notation) for name in self.names[:2]]
        is_whole = found[0][1] & found[1][1]
        if not is_whole.all():
            self._first_left_out = self._first_left_out or block.place(int(is_whole.argmin()))
            self._left_out += int((~is_whole).sum())
        events = np.zeros(is_whole.sum(), sorting.HASHED)
        for at, (role, (hashes, has_id)) in enumerate(zip(("user", "item"), found, strict=True)):
            events[role] = hashes[is_whole[has_id]]
            texts = joined_ids(block.columns[self.names[at]], notation).filter(is_whole)
            self.builders[at].add(pc.utf8_trim_whitespace(texts), events[role])
        if self._roles.time and len(events):
            rows = np.flatnonzero(is_whole)
            events["time"], events["rest"] = self._times(file, block, self._roles.time, rows)
        for at, field in enumerate(sorting.FIELDS):
            self.checksums[at] = zlib.crc32(events[field].tobytes(), self.checksums[at])
        self.hashed.write(events)

    def _times(
        self, file: TableFile, block: Block, name: str, rows: np.ndarray
    ) -> tuple[np.ndarray, Any]:
        """Return whole numbers that are ordered as the times are, and others for their ties."""
        with locating_errors(block, name) as cells:
            try:
                times = parse_times(texts := as_text(cells).take(rows), file.decimal_mark)
            except CellError as bad:
                raise CellError(int(rows[bad.row]), str(bad)) from None
            if self._has_dates not in (None, has_dates := times.dtype.kind == "M"):
                raise CellError(int(rows[0]), "dates and numbers are mixed. Give all rows one kind")
        self._has_dates, bits = has_dates, (times if has_dates else times + 0.0).view(np.int64)
        if has_dates:
            return bits, 0
        # The bits of a float ascend with it, except that those of a negative one descend.
        return np.where(bits < 0, bits ^ (2**63 - 1), bits), _lost_in_rounding(texts, times)

    def notes(self) -> list[str]:
        text = (
            f"{self._left_out:,} rows lack a user or an item and are left out, first at "
            f"{self._first_left_out}. If words such as NA are ids, pass --missing ''"
        )
        return [text] * bool(self._left_out)


def _lost_in_rounding(texts: Any, times: np.ndarray) -> np.ndarray:
    """A float drops the last digits of a whole number over 2**53, such as a time in nanoseconds."""
    lost = np.zeros(len(times), np.int64)
    if times.max() >= 2**53:
        texts = pc.utf8_trim_whitespace(texts)
        is_long = pc.match_substring_regex(texts, r"^\d{16,19}$").to_numpy(zero_copy_only=False)
        exact = texts.filter(is_long).cast("uint64").to_numpy()
        lost[is_long] = (exact - times[is_long].astype(np.uint64)).view(np.int64)
    return lost


def _single_ids(block: Block, name: str, notation: Notation) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids' hashes, and which rows have one."""
    hashes, lengths = sparse_values(block, name, notation)
    with locating_errors(block, name):
        for row in np.flatnonzero(lengths > 1)[:1]:
            raise CellError(row, "the cell has several ids. Give each event a row of its own")
    return hashes, lengths == 1

"""The interface of a file format."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..cells.notation import MISSING
from ..errors import DataError

MAX_COLUMNS = 4096
SAMPLE_ROWS = 2000
"""How many of a file's first rows are used to infer its decimal mark and its layout."""


@dataclass(frozen=True)
class ReadOptions:
    """What the user has said of the files. The attributes are arguments of `open_data`."""

    encoding: str | None = None
    decimal: str | None = None
    separator: str | None = None
    bag_separator: str | None = None
    missing: frozenset[str] = MISSING


@dataclass(frozen=True)
class Block:
    """Consecutive rows of a file.

    Attributes:
        columns: An Arrow array for each column's name.
        rows: The number of rows.
        address: What `TableFile.blocks` needs to read these rows again.
        place: Maps a row's index to its place for an error message, such as "log.csv, line 7".
    """

    columns: dict[str, Any]
    rows: int
    address: Any
    place: Callable[[int], str]


class TableFile:
    """A file that holds a table. It is opened anew for each read. See Note [Pickled data].

    Attributes:
        path: Where the file is.
        names: Each column's name in lower case, or "" for a column that is left out.
        has_header: Whether the file names its columns itself.
        has_rows: Whether there is a row.
        decimal_mark: See Note [Decimal marks].
        notes: What was skipped or assumed, to be shown to the user.
        sample: The first cells of each column, as text. It is emptied once they have names.
        types: The kinds of columns that the file declares, by RecBole's names for them.
    """

    path: Path
    names: list[str]
    has_header: bool
    has_rows: bool = True
    decimal_mark: str
    notes: list[str]
    sample: list[list[str]]
    types: Mapping[str, str] = {}

    def __init__(self, path: Path) -> None:
        self.path, self.notes, self._stamp = path, [], _stamp(path)

    def blocks(self, names: Sequence[str], addresses: Iterable[Any] | None) -> Iterator[Block]:
        """Yield blocks with the columns `names`.

        Args:
            names: The columns to read.
            addresses: The addresses of earlier blocks, in ascending order, or None for all blocks.
        """
        raise NotImplementedError

    def note(self, text: str) -> None:
        """Add a note, once however often the file is read."""
        if text not in self.notes:
            self.notes.append(text)

    def note_windows_text(self) -> None:
        self.note(
            f"{self.path} is not UTF-8, and is read as Windows-1252. If not, pass --encoding."
        )

    def require(self, names: Sequence[str]) -> None:
        """Raise `DataError` if the file lacks one of these columns."""
        own = dict.fromkeys(filter(None, self.names))
        for name in (name for name in names if name not in own):
            raise DataError(
                f"{self.path} lacks the column {name}. It has {', '.join(list(own)[:12])}"
                f"{', ...' * (len(own) > 12)}."
            )

    def mark_points_ambiguous(self) -> None:
        """Treat 1.382 as ambiguous, unless this file shows its decimal mark.

        This is called when another file of the run has decimal commas.
        """

    def check_unchanged(self) -> None:
        """Raise `DataError` if the file's size or time has changed since it was opened."""
        if not self.path.is_file() or _stamp(self.path) != self._stamp:
            raise DataError(f"{self.path} has changed since it was first read. Start again.")


class EmptyFile(TableFile):
    """A file with nothing in it, as Spark writes for an empty part."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.names, self.has_header, self.has_rows, self.decimal_mark = [], False, False, ""
        self.note(f"{path} is empty")

    def blocks(self, names: Sequence[str], addresses: Iterable[Any] | None) -> Iterator[Block]:
        return iter(())

    def require(self, names: Sequence[str]) -> None:
        """No row lacks anything."""


def _stamp(path: Path) -> tuple[int, int]:
    facts = path.stat()
    return facts.st_size, facts.st_mtime_ns

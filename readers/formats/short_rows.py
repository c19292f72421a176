"""Rows that lack their last cells. Some programs write them so, and a file that was cut has one."""

from pathlib import Path

from ..cells.numbers import values_by_mark
from ..errors import DataError
from .dialect import Dialect, Record


def wrong_width(path: Path, record: Record, width: int) -> DataError:
    line, cells = record
    cause = "it was cut short, or is no row" if len(cells) < width else "a cell lacks its quotes"
    other_mark = ", or pass --separator with the mark between the cells" * (width == 1)
    return DataError(
        f"{path}, line {line}: found {len(cells)} columns, not {width}. It may be that {cause}. "
        f"Mend or remove it{other_mark}."
    )


def may_be_row(cells: list[str], dialect: Dialect) -> bool:
    """Whether a short record may be a row. One cell of prose is a remark."""
    if len(cells) > 1:
        return True
    return bool(values_by_mark(cells[0])) if 0 in dialect.numeric else len(cells[0].split()) == 1


class ShortRows:
    """Counts a file's short rows in the first pass, and then accepts or refuses them."""

    def __init__(self) -> None:
        self.count, self._ends_file = 0, False
        self._first: Record = (0, [])
        self._last = self._first

    def add(self, record: Record) -> None:
        self._first, self._last = self._first if self.count else record, record
        self.count += 1

    def end_block(self, last_line: int) -> None:
        """Note the line on which a block's last row starts. 0 will do if no row was short."""
        self._ends_file = self._last[0] == last_line > 0

    def verdict(
        self, path: Path, width: int, rows: int, has_line_end: bool, writes_empty_ends: bool
    ) -> list[str]:
        """Return the notes on a file that has been read to its end.

        Args:
            path: The file.
            width: Its number of columns.
            rows: Its number of rows.
            has_line_end: Whether its last line is ended.
            writes_empty_ends: Whether other rows have a separator before an empty last cell.

        Raises:
            DataError: The short rows look like damage, and not like the habit of a program.
        """
        if not self.count:
            return []
        if self._ends_file and not has_line_end and self.count > 1:
            error = wrong_width(path, self._last, width)
            raise DataError(f"{error} If the row is whole, add a line end.")
        if self.count == rows or (self.count == 1 and (self._ends_file or writes_empty_ends)):
            raise wrong_width(path, self._first, width)
        return [
            f"{path}: missing last cells are taken as empty, in {self.count:,} of the rows from "
            f"line {self._first[0]} on"
        ]

"""`Events`: each user's history of items. See Note [Events stay on disk]."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from . import stored
from .columns import Columns
from .scratch import ScratchArray, ranges_of
from .stored import Contents


class Events:
    """Each user's items, the oldest first. Only `open_events` and `load` should construct one.

    Users and items are numbered from 0, in the order of their first appearance. The histories are
    in a temporary file. Printing it shows the columns, and anything unusual in the files.

    Args:
        contents: The histories and their numbering.
        paths: The files that were read.
        notes: What was left out or assumed.

    Attributes:
        lengths: Each user's number of events.
        new_lengths: How many of those, at the end, the files have added to `after`.
        checksum: A CRC-32 of the files' events, in their order.
        paths: The files that were read.
    """

    def __init__(
        self, contents: Contents, paths: Sequence[Path] = (), notes: Sequence[str] = ()
    ) -> None:
        self._contents, self.paths, self._notes = contents, list(paths), list(notes)
        self.lengths, self.new_lengths = contents.lengths, contents.new_lengths
        self._starts, self.checksum = self.lengths.cumsum() - self.lengths, contents.checksum

    @property
    def _file(self) -> ScratchArray:
        return self._contents.file

    @property
    def user_ids(self) -> Any:
        """Each user's id as the files spell it, in an Arrow array."""
        return self._contents.users.ids

    @property
    def item_ids(self) -> Any:
        """Each item's id as the files spell it, in an Arrow array."""
        return self._contents.items.ids

    @property
    def columns(self) -> Columns:
        """The names of the columns `user`, `item` and `time`. The last may be None."""
        return self._contents.columns

    @property
    def rows(self) -> int:
        """The number of events in the files."""
        return self._contents.rows

    def __str__(self) -> str:
        """Say which columns were used, and what was unusual in the files."""
        where = self.paths[0] if len(self.paths) == 1 else f"{len(self.paths)} files"
        user, item, time, _ = self.columns
        more = [f"and {len(self._notes) - 10} more"] * (len(self._notes) > 10)
        lines = [
            f"{where}: {self.rows:,} events",
            f"  user: {user} ({len(self.user_ids):,} are known)",
            f"  item: {item} ({len(self.item_ids):,} are known)",
            f"  time: {time or 'none, so the order is that of the rows'}",
        ]
        return "\n".join(lines + [f"  note: {note}" for note in self._notes[:10] + more])

    def read(self, users: Any, first: Any = 0, lengths: Any = None) -> np.ndarray:
        """Read some users' histories, or a span of each.

        Args:
            users: The users' numbers.
            first: How many events to pass over, for each user or for all.
            lengths: How many to read for each. By default, the rest.

        Returns:
            The items' numbers, one user's after the other.

        Raises:
            IndexError: A span is not within its history.
        """
        return self._records(users, first, lengths)["item"].astype(np.int64)

    def _records(self, users: Any, first: Any = 0, lengths: Any = None) -> np.ndarray:
        rest = self.lengths[users] - first
        lengths = rest if lengths is None else np.broadcast_to(lengths, rest.shape)
        if np.any((np.asarray(first) < 0) | (lengths < 0) | (lengths > rest)):
            raise IndexError("A span is not within its user's history.")
        return self._file.read(self._starts[users] + first, lengths)

    def item_counts(self) -> np.ndarray:
        """Return each item's number of events."""
        counts = np.zeros(len(self.item_ids), np.int64)
        for users in ranges_of(self.lengths):
            np.add.at(counts, self.read(users), 1)
        return counts

    def split(self, counts: Any, *, seed: int | None = None) -> tuple["Events", "Events"]:
        """Set some of each user's events apart.

        Args:
            counts: How many, for each user or for all. A shorter history goes whole.
            seed: By default the last events go. With a seed they are drawn from the new ones.

        Returns:
            The other events, and those. Both keep the numbers of users and items.

        Example:
            >>> known, test = events.split(events.lengths >= 3)
        """
        counts = np.clip(counts, 0, self.lengths).astype(np.int64)
        starts = self._starts if seed is None else self._with_drawn_last(counts, seed)
        rest, apart = copy.copy(self), copy.copy(self)
        rest._starts, rest.lengths = starts, self.lengths - counts
        apart._starts, apart.lengths = starts + rest.lengths, counts
        apart.new_lengths = np.minimum(counts, self.new_lengths)
        rest.new_lengths = self.new_lengths - apart.new_lengths
        return rest, apart

    def _with_drawn_last(self, counts: np.ndarray, seed: int) -> np.ndarray:
        """Write those users' histories again, with the drawn events last. Return all starts."""
        starts, random = self._starts.copy(), np.random.default_rng(seed)
        for user in np.flatnonzero(counts):
            items, among = self._records([user]), max(counts[user], self.new_lengths[user])
            is_drawn = np.zeros(len(items), bool)
            is_drawn[-1 - random.choice(among, counts[user], replace=False)] = True
            starts[user] = self._file.write(items[is_drawn.argsort(kind="stable")])
        return starts

    def save(self, file: str | os.PathLike[str] | IO[bytes]) -> None:
        """Write the histories and the ids as Parquet.

        Args:
            file: A path, or a binary file.
        """
        contents = self._contents._replace(lengths=self.lengths, new_lengths=self.new_lengths)
        stored.write(file, contents, self._records)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Events":
        """Read what `save` has written.

        Args:
            path: The file.

        Returns:
            The same histories, with the same numbers.

        Raises:
            DataError: The file is missing or damaged, or its format is newer than this release.
        """
        return cls(stored.read(Path(path)), [Path(path)])

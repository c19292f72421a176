"""What `load_run` returns for a run of next-item or retrieval."""

import threading
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...readers import open_events
from .recommending import SCHEMA, RankingRun
from .tables_in_memory import require_table


class Recommender:
    """The model of a run of `--task next-item` or `retrieval`. Only `load_run` should make one.

    It may be used in a `with` statement, which closes it. Threads may share it, and take turns.

    Args:
        run: The run's model and histories.
    """

    def __init__(self, run: RankingRun) -> None:
        self._run: RankingRun | None = run
        self._lock = threading.Lock()

    def recommend(
        self,
        table: Any = None,
        *,
        users: Iterable[Any] | None = None,
        top: int = 10,
        keep_seen: bool | None = None,
    ) -> Any:
        """List each user's best items, as `embedline recommend` does.

        Args:
            table: New histories, with one event a row: a pandas `DataFrame`, an Arrow table or a
                dict of columns. By default, the histories of the training files.
            users: The ids of the users to serve, as the histories spell them. By default, all.
            top: The most items for a user.
            keep_seen: Whether a user's earlier items are ranked too. By default, as in training.

        Returns:
            An Arrow table of `user`, `rank`, `item` and `score`, with the ids as text. A user who
            has no item that the run knows gets no row.

        Raises:
            DataError: A column is missing, or a cell is bad.
            KeyError: One of `users` has no history.
            TypeError: `table` is no table.
            ValueError: `top` is below 1, or the model is closed.

        Example:
            >>> model.recommend({"user": ["new", "new"], "item": ["i7", "i3"]}, top=5).to_pandas()
        """
        if not isinstance(top, Integral) or top < 1:
            raise ValueError(f"top must be a whole number, 1 or more, not {top!r}.")
        with self._lock:
            if (run := self._run) is None:
                raise ValueError("The model is closed. Call load_run again.")
            events = run.events
            if table is not None:
                events = open_events(require_table(table), like=events)
            keep_seen = run.settings.keep_seen if keep_seen is None else keep_seen
            batches = run.recommendations(events, _numbers(events.user_ids, users), top, keep_seen)
            return pa.Table.from_batches(batches, SCHEMA)

    def close(self) -> None:
        """Free the rows and the temporary file of the histories. Otherwise they go with this."""
        with self._lock:
            self._run = None

    def __enter__(self) -> "Recommender":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _numbers(ids: Any, users: Iterable[Any] | None) -> np.ndarray:
    if users is None:
        return np.arange(len(ids))
    wanted = [str(user) for user in ([users] if isinstance(users, str | Integral) else users)]
    found = pc.indices_nonzero(pc.is_in(ids, pa.array(wanted, ids.type)))
    numbers = dict(zip(ids.take(found).to_pylist(), found.to_pylist(), strict=True))
    for user in (user for user in wanted if user not in numbers):
        raise KeyError(f"The user {user} has no history. Pass a table with that user's events.")
    return np.array([numbers[user] for user in wanted], np.int64)

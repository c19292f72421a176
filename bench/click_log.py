"""The batches of `--data`, on the benchmark's own tables."""

import itertools
from collections.abc import Iterator

import torch

from embedline.models import Batch
from embedline.models.torchrec_adapter import jagged
from embedline.readers import Batches, open_data

from .settings import BenchError, Setup


class ClickLog:
    """The first rows of a file, in memory, so that reading is no part of a step."""

    def __init__(self, path: str, setup: Setup, rows: int) -> None:
        data = open_data(
            path, label="1", dense=_places(2, 13), sparse=_places(15, 26), max_rows=rows,
            table_rows=setup.tables[0].rows,
        )  # fmt: skip
        self.rows, self._setup = data.rows, setup
        whole = next(iter(Batches(data, data.rows)))
        self._labels, self._dense = whole.labels, whole.dense_features[:, : setup.dense_features]
        lengths = whole.sparse_features.lengths().view(len(setup.tables), -1)
        if lengths.max() > 1:
            raise BenchError(f"--data: {path} has bags, but a click log has single ids.")
        self._ids = torch.full(lengths.shape, -1).masked_scatter(
            lengths > 0, whole.sparse_features.values()
        )

    def batches(self) -> Iterator[Batch]:
        """Yield this rank's share of full batches, starting again at the end of the rows."""
        setup, size = self._setup, self._setup.batch_size
        keys = [table.features[0] for table in setup.tables]
        for start in itertools.count(setup.rank * size, setup.world_size * size):
            rows = torch.arange(start, start + size) % self.rows
            ids = self._ids[:, rows]
            sparse = jagged(keys, ids[ids >= 0], (ids >= 0).int().view(-1))
            yield Batch(self._dense[rows], sparse, self._labels[rows])


def _places(first: int, count: int) -> list[str]:
    return [str(number) for number in range(first, first + count)]

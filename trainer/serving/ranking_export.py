"""The files that `embedline export` writes for a run of next-item or retrieval."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import nn
from torch.export import Dim

from ...models.integration import NO_ID
from ..run import vocabulary
from ..run.tasks import ranker
from . import programs, vectors
from .description import FORMAT_VERSION
from .export_folder import VECTORS
from .recommending import RankingRun

_ITEMS_A_BLOCK = 1 << 16


class UserTower(nn.Module):
    """From `history`, shaped (rows, length), to the queries. A negative key is passed over."""

    def __init__(self, run: RankingRun) -> None:
        super().__init__()
        self.network, self.longest = run.network, run.ranker.longest
        self.is_ordered = run.settings.task == "next-item"
        self.rows = nn.Embedding.from_pretrained(run.ranker.rows)

    def forward(self, history: torch.Tensor) -> torch.Tensor:
        is_item = (history >= 0).long()
        counts = is_item.sum(1, keepdim=True)
        # Move the last `longest` items to the left. All else goes to a column that is cut off.
        places = is_item.cumsum(1) - 1 - (counts - self.longest).clamp(min=0)
        width = self.longest if self.is_ordered else history.shape[1]
        places = places.masked_fill((history < 0) | (places < 0), -1) + 1
        packed = history.new_zeros(history.shape[0], width + 1)
        packed = packed.scatter(1, places, history.clamp(min=0))[:, 1:]
        lengths = counts.clamp(max=self.longest).squeeze(1)
        queries: torch.Tensor = self.network.queries(self.rows(packed), lengths)
        return queries


def write(draft: Path, run: RankingRun, parts: Collection[str]) -> dict[str, Any]:
    """Write the files into `draft`, and return what `export.json` says of them."""
    ids, (user, item, time, _) = run.events.item_ids, run.events.columns
    known = pa.table({"id": ids, "key": np.arange(len(ids))})
    vocabulary.write(draft, {"item": known})
    files: dict[str, Any] = {"torch": None, "onnx": None, "vocabulary": vocabulary.NAME}
    files.update(items=None, users=None)
    if "vectors" in parts:
        (draft / VECTORS).mkdir()
        files.update(items=f"{VECTORS}/items.parquet", users=f"{VECTORS}/users.parquet")
        dim = run.settings.dim
        vectors.write_file(
            draft / files["items"], {"id": ids.type, "key": pa.int64()}, dim, _items(run)
        )
        vectors.write_file(draft / files["users"], {"id": ids.type}, dim, _users(run))
    if "torch" in parts or "onnx" in parts:
        example = torch.tensor([[0, 0, NO_ID], [0, NO_ID, NO_ID]])
        shapes = {"history": {0: Dim("rows"), 1: Dim("length")}}
        program = torch.export.export(
            UserTower(run).requires_grad_(False), (example,), dynamic_shapes=shapes
        )
        axes = {"history": {0: "rows", 1: "length"}}
        files.update(programs.save(program, draft, parts, axes, "queries"))
    return {
        "format_version": FORMAT_VERSION,
        "task": run.settings.task,
        "files": files,
        "columns": {"user": user, "item": item, "time": time},
        "dim": run.settings.dim,
        "max_length": run.ranker.longest,
        "keep_seen": run.settings.keep_seen,
        "unknown_key": NO_ID,
    }


def _items(run: RankingRun) -> Iterator[tuple[list[Any], torch.Tensor]]:
    ids = run.events.item_ids
    for first in range(0, len(ids), _ITEMS_A_BLOCK):
        own = slice(first, min(first + _ITEMS_A_BLOCK, len(ids)))
        yield [ids[own], np.arange(own.start, own.stop)], run.ranker.items[own]


def _users(run: RankingRun) -> Iterator[tuple[list[Any], torch.Tensor]]:
    for block in ranker.blocks(run.events, np.arange(len(run.events.lengths))):
        users, queries, _ = run.ranker.queries(run.events, block)
        yield [run.events.user_ids.take(users)], queries

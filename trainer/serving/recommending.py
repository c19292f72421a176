"""`embedline recommend`: each user's best items. `load_run` and `export` share its parts."""

import csv
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ...readers import Events, open_events
from ..checkpoint import load_checkpoint
from ..errors import UserError
from ..files.writing import output
from ..run import prediction, reading, run_folder
from ..run.run_folder import Run
from ..run.tasks import item_network, ranker

SCHEMA = pa.schema(
    {
        "user": pa.large_string(),
        "rank": pa.int64(),
        "item": pa.large_string(),
        "score": pa.float32(),
    }
)


class RankingRun:
    """A trained run of next-item or retrieval, with all items' rows in memory."""

    def __init__(self, run: Run, folder: Path, checkpoint: Path, device: torch.device) -> None:
        if run.settings.task == "click":
            raise UserError(
                f"The run in {folder} scores rows, and ranks no items. Use `embedline predict`, or "
                "train with --task next-item or retrieval."
            )
        self.settings, self.events = run.settings, Events.load(folder / run_folder.HISTORIES)
        if self.events.checksum != run.data_checksum:
            raise UserError(
                f"{folder / run_folder.HISTORIES} is of another run. Restore it from a copy."
            )
        with item_network.network(run.settings) as self.network:
            load_checkpoint(checkpoint, self.network)
            self.network.to(device).eval()
            count = len(self.events.item_ids)
            self.ranker = ranker.Ranker(self.network, count, run.settings, device)
        self.network.embeddings = None  # the ranker has the rows

    def recommendations(
        self, events: Events, users: np.ndarray, top: int, keep_seen: bool
    ) -> Iterator[Any]:
        """Yield record batches of `SCHEMA`. A user with no known item, or none left, has no row."""
        top = min(top, len(self.events.item_ids))
        for block in ranker.blocks(events, users, top):
            found = self.ranker.top(events, block, top, keep_seen)
            rows, places = np.nonzero(found.items >= 0)
            items = self.events.item_ids.take(found.items[rows, places])
            columns = events.user_ids.take(found.users[rows]), places + 1, items
            yield pa.record_batch([*columns, found.scores[rows, places]], schema=SCHEMA)


def recommend(
    checkpoint: Path,
    files: Sequence[str],
    *,
    top: int,
    out: Path | None,
    device: torch.device,
    given: dict[str, Any],
    say: Callable[[object], None],
) -> int:
    """Write the best items as CSV, and return for how many users. `given` replaces run options."""
    folder, checkpoint, run = prediction.open_run(checkpoint, given)
    if out is not None:
        run_folder.check_outside("--out", out, folder)
    model = RankingRun(run, folder, checkpoint, device)
    events, served = model.events, 0
    if files:
        options: dict[str, Any] = {role: given.get(role) for role in ("user", "item", "time")}
        events = open_events(files, like=events, **options, **reading.text_options(run.settings))
        say(events)
        prediction.check_is_no_input(out, events.paths)
        if unknown := len(events.item_ids) - len(model.events.item_ids):
            say(f"  note: {unknown:,} of these items are new to the run, and are left out")
    users = np.arange(len(events.lengths))
    with output(out) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(SCHEMA.names)
        for batch in model.recommendations(events, users, top, run.settings.keep_seen):
            owners, items = (
                map(prediction.as_text, batch[n].to_pylist()) for n in ("user", "item")
            )
            ranks, scores = batch["rank"].to_pylist(), batch["score"].to_numpy().astype(str)
            writer.writerows(zip(owners, ranks, items, scores.tolist(), strict=True))
            served += ranks.count(1)
    if served < len(users):
        say(
            f"  note: {len(users) - served:,} users get nothing. They have no known item, or "
            "have seen all"
        )
    return served

"""From options to SASRec or the two-tower model."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .... import models
from ...options.settings import Settings
from .. import assembly

TABLE = "item"


@contextlib.contextmanager
def network(settings: Settings, ranks: int = 1) -> Iterator[Any]:
    """Yield the whole model, before any sharding. Its disk table lasts as long as the scope."""

    def describe(dim: int, **options: Any) -> list[models.Table]:
        options.update(features=("history", "target", "negative"), pooling=None)
        return [models.Table(TABLE, None, dim, sharding="row_wise", **options)]

    common = {name: getattr(settings, name) for name in ("dropout", "temperature", "keep_seen")}
    on_host = settings.placement == "device"  # a growing table cannot follow the model to a GPU
    with assembly.embedding_tables(settings, describe, on_host, ranks) as embeddings:
        if settings.task == "retrieval":
            yield models.TwoTower(embeddings, hidden=settings.top_mlp or (), **common)
        else:
            common.update(max_length=settings.max_length, heads=settings.attention_heads)
            yield models.SASRec(embeddings, blocks=settings.blocks, **common)

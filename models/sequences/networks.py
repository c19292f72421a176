"""SASRec (Kang and McAuley, 2018) and a two-tower model (Covington et al., 2016).

Note [A score is a cosine and a bias]
    Both models turn a history into a query. An item's score is the cosine of the query and the
    item's row, over a temperature, plus the item's bias. A cosine cannot say that an item is
    popular, so the first column of its row is that bias. The query has a constant there, and the
    whole score is one dot product, which any nearest-neighbour index can search.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.functional import normalize, pad, softplus

from ..dense.layers import MLP
from ..embeddings.config import Table
from ..embeddings.module import EmbeddingTables
from ..embeddings.optimizers import TableOptimizer
from ..networks import Output
from .attention import attend, attend_padded
from .batch import FEATURES, HISTORY, NEGATIVE, TARGET, SequenceBatch, bags_by_key, owners, spans
from .layers import Attention, Block, Dropout
from .softmax import find_among, log_sum_of_negatives

_BIAS_GAIN = 3
"""A bias spans several units, and the other columns a fraction of one, but they share a rate."""
_TABLE_OPTIMIZER, _LEAST_NORM = TableOptimizer("adam", 0.005), 1e-6


def _resolve(embeddings: Any) -> tuple[nn.Module, int]:
    """Return the embedding module and the width of its rows."""
    if isinstance(embeddings, Table):
        table = replace(embeddings, features=FEATURES, pooling=None)
        embeddings = EmbeddingTables([table], _TABLE_OPTIMIZER)
    if isinstance(embeddings, EmbeddingTables):
        dims = {f: t.dim for t in embeddings.tables if not t.pooling for f in t.features}
    elif hasattr(embeddings, "embedding_configs"):
        dims = {f: t.embedding_dim for t in embeddings.embedding_configs() for f in t.feature_names}
    else:
        raise TypeError(
            "embeddings must be a Table, an EmbeddingTables or TorchRec's EmbeddingCollection, not "
            f"a {type(embeddings).__name__}."
        )
    if {dims.get(feature) for feature in FEATURES} != {dim := dims.get(HISTORY, 0)} or dim < 2:
        raise ValueError(
            f"The features {', '.join(FEATURES)} need a table with pooling=None and a dim of 2 or "
            "more."
        )
    return embeddings, dim


def _untraced_loss(
    model: "_HistoryModel", found: Any, batch: SequenceBatch
) -> tuple[torch.Tensor, Output]:
    """TorchRec's pipelines trace a model with torch.fx, which cannot follow the batch's lengths."""
    return model._loss(found, batch)


torch.fx.wrap("_untraced_loss")


class _HistoryModel(nn.Module):
    """The table, the score and the loss. A subclass turns the histories' rows into states."""

    def __init__(
        self, embeddings: Table | nn.Module, temperature: float, dropout: float, keep_seen: bool
    ) -> None:
        super().__init__()
        if not (temperature > 0 and 0 <= dropout < 1):
            raise ValueError("temperature must be above 0, and dropout from 0 to below 1.")
        self.embeddings, self.dim = _resolve(embeddings)
        self.temperature, self.dropout = temperature, Dropout(dropout)
        self.keep_seen = keep_seen

    def forward(self, batch: SequenceBatch) -> tuple[torch.Tensor, Output]:
        """Compute a batch's sampled softmax. A query's own targets are no negatives for it.

        Args:
            batch: It must have negatives, from a `NegativeSampler`.

        Returns:
            The weighted sum of the targets' losses, and an `Output` with each target's score as
            `logits` and its id as `labels`.

        Raises:
            ValueError: If the batch has no negatives, or does not fit the model.
        """
        return _untraced_loss(self, self.embeddings(batch.ids), batch)

    def _loss(self, found: Any, batch: SequenceBatch) -> tuple[torch.Tensor, Output]:
        bags = bags_by_key(batch.ids)
        if NEGATIVE not in bags or batch.corrections is None:
            raise ValueError("The batch has no negatives. Pass it through a NegativeSampler.")
        history, targets, negatives = (found[key].values() for key in FEATURES)
        (history_ids, lengths), (target_ids, target_lengths) = bags[HISTORY], bags[TARGET]
        states, query_of_target = self._training_states(history, lengths, target_lengths)
        hits, columns = find_among(bags[NEGATIVE][0], target_ids)
        left_out = query_of_target[hits], columns
        if not self.keep_seen:
            hits, columns = find_among(bags[NEGATIVE][0], history_ids)
            first, counts = self._queries_after(hits, owners(lengths, len(history))[hits], lengths)
            left_out = (
                torch.cat([left_out[0], spans(first, counts)]),
                torch.cat([left_out[1], columns.repeat_interleave(counts)]),
            )
        queries, sequence = self._query(states), owners(target_lengths, len(target_ids))
        others = log_sum_of_negatives(queries, self.items(negatives), batch.corrections, left_out)
        queries, others = (each.index_select(0, query_of_target) for each in (queries, others))
        scores = (queries * self.items(targets)).sum(1)
        loss = (softplus(others - scores) * batch.weights[sequence]).sum()
        return loss, Output(loss.detach(), scores.detach(), target_ids)

    def items(self, rows: torch.Tensor) -> torch.Tensor:
        """Turn rows of the table into the vectors that queries are multiplied with.

        Args:
            rows: Shaped (items, dim), as from `model.embeddings.read`.

        Returns:
            Float32 of the same shape.
        """
        bias, rest = rows.float().split([1, self.dim - 1], 1)
        return torch.cat([_BIAS_GAIN * bias, normalize(rest, eps=_LEAST_NORM)], 1)

    def queries(self, rows: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        """Turn histories into queries.

        Args:
            rows: The table's rows for all histories, one after the other and the oldest item first.
                Or shaped (histories, length, dim), with any finite padding on the right.
            lengths: The number of items in each history. It must be 1 or more.

        Returns:
            Float32, shaped (histories, dim).
        """
        return self._query(self._last_states(rows, lengths.long()))

    def _query(self, states: torch.Tensor) -> torch.Tensor:
        unit = normalize(states[:, 1:].float(), eps=_LEAST_NORM)
        return pad(unit / self.temperature, (1, 0), value=1.0)

    def _training_states(
        self, rows: torch.Tensor, lengths: torch.Tensor, target_lengths: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the states that become queries, and the place of each target's among them."""
        raise NotImplementedError

    def _queries_after(
        self, places: torch.Tensor, sequences: torch.Tensor, lengths: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """For some history items, return the first query that has seen each, and how many have."""
        raise NotImplementedError

    def _last_states(self, rows: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class SASRec(_HistoryModel):
    """Predicts each next item with causal self-attention. It computes on no padding.

    In a batch, a sequence has as many targets as items of history.

    Args:
        embeddings: A `Table` of the items. Or an `EmbeddingTables` or TorchRec's
            `EmbeddingCollection`, with the sequence features "history", "target" and "negative".
        max_length: The most items in a history.
        blocks: The number of transformer blocks.
        heads: The attention heads of each. It must divide the table's `dim`.
        dropout: The share of values that training drops.
        temperature: What the cosine of a query and an item is divided by.
        keep_seen: Whether the items of a history will be ranked too. Only then are they negatives.

    Raises:
        ValueError: If a number is out of range, or the features have no such table.
        TypeError: If `embeddings` is of another type.

    Example:
        >>> model = SASRec(Table("item", None, 64), max_length=50)
    """

    def __init__(
        self,
        embeddings: Table | nn.Module,
        *,
        max_length: int = 50,
        blocks: int = 2,
        heads: int = 1,
        dropout: float = 0.3,
        temperature: float = 0.1,
        keep_seen: bool = False,
    ) -> None:
        super().__init__(embeddings, temperature, dropout, keep_seen)
        if min(max_length, blocks, heads) < 1 or self.dim % heads:
            raise ValueError(
                f"max_length, blocks and heads must be 1 or more, and heads must divide {self.dim}."
            )
        self.first_norm, self.last_norm = nn.LayerNorm(self.dim), nn.LayerNorm(self.dim)
        self.blocks = nn.ModuleList(
            Block(self.dim, heads, max_length, dropout) for _ in range(blocks)
        )

    def _states(self, rows: torch.Tensor, attention: Attention) -> torch.Tensor:
        tokens = self.dropout(self.first_norm(rows))
        for block in self.blocks:
            tokens = block(tokens, attention)
        states: torch.Tensor = self.last_norm(tokens)
        return states

    def _training_states(
        self, rows: torch.Tensor, lengths: torch.Tensor, target_lengths: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not torch.equal(lengths, target_lengths):
            raise ValueError("SASRec needs one target for each item of a history: the next one.")
        places = torch.arange(len(rows), device=rows.device)
        return self._states(rows, partial(attend, lengths=lengths)), places

    def _queries_after(
        self, places: torch.Tensor, sequences: torch.Tensor, lengths: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return places, lengths.cumsum(0)[sequences] - places

    def _last_states(self, rows: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        if rows.dim() == 2:
            if not bool((lengths > 0).all()):
                raise ValueError("A history is empty, so it has no query. Leave it out.")
            return self._states(rows, partial(attend, lengths=lengths))[lengths.cumsum(0) - 1]
        last = (lengths - 1).clamp(min=0)[:, None, None].expand(-1, 1, self.dim)
        return self._states(rows, attend_padded).gather(1, last).squeeze(1)


class TwoTower(_HistoryModel):
    """Retrieves items that are near the mean of a user's items.

    The user's tower has no row for the user, so it serves new users too. The item's tower is the
    item's row. In a batch, a sequence has any number of targets.

    Args:
        embeddings: As for `SASRec`.
        hidden: The hidden widths of an MLP on that mean, whose result is added to it.
        dropout: The share of the mean's values that training drops.
        temperature: What the cosine of a query and an item is divided by.
        keep_seen: Whether the items of a history will be ranked too. Only then are they negatives.

    Raises:
        ValueError: If a number is out of range, or the features have no such table.
        TypeError: If `embeddings` is of another type.

    Example:
        >>> model = TwoTower(Table("item", None, 128))
    """

    def __init__(
        self,
        embeddings: Table | nn.Module,
        *,
        hidden: Sequence[int] = (),
        dropout: float = 0,
        temperature: float = 0.085,
        keep_seen: bool = False,
    ) -> None:
        super().__init__(embeddings, temperature, dropout, keep_seen)
        self.tower = MLP.of([self.dim, *hidden])
        if hidden:
            self.tower.append(last := nn.Linear(hidden[-1], self.dim, bias=False))
            nn.init.zeros_(last.weight)

    def _training_states(
        self, rows: torch.Tensor, lengths: torch.Tensor, target_lengths: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._last_states(rows, lengths), torch.repeat_interleave(target_lengths)

    def _queries_after(
        self, places: torch.Tensor, sequences: torch.Tensor, lengths: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return sequences, torch.ones_like(sequences)

    def _last_states(self, rows: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        if rows.dim() == 2:
            sums = rows.new_zeros(len(lengths), self.dim)
            sums = sums.index_add(0, owners(lengths, len(rows)), rows)
        else:
            is_item = torch.arange(rows.shape[1], device=rows.device) < lengths[:, None]
            sums = (rows * is_item[:, :, None]).sum(1)
        means: torch.Tensor = self.dropout(normalize(sums, eps=_LEAST_NORM))
        return means + self.tower(means) if len(self.tower) else means

"""SASRec as it is written in plain PyTorch: on padded batches, with torch's own layers."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import normalize, scaled_dot_product_attention, softplus
from torch.nn.utils.rnn import pad_sequence

from ...models import SASRec, SequenceBatch

_BIAS_GAIN = 3


class PaddedBatch(NamedTuple):
    """`history` and `is_item` are shaped (sequences, longest). `targets` has no padding."""

    history: torch.Tensor
    is_item: torch.Tensor
    targets: torch.Tensor
    weights: torch.Tensor
    negatives: torch.Tensor
    corrections: Any


def padded(batch: SequenceBatch) -> PaddedBatch:
    history, targets, negatives = batch.ids.values().split(batch.ids.length_per_key())
    lengths = batch.ids.lengths()[: len(batch.weights)]
    history = pad_sequence(list(history.split(lengths.tolist())), batch_first=True)
    is_item = torch.arange(history.shape[1]) < lengths[:, None]
    weights = batch.weights.repeat_interleave(lengths)
    return PaddedBatch(history, is_item, targets, weights, negatives, batch.corrections)


class _Block(nn.Module):
    def __init__(self, dim: int, max_length: int, dropout: float) -> None:
        super().__init__()
        self.distance_bias = nn.Parameter(torch.zeros(1, max_length))
        self.attention_norm, self.mlp_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.qkv = nn.Sequential(nn.Linear(dim, 3 * dim))
        self.mix, self.dropout = nn.Sequential(nn.Linear(dim, dim)), nn.Dropout(dropout)
        self.mlp = nn.Sequential(nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, dim))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        back = torch.arange(tokens.shape[1])[:, None] - torch.arange(tokens.shape[1])
        mask = self.distance_bias[:, back.clamp(min=0)].masked_fill(back < 0, -torch.inf)
        queries, keys, values = self.qkv(self.attention_norm(tokens)).chunk(3, -1)
        mixed = scaled_dot_product_attention(queries, keys, values, mask)
        tokens = tokens + self.dropout(self.mix(mixed))
        result: torch.Tensor = tokens + self.dropout(self.mlp(self.mlp_norm(tokens)))
        return result


class PaddedSASRec(nn.Module):
    """It starts from the weights of a `SASRec` with one head. Only real tokens reach its loss."""

    def __init__(self, like: SASRec, rows: torch.Tensor, max_length: int) -> None:
        super().__init__()
        dim, dropout, self.temperature = like.dim, like.dropout.p, like.temperature
        self.first_norm, self.last_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.blocks = nn.Sequential(*(_Block(dim, max_length, dropout) for _ in like.blocks))
        self.dropout = nn.Dropout(dropout)
        self.load_state_dict(dict(like.named_parameters()))
        self.table = nn.Embedding.from_pretrained(rows, freeze=False)

    def _items(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows = self.table(ids)
        return normalize(rows[:, 1:]), _BIAS_GAIN * rows[:, 0]

    def forward(self, batch: PaddedBatch) -> torch.Tensor:
        tokens = self.blocks(self.dropout(self.first_norm(self.table(batch.history))))
        queries = normalize(self.last_norm(tokens[batch.is_item])[:, 1:]) / self.temperature
        vectors, biases = self._items(batch.targets)
        own = (queries * vectors).sum(1) + biases
        vectors, biases = self._items(batch.negatives)
        scores = torch.addmm(biases + batch.corrections, queries, vectors.T)
        others = scores.masked_fill_(self._left_out(batch), -1e9).logsumexp(1)
        return (softplus(others - own) * batch.weights).sum()

    def _left_out(self, batch: PaddedBatch) -> torch.Tensor:
        """Return which negatives are a token's target, or in its history so far."""
        count, (sequences, longest) = len(batch.negatives), batch.history.shape
        columns = torch.full((self.table.num_embeddings,), count)
        columns[batch.negatives] = torch.arange(count)
        places = torch.arange(longest, dtype=torch.int16).expand(sequences, -1)
        first = torch.full((sequences, count + 1), longest, dtype=torch.int16)
        first.scatter_reduce_(1, columns[batch.history], places, "amin")
        is_out = first[batch.is_item.nonzero()[:, 0]] <= places[batch.is_item][:, None]
        return is_out.scatter_(1, columns[batch.targets][:, None], True)[:, :count]

"""What `embedline train` is held against: a logistic regression, and DCN-v2 in plain PyTorch.

Both get their rows ready in memory, as numbers in an exact vocabulary.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from ...models import Metrics
from ...readers import Batches

_INVERSE_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1, 3)
_DIM, _CROSS_LAYERS, _HIDDEN, _DROPOUT, _INIT = 10, 4, (400, 400, 400), 0.4, 1e-4
_BATCH_SIZE, _RATE, _TABLE_DECAY, _PLATEAU = 4096, 0.001, 0.05, 0.1
_PATIENCE, _MOST_EPOCHS = 2, 100


class Examples(NamedTuple):
    """Each feature's ids are padded with 0, which also stands for an id that training lacks."""

    ids: list[torch.Tensor]
    lengths: torch.Tensor
    dense: torch.Tensor
    labels: torch.Tensor

    def take(self, rows: torch.Tensor) -> "Examples":
        return Examples([each[rows] for each in self.ids], *(each[rows] for each in self[1:]))

    def pooled(self, table: nn.Module) -> list[torch.Tensor]:
        sizes = self.lengths.clamp(min=1).unbind(1)
        return [
            table(ids).sum(1) / size[:, None] for ids, size in zip(self.ids, sizes, strict=True)
        ]


def examples(loaders: list[Batches]) -> tuple[list[Examples], int]:
    """Read loaders of one batch each, training first. Also return the vocabulary's size."""
    found, known = [], list[torch.Tensor]()
    for (batch,) in loaders:
        features, rows = batch.sparse_features, len(batch.labels)
        lengths, padded, first = features.lengths().view(-1, rows), [], 1
        for at, ids in enumerate(features.values().split(lengths.sum(1).tolist())):
            known += [ids.unique()] * (at == len(known))
            numbers = (first + torch.searchsorted(known[at], ids)) * torch.isin(ids, known[at])
            is_id = torch.arange(max(1, int(lengths[at].max()))) < lengths[at][:, None]
            padded.append(torch.zeros_like(is_id, dtype=torch.long).masked_scatter(is_id, numbers))
            first += len(known[at])
        found.append(Examples(padded, lengths.T.contiguous(), batch.dense_features, batch.labels))
    return found, first


@torch.no_grad()
def score(model: nn.Module, data: Examples) -> dict[str, float]:
    metrics = Metrics(["binary"])
    for rows in torch.arange(len(data.labels)).split(_BATCH_SIZE):
        metrics.update(model.eval()(part := data.take(rows)), part.labels)
    return metrics.compute()


class _LogisticRegression(nn.Module):
    def __init__(self, ids: int, dense: int) -> None:
        super().__init__()
        self.table, self.dense = nn.Embedding(ids, 1, padding_idx=0), nn.Linear(dense, 1)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, data: Examples) -> torch.Tensor:
        return torch.cat([*data.pooled(self.table), self.dense(data.dense)], 1).sum(1)

    def fit(self, data: Examples, inverse_penalty: float) -> None:
        optimizer = torch.optim.LBFGS(
            self.parameters(), max_iter=300, line_search_fn="strong_wolfe"
        )

        def objective() -> torch.Tensor:
            optimizer.zero_grad()
            squares = self.table.weight.square().sum() + self.dense.weight.square().sum()
            loss = binary_cross_entropy_with_logits(self(data), data.labels, reduction="sum")
            (total := loss + squares / (2 * inverse_penalty)).backward()
            return total

        optimizer.step(objective)


def tuned_regression(
    train: Examples, valid: Examples, test: Examples, ids: int
) -> dict[str, float]:
    """Return the test's metrics, for the penalty with the best validation AUC."""
    model, results = _LogisticRegression(ids, train.dense.shape[1]), []
    for inverse_penalty in _INVERSE_PENALTIES:
        model.fit(train, inverse_penalty)
        results.append((score(model, valid)["auc"], score(model, test)))
    return max(results, key=lambda result: result[0])[1]


class PlainDCNv2(nn.Module):
    """Parallel and of full rank, with the sizes that BARS has tuned for Frappe."""

    def __init__(self, ids: int, like: Examples) -> None:
        super().__init__()
        self.table = nn.Embedding(ids, _DIM, padding_idx=0)
        nn.init.normal_(self.table.weight[1:], std=_INIT)
        width = _DIM * len(like.ids) + like.dense.shape[1]
        self.cross = nn.ModuleList(nn.Linear(width, width) for _ in range(_CROSS_LAYERS))
        self.mlp = nn.Sequential()
        for fan_in, fan_out in zip((width, *_HIDDEN), _HIDDEN, strict=False):
            layers = nn.Linear(fan_in, fan_out), nn.BatchNorm1d(fan_out), nn.ReLU()
            self.mlp.extend([*layers, nn.Dropout(_DROPOUT)])
        self.output = nn.Linear(width + _HIDDEN[-1], 1)

    def forward(self, data: Examples) -> torch.Tensor:
        crossed = joined = torch.cat([*data.pooled(self.table), data.dense], 1)
        for layer in self.cross:
            crossed = torch.addcmul(crossed, joined, layer(crossed))
        logits: torch.Tensor = self.output(torch.cat([crossed, self.mlp(joined)], 1))
        return logits.squeeze(1)

    def epochs(self, train: Examples, valid: Examples) -> Iterator[float]:
        """Train, and yield each epoch's validation AUC."""
        dense = [each for each in self.parameters() if each is not self.table.weight]
        groups: Any = [
            {"params": [self.table.weight], "weight_decay": _TABLE_DECAY},
            {"params": dense},
        ]
        optimizer, best, since_best = torch.optim.Adam(groups, _RATE), 0.0, 0
        batches = -(-len(train.labels) // _BATCH_SIZE)
        for _ in range(_MOST_EPOCHS):
            for rows in torch.randperm(len(train.labels)).tensor_split(batches):
                optimizer.zero_grad()
                part = train.take(rows)
                binary_cross_entropy_with_logits(self.train()(part), part.labels).backward()
                optimizer.step()
            yield (auc := score(self, valid)["auc"])
            best, since_best = max(best, auc), 0 if auc > best else since_best + 1
            if since_best == _PATIENCE:
                return
            for group in optimizer.param_groups if since_best else ():
                group["lr"] *= _PLATEAU

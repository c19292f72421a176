"""Small tables, random bags, and the same sums in plain torch."""

import torch

from embedline.models import (
    DLRM,
    Batch,
    EmbeddingTables,
    KeyedIds,
    Table,
    TableOptimizer,
    make_optimizer,
)
from embedline.models.embeddings.optimizers import UPDATE_RULES

ROWS, DIM, SIZE = 200, 8, 6
OPTIMIZERS = list(UPDATE_RULES)


def random_ids(tables, size, generator, weighted=False, longest=4):
    keys = {name: table.rows for table in tables for name in table.features}
    lengths = torch.randint(longest + 1, (len(keys), size), generator=generator)
    values = torch.cat(
        [
            torch.randint(rows, (int(of_key.sum()),), generator=generator)
            for rows, of_key in zip(keys.values(), lengths, strict=True)
        ]
    )
    weights = torch.rand(len(values), generator=generator) if weighted else None
    return KeyedIds(list(keys), values, lengths=lengths.view(-1), weights=weights)


def pooled_in_torch(tables, weights, ids, sparse=True):
    lengths = ids.lengths().view(len(ids.keys()), -1)
    values = ids.values().split(lengths.sum(1).tolist())
    factors = ids.weights_or_none()
    factors = torch.ones(len(ids.values())) if factors is None else factors
    factors, parts = factors.split(lengths.sum(1).tolist()), []
    for table, weight in zip(tables, weights, strict=True):
        for at in map(ids.keys().index, table.features):
            rows = torch.nn.functional.embedding(values[at], weight, sparse=sparse)
            owners = torch.arange(lengths.shape[1]).repeat_interleave(lengths[at])
            total = rows.new_zeros(lengths.shape[1], table.dim)
            total = total.index_add(0, owners, rows * factors[at][:, None].to(rows))
            parts.append(
                total / lengths[at].clamp(1)[:, None] if table.pooling == "mean" else total
            )
    return torch.cat(parts, dim=1)


def weights_of(module):
    return [value for key, value in module.state_dict().items() if key.endswith(".weight")]


def placed(placement, folder=None, slots=100, optimizer="rowwise_adagrad", rows=ROWS):
    """Three tables. `placement` may be "cached", a host table with a cache, or one for each."""
    budget = slots * (4 * (DIM + TableOptimizer(optimizer).state_width(DIM)) + 22)
    options = {
        "device": {},
        "host": {"placement": "host"},
        "cached": {"placement": "host", "cache_bytes": budget},
        "disk": {"placement": "disk", "cache_bytes": budget, "path": folder},
    }
    a, b, c = (options[p] for p in ([placement] * 3 if isinstance(placement, str) else placement))
    return [
        Table("a", rows, DIM, **a),
        Table("b", rows, DIM, features=["b1", "b2"], pooling="mean", **b),
        Table("c", rows, DIM, **c),
    ]


class Model(DLRM):
    """Takes embeddings that were looked up ahead, for the stale reference."""

    def look_up(self, batch):
        return self.embeddings(batch.sparse_features)

    def forward(self, batch, looked_up=None):
        if looked_up is None:
            return super().forward(batch)
        self.embeddings.forward = lambda features: looked_up
        try:
            return super().forward(batch)
        finally:
            del self.embeddings.forward


def build(tables, optimizer="rowwise_adagrad", wrap=lambda model: model):
    torch.manual_seed(0)
    eps = 0.1 if optimizer == "sc_adagrad" else 1e-8  # its first step is about lr / gradient
    embeddings = EmbeddingTables(
        tables, TableOptimizer(optimizer, 0.05, eps=eps, weight_decay=0.01)
    )
    model = wrap(Model(embeddings, dense_features=2, bottom_mlp=(), top_mlp=(8,)))
    return model, make_optimizer(model, lr=0.1, momentum=0.9)


def make_batches(count=12, seed=0, size=SIZE, rows=ROWS):
    generator = torch.Generator().manual_seed(seed)
    return [
        Batch(
            torch.randn(size, 2, generator=generator),
            random_ids(placed("device", rows=rows), size, generator, longest=2),
            torch.randint(2, (size,), generator=generator),
        )
        for _ in range(count)
    ]


def joined(batches):
    keys = batches[0].sparse_features.keys()
    lengths = [batch.sparse_features.lengths().view(len(keys), -1) for batch in batches]
    values = [
        b.sparse_features.values().split(n.sum(1).tolist())
        for b, n in zip(batches, lengths, strict=True)
    ]
    ids = KeyedIds(
        keys,
        torch.cat([part[at] for at in range(len(keys)) for part in values]),
        lengths=torch.cat(lengths, 1).view(-1),
    )
    return Batch(
        torch.cat([b.dense_features for b in batches]), ids, torch.cat([b.labels for b in batches])
    )

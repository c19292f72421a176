"""The model of `tables.py` on ordinary parameters, where torch's own tools are the reference."""

import torch
from torch import nn

from embedline.models import DLRM, EmbeddingTables, KeyedEmbeddings, TableOptimizer, make_optimizer
from embedline.models import shard as shard_model
from tests.support.tables import Model, placed, pooled_in_torch

LR = 0.1


class TorchTables(nn.Module):
    def __init__(self, ours):
        super().__init__()
        self.tables, state = ours.tables, ours.state_dict()
        self.weights = nn.ParameterDict(
            {table.name: state[f"{table.name}.weight"].clone() for table in self.tables}
        )

    def forward(self, ids):
        keys = [name for table in self.tables for name in table.features]
        widths = [table.dim for table in self.tables for _ in table.features]
        pooled = pooled_in_torch(self.tables, self.weights.values(), ids, sparse=False)
        return KeyedEmbeddings(keys, widths, pooled)


def _network(kind, placement="device", folder=None):
    torch.manual_seed(0)
    tables = EmbeddingTables(placed(placement, folder, optimizer="sgd"), TableOptimizer("sgd", LR))
    return kind(tables, dense_features=2, bottom_mlp=(), top_mlp=(8,))


def ours(placement="device", folder=None):
    model = _network(Model, placement, folder)
    model = shard_model(model, "cpu") if torch.distributed.is_initialized() else model
    return model, make_optimizer(model, lr=LR, momentum=0.9)


def in_torch():
    """One process's twin of `ours`."""
    model = _network(DLRM)
    dense = list(model.parameters())
    model.embeddings = TorchTables(model.embeddings)
    groups = [{"params": dense}, {"params": model.embeddings.parameters(), "momentum": 0}]
    return model, torch.optim.SGD(groups, lr=LR, momentum=0.9)


def assert_same_weights(model, twin, tolerance=1e-5):
    expected = dict(twin.state_dict())
    for name in "abc":
        expected[f"embeddings.{name}.weight"] = expected.pop(f"embeddings.weights.{name}")
    actual = {key: value for key, value in model.state_dict().items() if key in expected}
    assert len(actual) >= len(expected) - 3
    torch.testing.assert_close(
        actual, {key: expected[key] for key in actual}, rtol=tolerance, atol=tolerance
    )

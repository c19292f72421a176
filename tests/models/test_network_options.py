"""The linear term, the dot products, parallel cross layers, batch norm and dropout."""

import itertools

import pytest
import torch
from torch import nn

from embedline.models import DLRM, Batch, DCNv2, EmbeddingTables, KeyedIds, Table, TableOptimizer
from embedline.models.dense import linear
from embedline.readers import synthetic_batches
from tests.support.loops import assert_close

TABLES = [Table(name, 20, 4) for name in "abc"]


@pytest.mark.parametrize("fast", [False, True])
def test_a_parallel_network_equals_its_formula(fast, monkeypatch):
    monkeypatch.setattr(linear, "_LEAST_WORK", 0 if fast else 2**60)
    options = {"cross_rank": None, "parallel": True, "fm": True, "batch_norm": True}
    model, batch = DCNv2(TABLES, top_mlp=(5, 3), **options), next(synthetic_batches(TABLES, 9))
    model.embeddings.requires_grad_(False)
    vectors = list(model.embeddings(batch.sparse_features).to_dict().values())
    crossed = joined = torch.cat([nn.Sequential(*model.bottom)(batch.dense_features), *vectors], 1)
    for (layer,) in model.interaction.layers:
        crossed = joined * layer(crossed) + crossed
    logits = model.head(torch.cat([crossed, nn.Sequential(*model.top)(joined)], 1))[:, 0]
    logits = logits + sum((a * b).sum(1) for a, b in itertools.combinations(vectors, 2))
    losses = model(batch)[0], model.head.loss(logits, batch.labels)
    assert_close(*([loss, *torch.autograd.grad(loss, list(model.parameters()))] for loss in losses))


def test_dropout_acts_only_in_training():
    model, batch = DLRM(TABLES, dropout=0.5), next(synthetic_batches(TABLES, 9))
    assert model(batch)[0] != model(batch)[0] and model.eval()(batch)[0] == model(batch)[0]
    with pytest.raises(ValueError, match="dropout"):
        DLRM(TABLES, dropout=1)
    with pytest.raises(ValueError, match="one dim"):
        DCNv2([Table("a", 2, 4), Table("b", 2, 8)], fm=True)


def test_the_linear_term_learns_each_ids_odds_and_count():
    tables = EmbeddingTables([Table("a", None, 2, init=0)]).requires_grad_(False)
    model = DLRM(tables, dense_features=1, linear=True, step_rows=2)
    model.head.weight.data.zero_(), model.head.bias.data.zero_()
    for step in range(400):
        ids = KeyedIds(["a"], torch.tensor([7, 100 + step % 40]), lengths=torch.ones(2).int())
        model(Batch(torch.ones(2, 1), ids, torch.tensor([step % 5 > 0, 0.0])))[0].backward()
    (weight, common), (_, rare) = model.linear.tables.read("a (linear)", [7, 100]).tolist()
    assert torch.tensor(weight).sigmoid() == pytest.approx(0.8, abs=0.02)
    harmonic = [sum(1 / n for n in range(2, count + 2)) for count in (400, 10)]
    assert [common, rare] == pytest.approx(harmonic, rel=1e-4)


def test_sc_adagrad_takes_no_root():
    tables = EmbeddingTables([Table("a", 1, 1, init=0)], TableOptimizer("sc_adagrad", 0.5, eps=1))
    for grad in (2, 3):
        (
            grad * tables(KeyedIds(["a"], torch.tensor([0]), lengths=torch.tensor([1])))["a"]
        ).backward()
    assert tables.read("a", [0]).item() == pytest.approx(-0.5 * (2 / 5 + 3 / 14))

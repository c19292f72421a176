"""Attention, negatives, dropout and ranking, each against its definition."""

import numpy as np
import pytest
import torch

from embedline.models import KeyedIds, NegativeSampler, SequenceBatch, top_items
from embedline.models.sequences import ranking
from embedline.models.sequences.attention import attend
from embedline.models.sequences.batch import bags_by_key
from embedline.models.sequences.layers import Dropout
from tests.support.loops import assert_identical


def _token_by_token(qkv, bias, lengths):
    mixed = []
    for own in qkv.split(lengths.tolist()):
        for at in range(len(own)):
            scores = torch.einsum("hw,thw->ht", own[at, 0], own[: at + 1, 1]) / own.shape[3] ** 0.5
            shares = (scores + bias[:, : at + 1].flip(1)).softmax(1)
            mixed.append(torch.einsum("ht,thw->hw", shares, own[: at + 1, 2]).flatten())
    return torch.stack(mixed)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernel", "operators"])
@pytest.mark.parametrize(("heads", "width"), [(1, 19), (3, 4)])
def test_attention_and_its_gradients_are_those_of_each_sequence_alone(dtype, heads, width):
    torch.manual_seed(0)
    lengths = torch.tensor([3, 0, 1, 17, 5, 0])
    qkv = torch.randn(26, 3, heads, width, dtype=dtype, requires_grad=True)
    bias, results = torch.randn(heads, 17, dtype=dtype, requires_grad=True), []
    grad = torch.randn(26, heads * width, dtype=dtype)
    for function in (attend, _token_by_token):
        mixed = function(qkv, bias, lengths)
        results.append([mixed, *torch.autograd.grad(mixed, (qkv, bias), grad)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("lengths", [[5], [2, 2], [-1, 3, 3]], ids=str)
def test_lengths_that_would_leave_the_memory_are_refused(lengths):
    with pytest.raises(ValueError, match="must be 0 to 4, and add up to 5"):
        attend(torch.zeros(5, 3, 1, 2), torch.zeros(1, 4), torch.tensor(lengths))


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_dropout_drops_its_share_at_every_place_and_keeps_the_mean(share):
    torch.manual_seed(0)
    dropped = Dropout(share)(torch.ones(20_001, 4))
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([share] * 4, abs=0.015)
    assert float(dropped.mean()) == pytest.approx(1, abs=0.015)


def _negatives(sampler, seed, targets=(3,)):
    values, lengths = torch.tensor([0, *targets]), torch.tensor([1, len(targets)])
    ids = KeyedIds(["history", "target"], values, lengths=lengths)
    batch = sampler(SequenceBatch(ids, torch.ones(1), seed))
    return bags_by_key(batch.ids)["negative"][0], batch.corrections


@pytest.mark.parametrize("negatives", [8, "in-batch"])
def test_corrected_negatives_estimate_the_sum_over_all_items(negatives):
    random, counts = np.random.default_rng(0), np.arange(1, 31) ** 2
    terms, sampler = torch.linspace(2, 1, 30), NegativeSampler(counts + 50, negatives)
    estimates = []
    for seed in range(1500):
        targets = random.choice(30, 16, p=(counts + 50) / (counts + 50).sum())
        items, corrections = _negatives(sampler, seed, targets.tolist())
        estimates.append(float((terms[items] * corrections.exp()).sum()))
    assert np.mean(estimates) == pytest.approx(float(terms.sum()), rel=0.02)


def test_negatives_follow_from_the_seed_alone():
    first, second = (NegativeSampler(np.ones(1000), 10) for _ in range(2))
    other = _negatives(first, 1)
    assert_identical(_negatives(first, 7), _negatives(second, 7))
    assert not torch.equal(other[0], _negatives(first, 7)[0])


def test_few_items_are_all_negatives():
    assert_identical(
        _negatives(NegativeSampler([5, 0, 1, 2]), 0), (torch.arange(4), torch.zeros(4))
    )


@pytest.mark.parametrize(
    "arguments", [([],), ([1, -1],), ([[1]],), ([1], 0), ([1], "all")], ids=str
)
def test_a_sampler_refuses_bad_arguments(arguments):
    with pytest.raises(ValueError, match=r"counts must|negatives is"):
        NegativeSampler(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 7, 200])
def test_top_items_equal_a_full_sort_with_many_ties(count, monkeypatch):
    monkeypatch.setattr(ranking, "_SCORES_A_BLOCK", 1)
    monkeypatch.setattr(ranking, "_LEAST_ITEMS_A_BLOCK", 70)
    torch.manual_seed(count)
    queries, items = (torch.randint(-1, 2, (rows, 3)).float() for rows in (12, 150))
    is_seen = torch.rand(12, 150) < torch.linspace(0, 1, 12)[:, None]
    best, scores = top_items(queries, items, count, is_seen.nonzero(as_tuple=True))
    for row, own in enumerate((queries @ items.T).tolist()):
        left = [item for item in range(150) if not is_seen[row, item]]
        expected = sorted(left, key=lambda item, own=own: (-own[item], item))[:count]
        assert best[row].tolist() == expected + [-1] * (min(count, 150) - len(expected))
        assert scores[row, : len(expected)].tolist() == [own[item] for item in expected]


def test_a_nan_has_no_rank():
    with pytest.raises(ValueError, match="NaN"):
        top_items(torch.ones(1, 1), torch.tensor([[1.0], [torch.nan]]), 1)

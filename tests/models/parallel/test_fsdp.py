"""The dense part under FSDP2."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, wrap

from embedline.models import (
    DCNv2,
    always_wrap,
    make_optimizer,
    shard,
    wrap_by_class,
    wrap_by_size,
)
from embedline.trainer import load_checkpoint, save_checkpoint
from tests.support import sharded, tables
from tests.support.loops import PIPELINES, assert_close, assert_identical, drain, snapshot

POLICIES = {
    "always": lambda: always_wrap,
    "size": lambda: wrap_by_size(200),
    "class": lambda: wrap_by_class(nn.Sequential),
    "function": lambda: lambda module: getattr(module, "out_features", 0) == 8,
    "torch's size": lambda: partial(wrap.size_based_auto_wrap_policy, min_num_params=200),
    "torch's class": lambda: wrap.ModuleWrapPolicy({nn.Sequential}),
    "torch's always": lambda: wrap.always_wrap_policy,
    "torch's custom": lambda: wrap.CustomPolicy(
        lambda module: getattr(module, "out_features", 0) == 8
    ),
}
UNITS = {
    "always": ["bottom.0", "interaction.layers.0.0", "interaction.layers.0.1", "top.0", "head"],
    "size": ["interaction.layers.0", "top.0"],
    "class": ["bottom", "interaction.layers.0", "top"],
    "function": ["bottom.0", "top.0"],
}
UNITS["custom"] = UNITS["function"]


def build(policy, kind="own", seed=0):
    torch.manual_seed(0)
    if kind == "own":
        sizes = {"bottom_mlp": (), "top_mlp": (8,), "cross_layers": 1, "cross_rank": 3}
        model, options = DCNv2(tables.placed("device"), dense_features=2, **sizes), {}
    else:
        model, options = sharded.Model("sum", sharded.one_call, sharded.KEYS), {"sharding": kind}
    torch.manual_seed(seed + dist.get_rank())  # the ranks start apart, and must be made equal
    [module for module in model.modules() if isinstance(module, nn.Linear)][-1].reset_parameters()
    model = shard(model, "cpu", wrap_policy=policy, **options)
    return model, make_optimizer(model, torch.optim.Adam, lr=0.01)


def _units(name):
    model, _ = build(POLICIES[name]())
    return [path for path, part in model.module.named_modules() if isinstance(part, FSDPModule)]


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_chooses_the_units(two_ranks, name):
    assert two_ranks.run(_units, name)[0] == ["", *UNITS[name.removeprefix("torch's ")]]


def whole(model):
    state = model.state_dict().items()
    return snapshot({k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state})


def batches_of(kind):
    return (
        tables.make_batches(7, seed=dist.get_rank()) if kind == "own" else sharded.make_batches(7)
    )


_DDP_RESULTS = {}


def _matches_ddp(name, policy, kind, options):
    def run(policy):
        model, optimizer = build(policy, kind)
        with PIPELINES[name](model, optimizer, "cpu", **options) as pipeline:
            outputs = drain(pipeline, batches_of(kind)[: 7 - dist.get_rank()])
            model.eval()
            with torch.no_grad():
                outputs += drain(pipeline, batches_of(kind)[: 2 * dist.get_rank()])
            model.train()
            outputs += drain(pipeline, batches_of(kind))
        return outputs, whole(model)

    case = name == "semi_sync", kind, str(options)  # the exact pipelines share a reference
    if case not in _DDP_RESULTS:
        _DDP_RESULTS[case] = run(None)
    assert_close(run(POLICIES[policy]()), _DDP_RESULTS[case])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "kind", "options"),
    [
        ("always", "own", {}),
        ("size", "own", {"accumulate": 2, "clip_norm": 0.1, "freeze": {"top": 2}, "uneven": "pad"}),
        ("class", "row_wise", {}),
        ("always", "data_parallel", {}),
    ],
)
@pytest.mark.parametrize("name", PIPELINES)
def test_results_match_ddp(two_ranks, name, policy, kind, options):
    two_ranks.run(_matches_ddp, name, policy, kind, options)


def _skips(name):
    def run(policy):
        (model, optimizer), batches = build(policy), batches_of("own")
        for at in (0, 3):
            batches[at].dense_features /= dist.get_rank()
        with PIPELINES[name](model, optimizer, "cpu", non_finite="skip") as pipeline:
            drain(pipeline, batches)
            assert pipeline.status().skipped == 2
        return whole(model)

    assert_close(run(always_wrap), run(None))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["base", "semi_sync"])
def test_a_skipped_backward_disturbs_nothing(two_ranks, name):
    two_ranks.run(_skips, name)


def _checkpoints(folder):
    def run(policy, start, seed):
        model, optimizer = build(policy, seed=seed)
        with PIPELINES["semi_sync"](model, optimizer, "cpu", accumulate=2) as pipeline:
            start(pipeline, batches := iter(batches_of("own")))
            return drain(pipeline, batches), whole(model)

    def train_and_save(pipeline, batches):
        for _ in range(4):
            pipeline.progress(batches)
        save_checkpoint(folder, pipeline)

    expected, load = run(always_wrap, train_and_save, 0), lambda p, _: load_checkpoint(folder, p)
    assert_identical(run(always_wrap, load, 5), expected)
    assert_close(run(None, load, 5), expected)


@pytest.mark.slow
def test_checkpoints_load_under_fsdp_and_under_ddp(two_ranks, tmp_path):
    two_ranks.run(_checkpoints, tmp_path)


class Awkward(sharded.Model):
    def __init__(self):
        super().__init__("sum", sharded.one_call, sharded.KEYS)
        self.attention = nn.MultiheadAttention(sharded.DIM, 2)
        self.tied = nn.ModuleList(nn.Linear(sharded.DIM, sharded.DIM, bias=False) for _ in "ab")
        self.tied[1].weight = self.tied[0].weight

    def forward(self, batch):
        hidden = self.first(batch.ids)["a"] * 1
        hidden = self.tied[1](self.tied[0](self.attention(hidden, hidden, hidden)[0]))
        return self.dense(hidden).square().mean(), None


def _awkward():
    def run(policy):
        torch.manual_seed(0)
        model = shard(Awkward(), "cpu", sharding="table_wise", wrap_policy=policy)
        with PIPELINES["sparse_dist"](model, make_optimizer(model, lr=0.1), "cpu") as pipeline:
            drain(pipeline, sharded.make_batches(3))
        return whole(model)

    assert_close(run(always_wrap), run(None))


def test_tied_weights_and_attention(two_ranks):
    two_ranks.run(_awkward)


def test_what_is_no_policy_is_refused():
    with pytest.raises(TypeError, match="wrap_policy must be"):
        shard(nn.Linear(1, 1), "cpu", wrap_policy=nn.Linear)
    with pytest.raises(ValueError, match="Pass classes"):
        wrap_by_class("Linear")

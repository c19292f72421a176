"""`freeze=` keeps parameters and tables as they are, with all that an optimizer knows of them."""

import math
from unittest import mock

import pytest
import torch

from embedline.models import accelerate, make_optimizer, shard
from tests.support import dense, sharded, tables
from tests.support.loops import (
    FAMILY,
    PIPELINES,
    assert_different,
    assert_identical,
    drain,
    snapshot,
)
from tests.support.toy import build as build_toy


def _equals_torch(name, accumulate):
    size, rank = torch.distributed.get_world_size(), torch.distributed.get_rank()
    everyone = [tables.make_batches(6 * accumulate, seed=each) for each in range(size)]
    twin, optimizer = dense.in_torch()
    for step in range(6):
        twin.top.requires_grad_(step >= 2)
        twin.embeddings.weights["b"].requires_grad_(step >= 4)
        optimizer.zero_grad()
        window = [b for of_rank in everyone for b in of_rank[step * accumulate :][:accumulate]]
        twin(tables.joined(window))[0].backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.1 if accumulate > 1 else math.inf)
        optimizer.step()
    model, optimizer = dense.ours()
    options = {"accumulate": accumulate, "clip_norm": 0.1} if accumulate > 1 else {}
    options |= {"start_batch": 900} if name == "semi_sync" else {}
    freeze = {"top": 2, "top.0.bias": 1, "*.b.weight": 4}
    with FAMILY[name](model, optimizer, "cpu", freeze=freeze, **options) as pipeline:
        drain(pipeline, everyone[rank])
    dense.assert_same_weights(model, twin, 1e-6)


@pytest.mark.pairwise
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("name", FAMILY)
def test_equals_switching_requires_grad_in_one_process(ranks, name, accumulate):
    ranks.run(_equals_torch, name, accumulate)


def check_thaws(name, model, optimizer, batches, freeze, parts):
    """`parts` maps a piece of a name to the steps for which it must stay."""

    def of(part):
        fused = getattr(model, "fused_optimizer", None)
        state = {
            **model.state_dict(),
            **{f"{k} state": v for k, v in (fused.state_dict()["state"] if fused else {}).items()},
        }
        return snapshot({key: value for key, value in state.items() if part in key})

    first, batches = {part: of(part) for part in parts}, iter(batches)
    with FAMILY[name](model, optimizer, "cpu", freeze=freeze) as pipeline:
        for step in range(1, 6):
            pipeline.progress(batches)
            for part, steps in parts.items():
                if step <= steps:
                    assert_identical(of(part), first[part])
                elif any(
                    len(value) if isinstance(value, list) else True
                    for value in first[part].values()
                ):
                    assert_different(of(part), first[part])


def _own_tables(name, folder):
    placed = tables.placed(("disk", "cached", "device"), folder, optimizer="adam")
    model, _ = tables.build(placed, "adam", wrap=lambda model: shard(model, "cpu"))
    optimizer = make_optimizer(model, torch.optim.AdamW, lr=0.1, weight_decay=0.5)
    freeze = {"embeddings.a": 2, "embeddings.b.*": 3, "head": 3, "bottom.*.weight": math.inf}
    parts = {"embeddings.a.": 2, "embeddings.b.": 3, "embeddings.c.": 0, "head": 3}
    parts |= {"bottom.0.weight": 9, "bottom.0.bias": 0}
    check_thaws(name, model, optimizer, tables.make_batches(size=16), freeze, parts)
    assert optimizer.state[model.module.head.weight]["step"] == 2
    model.module.embeddings.close()


@pytest.mark.parametrize("name", FAMILY)
def test_momentum_and_weight_decay_wait_too(ranks, name, tmp_path):
    ranks.run(_own_tables, name, tmp_path)


def _torchrec(name, kind, sharding, accelerated):
    model, optimizer = sharded.build(
        kind, (sharding, sharding), lambda m, b: [m.first(b.ids), m.first(b.more)]
    )
    model = accelerate(model) if accelerated else model
    freeze = {"first.*.a.weight": 2, "first.*.b.weight": 4}
    bags = "embeddings" if kind == "sequence" else "embedding_bags"
    parts = {f"first.{bags}.a.": 2, f"first.{bags}.b.": 4, "dense": 0}
    check_thaws(name, model, optimizer, sharded.make_batches(), freeze, parts)


@pytest.mark.parametrize(
    ("kind", "sharding", "accelerated"),
    [
        ("sum", "last_rank", False),
        ("sum", "column_wise", True),
        ("sequence", "row_wise", False),
        ("sum", "data_parallel", False),
    ],
)
@pytest.mark.parametrize("name", PIPELINES)
def test_one_of_torchrecs_tables_in_a_kernel_of_two(two_ranks, name, kind, sharding, accelerated):
    two_ranks.run(_torchrec, name, kind, sharding, accelerated)


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(ValueError, match=r"'botom' matches no parameter.*bottom\.0\.bias"):
        PIPELINES["base"](*dense.ours(), "cpu", freeze={"botom": 1})
    with pytest.raises(ValueError, match="'table' matches no parameter"):
        PIPELINES["base"](*build_toy(), "cpu", freeze={"table": 1})


@pytest.mark.parametrize("name", PIPELINES)
def test_no_step_walks_the_model_and_nothing_is_left_after_the_last_thaw(name):
    model, optimizer = dense.ours()
    batches, seen = iter(tables.make_batches()), []
    whole = optimizer.param_groups[0]["params"]
    optimizer.register_step_pre_hook(
        lambda o, *_: seen.append(o.param_groups[0]["params"] is whole)
    )
    with PIPELINES[name](model, optimizer, "cpu", freeze={"top": 3, "embeddings": 2}) as pipeline:
        pipeline.progress(batches)
        with (
            mock.patch.object(torch.nn.Module, "named_modules", side_effect=AssertionError),
            mock.patch.object(torch.nn.Module, "named_children", side_effect=AssertionError),
        ):
            for _ in range(4):
                pipeline.progress(batches)
        assert not pipeline._step.tables.is_engaged
    assert seen == [False] * 3 + [True] * 2

"""Accumulating, scaling, clipping, scheduling and skipping, against torch's own tools."""

import dataclasses
import logging
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist

from embedline.models import Batch, accelerate
from embedline.pipelines import PipelineError
from tests.support import dense, sharded, tables, toy
from tests.support.loops import (
    FAMILY,
    PIPELINES,
    assert_close,
    assert_different,
    assert_identical,
    drain,
    events,
    outcome,
    plain_loop,
    snapshot,
)


def exact(name, *arguments, **options):
    """SemiSync before its start_batch equals a plain loop too."""
    return FAMILY[name](
        *arguments, "cpu", **{"start_batch": 900} if name == "semi_sync" else {}, **options
    )


def by_rank(count=7, last=6):
    size = dist.get_world_size() if dist.is_initialized() else 1
    everyone = [
        [*tables.make_batches(count - 1, seed=r), *tables.make_batches(1, seed=9 + r, size=last)]
        for r in range(size)
    ]
    mine = everyone[dist.get_rank() if size > 1 else 0]
    return mine, [tables.joined(step) for step in zip(*everyone, strict=True)]


def windows(batches, size):
    return [batches[at : at + size] for at in range(0, len(batches), size)]


def _accumulates(name, count, folder):
    mine, whole = by_rank(count, last=2)
    twin, optimizer = dense.in_torch()
    plain_loop(twin, optimizer, [tables.joined(window) for window in windows(whole, 3)] * 2)
    model, optimizer = dense.ours(("disk", "cached", "device"), folder)
    with FAMILY[name](model, optimizer, "cpu", accumulate=3) as pipeline:
        assert len(drain(pipeline, mine)) == count
        batches = iter(mine)
        for _ in mine:  # the short last window needs no StopIteration
            pipeline.progress(batches)
        assert pipeline.status().steps == 2 * math.ceil(count / 3)
    dense.assert_same_weights(model, twin)
    return snapshot(dict(model.named_parameters()))


@pytest.mark.pairwise
@pytest.mark.parametrize("count", [7, 8])
@pytest.mark.parametrize("name", FAMILY)
def test_accumulating_equals_one_large_batch(ranks, name, count, tmp_path):
    replicas = ranks.run(_accumulates, name, count, tmp_path)
    assert_identical(replicas[0], replicas[-1])


def _accumulates_on_torchrec(name, shardings):
    def build():
        model, optimizer = sharded.build(shardings=shardings)
        return accelerate(model), optimizer

    def joined(window):
        parts = [Batch(batch.labels, batch.ids, batch.labels) for batch in window]
        both = tables.joined(parts).sparse_features
        ids = type(window[0].ids)(both.keys(), both.values(), lengths=both.lengths())
        return sharded.Batch(0, ids, None, torch.cat([batch.labels for batch in window]))

    model, optimizer = build()
    plain_loop(model, optimizer, [joined(window) for window in windows(sharded.make_batches(8), 3)])
    expected = outcome([], model, optimizer)
    model, optimizer = build()
    with PIPELINES[name](model, optimizer, "cpu", accumulate=3) as pipeline:
        drain(pipeline, sharded.make_batches(8))
    assert_close(outcome([], model, optimizer), expected)


@pytest.mark.parametrize(
    "shardings", [("table_wise", "row_wise"), ("column_wise", "data_parallel")], ids=str
)
@pytest.mark.parametrize("name", PIPELINES)
def test_accumulating_losses_by_row_on_accelerated_tables(two_ranks, name, shardings):
    two_ranks.run(_accumulates_on_torchrec, name, shardings)


def _window_ends_in_a_failure(name):
    mine, whole = by_rank(5)
    twin, optimizer = dense.in_torch()
    plain_loop(twin, optimizer, [tables.joined(window) for window in windows(whole, 3)])
    model, optimizer = dense.ours()
    with FAMILY[name](model, optimizer, "cpu", accumulate=3) as pipeline:
        assert "yielded None" in events(pipeline, [*mine, None])[-1]
    dense.assert_same_weights(model, twin)


@pytest.mark.parametrize("name", PIPELINES)
def test_a_window_that_is_open_at_the_end_is_averaged_and_applied(ranks, name):
    ranks.run(_window_ends_in_a_failure, name)


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (lambda losses: losses.sum(), {"loss_reduction": "sum"}),
        (lambda losses: losses, {}),
        (lambda losses: torch.stack([losses.mean(), losses.square().mean()]), {}),
        (lambda losses: losses.mean(), {"count_rows": lambda batch: len(batch[0])}),
    ],
)
def test_each_kind_of_loss_gets_its_weight(loss, options):
    def run(batches, **options):
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 1)
        forward = lambda batch: (loss(model(batch[0]).squeeze(1).square()), None)  # noqa: E731
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with PIPELINES["base"](model, optimizer, "cpu", forward, **options) as pipeline:
            drain(pipeline, batches)
        return model.state_dict()

    rows = torch.randn(10, 3, generator=torch.Generator().manual_seed(1))
    assert_close(run([[part] for part in rows.split(4)], accumulate=3, **options), run([[rows]]))
    if "count_rows" in options:
        with pytest.raises(PipelineError, match="count_rows"):
            run([[rows, torch.ones(5)]], accumulate=3)


def _clips_and_schedules(name, accumulate):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)

    mine, whole = by_rank()
    (twin, optimizer), norms = dense.in_torch(), []
    scheduler = schedule(optimizer)
    for window in windows(whole, accumulate):
        optimizer.zero_grad()
        twin(tables.joined(window))[0].backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.02)))
        optimizer.step()
        scheduler.step()
    assert min(norms) > 0.02
    model, optimizer = dense.ours()
    options = {"accumulate": accumulate, "clip_norm": 0.02, "scheduler": schedule(optimizer)}
    with exact(name, model, optimizer, **options) as pipeline:
        drain(pipeline, mine)
        assert pipeline.status().grad_norm == pytest.approx(norms[-1], rel=1e-5)
    dense.assert_same_weights(model, twin, 1e-6)


@pytest.mark.pairwise
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("name", FAMILY)
def test_clipping_and_scheduling_cover_the_tables(ranks, name, accumulate):
    ranks.run(_clips_and_schedules, name, accumulate)


def stale_loop(twin, batches, update):
    """Each batch sees the embeddings from before the last update."""
    look_up, ahead = twin.embeddings.forward, None
    for at, batch in enumerate(batches):
        twin.zero_grad()
        mine = look_up(batch.sparse_features) if ahead is None else ahead
        ahead = look_up(batches[(at + 1) % len(batches)].sparse_features)
        twin.embeddings.forward = lambda ids, mine=mine: mine
        twin(batch)[0].backward()
        update()


@pytest.mark.parametrize("clip_norm", [None, 0.02])
def test_stale_lookups_get_the_rate_and_the_clipping_of_their_own_step(clip_norm):
    def update():
        torch.nn.utils.clip_grad_norm_(twin.parameters(), clip_norm or math.inf)
        optimizer.step()
        scheduler.step()

    twin, optimizer = dense.in_torch()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    stale_loop(twin, tables.make_batches(), update)
    model, optimizer = dense.ours()
    options = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)}
    with PIPELINES["semi_sync"](
        model, optimizer, "cpu", clip_norm=clip_norm, **options
    ) as pipeline:
        drain(pipeline, tables.make_batches())
    dense.assert_same_weights(model, twin, 1e-6)


def _scales(name):
    def scaler():
        return torch.amp.GradScaler(
            "cpu", init_scale=2.0**24, backoff_factor=1 / 16, growth_interval=3
        )

    mine, _ = by_rank(9)
    twin, optimizer = dense.in_torch()
    twin, theirs = torch.nn.parallel.DistributedDataParallel(twin), scaler()
    for batch in mine:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = twin(batch)[0]
        theirs.scale(loss).backward()
        theirs.step(optimizer)
        theirs.update()
    (model, optimizer), ours = dense.ours(), scaler()
    with exact(name, model, optimizer, autocast=torch.float16, grad_scaler=ours) as pipeline:
        assert drain(pipeline, mine)[0].logits.dtype == torch.float16
        assert 0 < pipeline.status().skipped == 9 - pipeline.status().steps < 6
    assert ours.state_dict() == theirs.state_dict()
    dense.assert_same_weights(model, twin.module)


@pytest.mark.parametrize("name", FAMILY)
def test_loss_scaling_skips_overflows_and_never_reaches_the_tables(ranks, name):
    ranks.run(_scales, name)


def spoiled(batches, *numbers):
    if dist.get_rank() < dist.get_world_size() - 1:
        return batches
    return [
        dataclasses.replace(batch, labels=batch.labels * math.nan) if at in numbers else batch
        for at, batch in enumerate(batches)
    ]


def _non_finite(name, action, shardings):
    model, optimizer = sharded.build(shardings=shardings)
    good = [batch for batch in sharded.make_batches() if batch.number not in (0, 3)]
    plain_loop(model, optimizer, good)
    expected = outcome([], model, optimizer)
    model, optimizer = sharded.build(shardings=shardings)
    with exact(name, model, optimizer, non_finite=action) as pipeline:
        happened = events(pipeline, spoiled(sharded.make_batches(), 0, 3))
        assert (pipeline.status().steps, pipeline.status().skipped) == (4, 2)
    assert_identical(outcome([], model, optimizer), expected)
    return [event for event in happened if isinstance(event, str)]


@pytest.mark.parametrize(("action", "sharding"), [("skip", "data_parallel"), ("raise", "row_wise")])
@pytest.mark.parametrize("name", FAMILY)
def test_a_non_finite_loss_on_one_rank_reaches_no_weight(two_ranks, name, action, sharding):
    for errors in two_ranks.run(_non_finite, name, action, ("table_wise", sharding)):
        assert len(errors) == 2 * (action == "raise")
        assert all("is not finite on rank 1" in error for error in errors)


def _non_finite_in_a_window(name):
    mine, whole = by_rank(9)
    twin, optimizer = dense.in_torch()
    plain_loop(twin, optimizer, [tables.joined(whole[6:])])
    model, optimizer = dense.ours()
    with FAMILY[name](model, optimizer, "cpu", accumulate=3, non_finite="skip") as pipeline:
        drain(pipeline, spoiled(mine, 0, 4))
    dense.assert_same_weights(model, twin)


@pytest.mark.parametrize("name", PIPELINES)
def test_a_non_finite_loss_skips_its_whole_window(ranks, name):
    ranks.run(_non_finite_in_a_window, name)


def test_semi_sync_skips_a_non_finite_loss_while_it_is_stale():
    batches = toy.make_batches()
    batches[3]["dense"] *= math.nan
    model, optimizer = toy.build()
    with PIPELINES["semi_sync"](model, optimizer, "cpu", non_finite="skip") as pipeline:
        drain(pipeline, batches)
    assert all(value.isfinite().all() for value in model.state_dict().values())


def test_a_non_finite_gradient_is_not_clipped_into_the_weights():
    model, optimizer = dense.ours()
    before = snapshot(dict(model.state_dict()))
    model.head.weight.register_hook(lambda grad: grad * math.inf)
    with exact("sparse_dist", model, optimizer, clip_norm=1) as pipeline:
        assert all(
            "gradient of step 0 is not finite" in e
            for e in events(pipeline, tables.make_batches(2))
        )
    assert_identical(snapshot(dict(model.state_dict())), before)


def _refuses(name, option):
    model, optimizer = sharded.build(shardings=("last_rank", "last_rank"))
    value = {"accumulate": 2, "clip_norm": 1.0, "grad_scaler": torch.amp.GradScaler("cpu")}[option]
    batches = iter(sharded.make_batches())
    with PIPELINES[name](model, optimizer, "cpu", **{option: value}) as pipeline:
        with pytest.raises(
            PipelineError, match=f"{option} .*fbgemm updates table a of first.*accelerate"
        ):
            pipeline.progress(batches)
        accelerate(model)
        assert len(drain(pipeline, batches)) == 6


@pytest.mark.parametrize("option", ["accumulate", "clip_norm", "grad_scaler"])
@pytest.mark.parametrize("name", ["base", "semi_sync"])
def test_what_fbgemm_makes_impossible_is_refused_on_every_rank(two_ranks, name, option):
    two_ranks.run(_refuses, name, option)


def _dense_only(name):
    model, optimizer = sharded.build()
    for window in windows(sharded.make_batches(), 2):
        optimizer.zero_grad()
        for batch in window:
            model(batch)[0].sum().backward()
        torch.nn.utils.clip_grad_norm_(model.module.dense.parameters(), 0.5)
        optimizer.step()
    expected = outcome([], model, optimizer)
    model, optimizer = sharded.build()
    with exact(name, model, optimizer, accumulate=2, clip_norm=0.5, dense_only=True) as pipeline:
        drain(pipeline, sharded.make_batches())
    assert_close(outcome([], model, optimizer), expected)


@pytest.mark.parametrize("name", PIPELINES)
def test_dense_only_leaves_the_tables_to_each_backward(two_ranks, name):
    two_ranks.run(_dense_only, name)


def _schedules_fbgemm(name):
    schedule = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    model, optimizer = sharded.build()
    plain_loop(model, optimizer, sharded.make_batches(), after_step=schedule(optimizer).step)
    expected = outcome([], model, optimizer)
    model, optimizer = sharded.build()
    with FAMILY[name](model, optimizer, "cpu", scheduler=schedule(optimizer)) as pipeline:
        if name == "semi_sync":
            with pytest.raises(PipelineError, match="rate one step late"):
                drain(pipeline, sharded.make_batches())
            return
        drain(pipeline, sharded.make_batches())
    assert_identical(outcome([], model, optimizer), expected)


@pytest.mark.parametrize("name", FAMILY)
def test_a_scheduler_reaches_fbgemms_tables_on_time_or_is_refused(two_ranks, name):
    two_ranks.run(_schedules_fbgemm, name)


def test_a_scheduler_that_misses_the_tables_is_refused():
    model, _ = dense.ours()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with exact("base", model, optimizer, scheduler=scheduler) as pipeline:
        with pytest.raises(PipelineError, match=r"rate of embeddings.*make_optimizer"):
            drain(pipeline, tables.make_batches())


def test_a_custom_table_cannot_be_held():
    with exact("base", *toy.build(), accumulate=2) as pipeline:
        with pytest.raises(PipelineError, match=r"table updates its own table.*dense_only"):
            drain(pipeline, toy.make_batches())


@pytest.mark.parametrize("other", ["base", "sparse_dist"])
@pytest.mark.parametrize("name", ["base", "semi_sync"])
def test_another_pipeline_or_a_plain_loop_gets_the_tables_back(name, other, caplog):
    def weights():
        return snapshot(dict(model.embeddings.state_dict()))

    model, optimizer = dense.ours()
    with PIPELINES[name](model, optimizer, "cpu", accumulate=4) as holding:
        before = weights()
        holding.progress(iter(tables.make_batches()))
        assert_identical(weights(), before)
        with PIPELINES[other](model, optimizer, "cpu") as pipeline:
            drain(pipeline, tables.make_batches(1))
        assert_different(after := weights(), before)
        holding.progress(iter(tables.make_batches()))
        assert_identical(weights(), after)
    assert caplog.record_tuples[-1][:2] == ("embedline.pipelines", logging.WARNING)
    assert "last 2 batches were not applied" in caplog.text
    plain_loop(model, optimizer, tables.make_batches(1))
    assert_different(weights(), after)


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate": 0}, {"accumulate": 2.0}, {"clip_norm": 0}, {"clip_norm": math.nan},
        {"autocast": True}, {"grad_scaler": 128}, {"scheduler": 0.1}, {"non_finite": True},
        {"uneven": "drop"}, {"timeout": -1}, {"loader": []}, {"transform": "hash"},
        {"inputs": {"table": "ids"}}, {"inputs": {"tabel": len}}, {"freeze": ["dense"]},
        {"freeze": {"dense": -1}}, {"loss_reduction": "none"}, {"dense_only": "yes"},
    ],
    ids=str,
)  # fmt: skip
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}"):
        PIPELINES["sparse_dist"](*toy.build(), "cpu", **options)


def test_a_misspelt_option_gets_the_nearest():
    with pytest.raises(TypeError, match="Did you mean clip_norm"):
        PIPELINES["base"](*toy.build(), "cpu", clip_grad_norm=1)


def test_losses_that_change_their_kind_are_refused():
    model = torch.nn.Linear(1, 1)
    forward = lambda rows: (model(rows)[rows > 0], None)  # noqa: E731
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with PIPELINES["base"](model, optimizer, "cpu", forward, accumulate=2) as pipeline:
        with pytest.raises(PipelineError, match="loss_reduction="):
            drain(pipeline, [torch.ones(4, 1), torch.eye(4, 1)])


def _rows_weigh_alike(name, sizes):
    everyone = [
        [tables.make_batches(1, 9 * rank + at, size)[0] for at, size in enumerate(own)]
        for rank, own in enumerate(sizes)
    ]
    steps = [tables.joined(step) for step in zip(*everyone, strict=True)]
    twin, optimizer = dense.in_torch()
    plain_loop(twin, optimizer, [tables.joined(window) for window in windows(steps, 2)])
    model, optimizer = dense.ours()
    with FAMILY[name](model, optimizer, "cpu", accumulate=2) as pipeline:
        drain(pipeline, everyone[dist.get_rank()])
    dense.assert_same_weights(model, twin)


@pytest.mark.parametrize("name", ["base", "semi_sync"])
@pytest.mark.parametrize("sizes", [[[2, 40], [40, 2]], [[9, 3, 2, 8, 5], [4, 11, 30, 6, 2]]])
def test_every_row_of_a_window_weighs_alike_on_any_rank(two_ranks, name, sizes):
    two_ranks.run(_rows_weigh_alike, name, sizes)

"""`micro_batches`, against the unsplit plain loop."""

import dataclasses
import itertools
import logging
import threading
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchrec
from torch import nn

from embedline.common.threads import on_worker_thread
from embedline.models import (
    EmbeddingTables,
    KeyedIds,
    TableOptimizer,
    accelerate,
    always_wrap,
    make_optimizer,
    shard,
)
from embedline.pipelines import EvalPipelineSparseDist, PipelineError
from embedline.pipelines.microbatch import splitting
from examples import custom_module
from tests.support import dense, sharded, tables, toy
from tests.support.fake_cuda import FakeCuda
from tests.support.loops import (
    FAMILY,
    assert_close,
    assert_identical,
    drain,
    events,
    outcome,
    plain_loop,
)

DRIVING = ["sparse_dist", "prefetch", "lite", "fused"]


def runs(pipeline, stage):
    return sum(each.runs for each in pipeline.stats().stages if each.name == stage)


def check(build, batches, name="sparse_dist", parts=3, splits=None, **options):
    """Every step but the first is split, unless `splits` says how many are."""
    model, optimizer = build()
    expected = outcome(plain_loop(model, optimizer, batches()), model, optimizer)
    model, optimizer = build()
    with FAMILY[name](model, optimizer, "cpu", micro_batches=parts, **options) as pipeline:
        outputs = drain(pipeline, batches())
        assert_close(outcome(outputs, model, optimizer), expected)
        assert runs(pipeline, "update_tables") == (len(outputs) - 1 if splits is None else splits)
    return pipeline


def own_batches(sizes=(7, 6, 9, 8, 7)):
    rank = dist.get_rank() if dist.is_initialized() else 0
    return [tables.make_batches(1, 9 * rank + at, size + rank)[0] for at, size in enumerate(sizes)]


def build_own(optimizer="rowwise_adagrad", placement="device", folders=None, **sharding):
    folder = folders and next(folders)
    wrap = partial(shard, device="cpu", **sharding) if dist.is_initialized() else lambda m: m
    return tables.build(tables.placed(placement, folder, 150, optimizer), optimizer, wrap)


def _own_tables(name, optimizer, folder):
    folders = iter([folder / "plain", folder / "split"])
    check(partial(build_own, optimizer, ("disk", "cached", "device"), folders), own_batches, name)


@pytest.mark.parametrize(
    ("name", "optimizer"), list(zip(itertools.cycle(DRIVING), tables.OPTIMIZERS))
)
def test_our_tables_equal_the_unsplit_step(ranks, name, optimizer, tmp_path):
    ranks.run(_own_tables, name, optimizer, tmp_path)


def twice(model, batch):
    return [model.first(batch.ids), model.second(batch.more), model.first(batch.more)]


def _torchrec(kind, shardings, accelerated):
    def build():
        model, optimizer = sharded.build(kind, shardings, twice)
        return accelerate(model) if accelerated else model, optimizer

    check(build, partial(sharded.make_batches, 4, kind == "weighted"))


@pytest.mark.parametrize(
    ("kind", "shardings", "accelerated"),
    [
        ("sum", ("table_wise", "table_wise"), False),
        ("sum", ("table_wise", "row_wise"), True),
        ("mean", ("column_wise", "row_wise"), False),
        ("weighted", ("last_rank", "data_parallel"), False),
        ("sequence", ("table_wise", "row_wise"), False),
    ],
)
def test_torchrec_tables_are_updated_once(ranks, kind, shardings, accelerated):
    ranks.run(_torchrec, kind, shardings, accelerated)


def _fsdp_with_short_batches():
    """The ranks must agree on fewer parts: rank 0 has 5 rows, then 3."""
    batches = partial(own_batches, (6, 5, 3, 8))
    check(partial(build_own, wrap_policy=always_wrap), batches, splits=2)


def test_short_batches_get_fewer_parts_on_all_ranks(two_ranks):
    two_ranks.run(_fsdp_with_short_batches)


def _with_other_options():
    def run(parts):
        model, optimizer = dense.ours()
        options = {
            "accumulate": 2, "clip_norm": 0.3, "uneven": "pad", "non_finite": "skip",
            "freeze": {"*.a.weight": 1}, "grad_scaler": torch.amp.GradScaler("cpu"),
            "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        }  # fmt: skip
        batches = own_batches((7, 6, 9, 8, 7, 6, 6, 7)[: 8 - dist.get_rank()])
        batches[2].dense_features[4] = torch.nan if dist.get_rank() else 0
        with FAMILY["sparse_dist"](model, optimizer, "cpu", micro_batches=parts, **options) as p:
            drain(p, batches)
            assert p.status().skipped == 1
            return outcome([], model, optimizer)

    assert_close(run(3), run(1))


def test_works_with_the_other_options_of_the_step(two_ranks):
    two_ranks.run(_with_other_options)


def _overlaps():
    """The first part's forward and the last part's exchange wait for each other."""
    model, optimizer = build_own()
    embeddings, meeting, parts = model.module.embeddings, threading.Barrier(2, timeout=20), []
    send = embeddings.output_dist_part

    def send_and_meet(*arguments):
        assert on_worker_thread()
        if take_turn("sent") == 3:
            meeting.wait()
        return send(*arguments)

    def meet_in_forward(*_):
        if take_turn("forward") == 2:
            meeting.wait()

    def take_turn(name):
        parts.append(name)
        return parts.count(name)

    embeddings.output_dist_part = send_and_meet
    model.module.top.register_forward_hook(meet_in_forward)
    with FAMILY["sparse_dist"](
        model, optimizer, "cpu", micro_batches=3, check_split=False, loss_reduction="mean"
    ) as pipeline:
        drain(pipeline, own_batches((6, 6)))
    assert (parts.count("sent"), parts.count("forward")) == (3, 4)


def test_an_exchange_runs_beside_another_part(two_ranks):
    two_ranks.run(_overlaps)


@pytest.mark.parametrize("name", DRIVING)
def test_streams_are_ordered(name):
    with FakeCuda().installed() as cuda:
        model, optimizer = toy.build()
        with FAMILY[name](model, optimizer, "cpu", micro_batches=2) as pipeline:
            drain(pipeline, map(toy.make_batch, range(5)))
    assert cuda.violations == [] and runs(pipeline, "send_embeddings") == 8


def _custom_module():
    def build():
        torch.manual_seed(0)
        model = custom_module.Model()
        return model, torch.optim.SGD(model.parameters(), lr=0.5)

    check(build, lambda: list(custom_module.make_batches(4)))


def test_the_example_module_splits(ranks):
    ranks.run(_custom_module)


def late(model, batch):
    results = [model.first(batch.ids)] if batch.number != 5 else []
    return [*results, model.second(batch.more)] if batch.number >= 2 else results


def _late_and_skipped_calls():
    """Batches 2 to 4 run whole: the new call is noticed, watched, and then sent ahead."""
    check(partial(sharded.build, embed=late), partial(sharded.make_batches, 8), splits=4)


def test_a_late_call_runs_the_batch_whole(ranks):
    ranks.run(_late_and_skipped_calls)


class Branching(nn.Module):
    """Only rows with a flag use one of the tables and one of the layers."""

    def __init__(self):
        super().__init__()
        self.usual, self.rare = (
            EmbeddingTables(tables.placed("device"), TableOptimizer("adam", 0.1)) for _ in range(2)
        )
        self.always, self.seldom = nn.Linear(2, 1), nn.Linear(2, 1)

    def forward(self, batch):
        ids, values = batch.sparse_features, batch.dense_features
        scores = self.usual(ids)["a"].sum(1) + self.always(values)[:, 0]
        rare, flags = self.rare(ids)["a"].sum(1), values[:, 0] == 9
        if flags.any():
            scores = scores + self.seldom(values)[:, 0] * flags
            scores = scores + rare * flags if values[0, 1] != 9 else scores
        return (scores - 1).square().mean(), None


def _parts_that_take_other_branches():
    def build():
        torch.manual_seed(0)
        model = shard(Branching(), "cpu")
        return model, make_optimizer(model, lr=0.01)

    def batches():
        made = own_batches((9, 9, 9, 9, 9))
        for batch in made:
            batch.dense_features[3 * dist.get_rank(), 0] = 9
        made[3].dense_features[:, 1] = 9  # no row uses the rare table, so Adam must not move it
        return made

    check(build, batches)


def test_parts_may_take_other_branches_on_each_rank(ranks):
    ranks.run(_parts_that_take_other_branches)


def test_a_batch_changed_in_place_is_not_run_again():
    def embed(model, batch):
        batch["dense"].mul_(0.5)
        return model.table(batch["ids"]) + (
            model.table(batch["more"]) if batch["number"] > 1 else 0
        )

    with FAMILY["sparse_dist"](*toy.build(embed), "cpu", micro_batches=2) as pipeline:
        with pytest.raises(PipelineError, match="changed its first rows in place"):
            drain(pipeline, toy.make_batches())
        assert pipeline.status().steps == 2


def by_flag(model, batch):
    return [model.first(batch.more if (batch.number, dist.get_rank()) == (2, 0) else batch.ids)]


def _changing_input():
    check(partial(sharded.build, embed=by_flag), sharded.make_batches, splits=4, dynamic=True)


def test_the_ranks_vote_on_a_changing_input(two_ranks):
    two_ranks.run(_changing_input)


def test_a_named_input_is_split():
    def embed(model, batch):
        return model.table(batch["ids"] + 0)

    check(partial(toy.build, embed), toy.make_batches, inputs={"table": lambda b: b["ids"] + 0})


def test_says_why_it_has_no_effect(caplog):
    with caplog.at_level(logging.WARNING):
        build = partial(toy.build, lambda model, batch: model.table(batch["ids"] + 0))
        pipeline = check(build, toy.make_batches, splits=0)
    assert caplog.text.count("micro_batches has no effect: table (call 1): argument 0") == 1
    assert "no batch is split" in pipeline.explain().lanes["exchange"]


def _feature_processors():
    build = partial(sharded.build_processed, "table_wise")
    assert "in parts" in check(build, sharded.make_batches, splits=0).explain().lanes["exchange"]


def test_feature_processors_keep_the_batch_whole(two_ranks):
    two_ranks.run(_feature_processors)


@pytest.mark.parametrize("fault", ["another call", "an exception", "Ctrl-C"])
def test_a_failed_part_leaves_no_trace(fault):
    def embed(model, batch):
        is_due = batch["number"] == 2 and torch.equal(batch["dense"], middle)
        if is_due and fault != "another call":
            raise ValueError if fault == "an exception" else KeyboardInterrupt
        return model.table(batch["more" if is_due else "ids"])

    batches = toy.make_batches(5)
    middle = batches[2]["dense"][2:5]
    model, optimizer = toy.build()
    plain_loop(model, optimizer, batches[:2] + batches[3:])
    expected = outcome([], model, optimizer)
    model, optimizer = toy.build(embed)
    with FAMILY["sparse_dist"](model, optimizer, "cpu", micro_batches=3) as pipeline:
        iterator = iter(batches)
        for _ in range(2):
            pipeline.progress(iterator)
        with pytest.raises((PipelineError, ValueError, KeyboardInterrupt)) as failure:
            pipeline.progress(iterator)
        assert fault != "another call" or "micro-batch 2 calls table" in str(failure.value)
        assert len(drain(pipeline, iterator)) == 2
    assert_close(outcome([], model, optimizer), expected)


def _one_rank_cannot_split():
    model, optimizer = build_own()
    batches = own_batches()
    batches[2].extra = torch.zeros(99 if dist.get_rank() else 9)
    batches[2].to = lambda **_: batches[2]
    with FAMILY["sparse_dist"](model, optimizer, "cpu", micro_batches=2) as pipeline:
        return [each if isinstance(each, str) else "" for each in events(pipeline, batches)]


def test_a_batch_that_cannot_be_split_fails_on_all_ranks(two_ranks):
    first, second = two_ranks.run(_one_rank_cannot_split)
    assert list(map(bool, first)) == list(map(bool, second)) == [False, False, True, False, False]
    assert "failed on rank 1" in first[2] and "cannot split batch.extra: it has 99" in second[2]


class Regression(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.linear, self.finish = nn.Linear(4, 1), finish

    def forward(self, batch):
        return self.finish((self.linear(batch["dense"]).squeeze(1) - 1).square(), batch)


def regression(finish):
    torch.manual_seed(0)
    model = Regression(finish)
    return model, torch.optim.SGD(model.parameters(), lr=0.02)


def two_losses(errors, batch):
    losses = torch.stack([errors.mean(), errors.sqrt().mean()])
    return losses, {"second": losses[1].detach(), "total": losses.sum().item(), "all": losses}


@pytest.mark.parametrize(
    ("finish", "options"),
    [
        (lambda e, batch: (e.mean(), (e.mean().detach(), batch, None, e.detach().numpy())), {}),
        (lambda e, batch: (e, [e.detach(), e.mean().detach(), e.detach().tolist(), 0.5]), {}),
        (lambda e, batch: (e.sum(), e.sum().item()), {"loss_reduction": "sum"}),
        (lambda e, batch: (e / len(e), (e / len(e)).sum().item()), {"loss_reduction": "mean"}),
        (two_losses, {}),
        (lambda e, batch: (e.sum() / len(e), [len(e), {"n": len(e) * 1.0, "k": 2}, e.shape]), {}),
        (lambda e, batch: (e[None].mean(-1).sum() * 2, batch["number"]), {}),
        (lambda e, batch: (e, e.detach().max()), {"join_outputs": max}),
    ],
)
def test_outputs_are_those_of_the_whole_batch(finish, options):
    check(partial(regression, finish), toy.make_batches, "base", **options)


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda e, batch: (e, {"worst": e.max()}), r"cannot join output\['worst'\].*join_outputs"),
        (lambda e, batch: (e, len(e) * 2), "cannot join output:"),
        (lambda e, batch: (e, e.detach().mean().repeat(2)), "cannot join output:"),
    ],
)
def test_an_output_that_cannot_be_joined_is_refused(finish, message):
    model, optimizer = regression(finish)
    with FAMILY["base"](model, optimizer, "cpu", micro_batches=4) as pipeline:
        with pytest.raises(PipelineError, match=message):
            drain(pipeline, toy.make_batches())
        assert pipeline.status().steps <= 1


def test_split_batch_takes_the_place_of_the_built_in_split():
    def batches():
        return [{**batch, "class_weights": torch.ones(5)} for batch in toy.make_batches()]

    def rows(batch, start, stop):
        return {**batch, **{key: batch[key][start:stop] for key in ("ids", "dense")}}

    check(toy.build, batches, split_batch=rows)


@pytest.mark.parametrize("kind", [KeyedIds, torchrec.KeyedJaggedTensor])
def test_splitting_a_batch(kind):
    @dataclasses.dataclass(frozen=True)
    class Batch:
        ids: object
        more: object

    values, lengths = torch.arange(9), torch.tensor([1, 0, 2, 1, 0, 3, 1, 1])
    history = torchrec.JaggedTensor(values[:4], lengths=lengths[:4])
    more = {"names": list("abcd"), "ages": np.arange(4), "history": history, "t": torch.tensor(2)}
    more["meta"] = [{"u": 0}, [1], np.int64(2), torch.tensor(3)]
    ids = kind(["a", "b"], values, lengths=lengths, weights=values / 2)
    first, second = splitting.split(Batch(ids, more), [0, 1, 4])
    assert (first.ids.values().tolist(), first.ids.lengths().tolist()) == ([0], [1, 0])
    assert second.ids.lengths().tolist() == [0, 2, 1, 3, 1, 1] and second.ids.keys() == ["a", "b"]
    assert_identical(second.ids.weights_or_none(), torch.arange(1, 9) / 2)
    assert (second.more["names"], second.more["ages"].tolist()) == (list("bcd"), [1, 2, 3])
    assert second.more["meta"] == [[1], 2, 3]
    assert second.more["history"].values().tolist() == [1, 2, 3] and second.more["t"] == 2


def test_evaluation_runs_whole():
    model, optimizer = toy.build()
    expected = plain_loop(model.eval(), None, toy.make_batches())
    for kind in (FAMILY["sparse_dist"], EvalPipelineSparseDist):
        with kind(model, optimizer, "cpu", micro_batches=2) as pipeline:
            assert_identical(drain(pipeline, toy.make_batches()), expected)
            assert runs(pipeline, "forward") == len(expected)


@pytest.mark.parametrize(
    ("name", "parts", "message"),
    [("semi_sync", 2, "exact overlap"), ("base", 2, "drives table"), ("lite", 0, "from 1 to")],
)
def test_bad_arguments(name, parts, message):
    with pytest.raises(ValueError, match=message):
        FAMILY[name](*toy.build(), "cpu", micro_batches=parts)

"""Ranks whose loaders end or fail at different places."""

import threading
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from embedline.pipelines import EvalPipelineSparseDist, Leftover, PipelineError
from embedline.pipelines.distributed.control_group import GlooControlGroup
from tests.support import sharded
from tests.support.loops import (
    FAMILY,
    PIPELINES,
    assert_close,
    assert_identical,
    drain,
    events,
    outcome,
    plain_loop,
    reference,
)

COUNTS = pytest.mark.parametrize("counts", [(6, 4), (0, 3)], ids=str)


def build():
    return sharded.build(shardings=("table_wise", "row_wise"))


def mine(counts):
    return sharded.make_batches(counts[dist.get_rank()])


@cache
def _three_short_epochs(name, counts):
    model, optimizer = build()
    epochs = [reference(name, model, optimizer, mine(counts)[: min(counts)]) for _ in range(3)]
    return outcome(epochs, model, optimizer)


def _stops(name, counts):
    expected, leftovers = _three_short_epochs(name if name == "semi_sync" else "base", counts), []
    model, optimizer = build()
    with FAMILY[name](model, optimizer, "cpu") as pipeline:
        epochs = []
        for batches in (mine(counts), DataLoader(mine(counts), None), (b for b in mine(counts))):
            epochs.append(drain(pipeline, batches))
            leftovers.append(pipeline.status().leftover)
        assert_identical(outcome(epochs, model, optimizer), expected)
        drain(pipeline, sharded.make_batches(2))
        assert pipeline.status().leftover is None
    return leftovers


@COUNTS
@pytest.mark.parametrize("name", FAMILY)
def test_training_stops_together_and_reports_what_was_left(two_ranks, name, counts):
    left = tuple(count - min(counts) for count in counts)
    known, unknown = (
        Leftover(min(counts), x) for x in (left, tuple(None if n else 0 for n in left))
    )
    assert two_ranks.run(_stops, name, counts) == [[known, known, unknown]] * 2


def _goes_on_with_the_longer_iterator(name):
    ran, (model, optimizer) = (
        [],
        sharded.build(embed=lambda m, b: ran.append(b.number) or [m.first(b.ids)]),
    )
    long = iter(sharded.make_batches(6))
    with FAMILY[name](model, optimizer, "cpu") as pipeline:
        for _ in range(3):
            drain(pipeline, sharded.make_batches(2) if dist.get_rank() else long)
    return ran


@pytest.mark.parametrize("name", PIPELINES)
def test_a_batch_that_was_left_stays_with_its_iterator(two_ranks, name):
    assert two_ranks.run(_goes_on_with_the_longer_iterator, name) == [
        [0, 1, 2, 3, 4, 5],
        [0, 1] * 3,
    ]


def _raises(name, counts):
    with FAMILY[name](*build(), "cpu", uneven="raise") as pipeline:
        *outputs, error = events(pipeline, mine(counts))
        assert len(drain(pipeline, sharded.make_batches(2))) == 2
    return len(outputs), error


@pytest.mark.parametrize("name", PIPELINES)
def test_uneven_raise(two_ranks, name):
    for steps, error in two_ranks.run(_raises, name, (6, 4)):
        assert steps == 4 and "Rank 1 ran out after 4 batches, but rank 0 has 2 left" in error


def _pads(name, counts):
    class Weighted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.look_up = model, model.module.look_up

        def forward(self, batch, *looked_up):
            losses, output = self.inner(batch, *looked_up)
            return losses * (batch.number < 100), output if batch.number < 100 else None

    model, optimizer = build()
    filler = sharded.make_batches(max(counts) - len(mine(counts)), start=100)
    outputs = reference(name, Weighted(), optimizer, mine(counts) + filler)
    expected = outcome(outputs, model, optimizer)
    model, optimizer = build()
    with FAMILY[name](model, optimizer, "cpu", uneven="pad") as pipeline:
        assert_close(outcome(drain(pipeline, mine(counts)), model, optimizer), expected)


@COUNTS
@pytest.mark.parametrize("name", FAMILY)
def test_padding_trains_on_every_real_batch_and_on_nothing_else(two_ranks, name, counts):
    two_ranks.run(_pads, name, counts)


def _evaluates(name, counts):
    model, optimizer = build()
    with torch.no_grad():
        expected = plain_loop(model.eval(), None, sharded.make_batches(max(counts)))
        with FAMILY.get(name, EvalPipelineSparseDist)(model, optimizer, "cpu") as pipeline:
            for _ in range(2):
                assert_identical(drain(pipeline, mine(counts)), expected[: len(mine(counts))])


@COUNTS
@pytest.mark.parametrize("name", [*FAMILY, "eval"])
def test_evaluation_gives_every_real_row_once(two_ranks, name, counts):
    two_ranks.run(_evaluates, name, counts)


def test_evaluation_on_four_ranks(four_ranks):
    four_ranks.run(_evaluates, "sparse_dist", (0, 2, 5, 3))


class Failing:
    def __init__(self, batches, failures):
        self._batches, self._failures, self._calls = iter(batches), failures, -1

    def __iter__(self):
        return self

    def __next__(self):
        self._calls += 1
        if self._calls in self._failures:
            raise OSError("bad sector")
        return next(self._batches)


def _one_loader_fails(name):
    model, optimizer = build()
    expected = outcome(plain_loop(model, optimizer, sharded.make_batches()), model, optimizer)
    (model, optimizer), transformed = build(), []
    batches = Failing(sharded.make_batches(), (0, 4, 5) if dist.get_rank() else (5,))
    options = {"start_batch": 900} if name == "semi_sync" else {}
    options["transform"] = lambda batch: transformed.append(batch.number) or batch
    with FAMILY[name](model, optimizer, "cpu", **options) as pipeline:
        happened = events(pipeline, batches)
    outputs = [event for event in happened if not isinstance(event, str)]
    assert_identical(outcome(outputs, model, optimizer), expected)
    assert transformed == list(range(6))
    return {at: event for at, event in enumerate(happened) if isinstance(event, str)}


@pytest.mark.parametrize("name", FAMILY)
def test_one_ranks_loader_fails_and_no_batch_is_lost(two_ranks, name):
    first, second = two_ranks.run(_one_loader_fails, name)
    assert list(first) == list(second) == [0, 4, 5, 8]
    assert all("failed on rank 1 (OSError: bad sector)" in first[at] for at in (0, 4, 5))
    assert second[0] == first[8] == "OSError: bad sector" and "rank 0" in second[8]


def _only_ddp():
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer, batches = (
        torch.optim.SGD(model.parameters(), 0.1),
        [torch.ones(3, 2)] * (3 + dist.get_rank()),
    )
    with PIPELINES["base"](model, optimizer, "cpu", lambda b: (model(b).sum(), 1)) as pipeline:
        counts = [len(drain(pipeline, batches))]
        if dist.get_rank() == 0:  # nothing communicates in this evaluation
            model.eval()
            with torch.no_grad():
                counts.append(len(drain(pipeline, batches * 2)))
        model.train()
        return [*counts, len(drain(pipeline, batches))]


def test_under_ddp_alone_one_rank_may_evaluate(two_ranks):
    assert two_ranks.run(_only_ddp) == [[3, 6, 3], [3, 3]]


def _unpicklable():
    batches = sharded.make_batches(1 + dist.get_rank())
    for batch in batches:
        batch.number = lambda: None
    with PIPELINES["sparse_dist"](*build(), "cpu", uneven="pad") as pipeline:
        with pytest.raises(PipelineError, match="rank 1 cannot lend it one"):
            drain(pipeline, batches)


def test_a_batch_that_cannot_be_lent(two_ranks):
    two_ranks.run(_unpicklable)


def _agreement_runs_ahead(name):
    threads, all_reduce_max = set(), GlooControlGroup.all_reduce_max

    def spy(self, values):
        threads.add(threading.current_thread().name)
        return all_reduce_max(self, values)

    with (
        mock.patch.object(GlooControlGroup, "all_reduce_max", spy),
        FAMILY[name](*build(), "cpu") as pipeline,
    ):
        drain(pipeline, sharded.make_batches())
    return threads


@pytest.mark.parametrize("name", PIPELINES)
def test_the_agreement_is_off_the_callers_thread(two_ranks, name):
    assert two_ranks.run(_agreement_runs_ahead, name) == [{"embedline-loader"}] * 2


def _switches_while_a_batch_is_kept():
    ran = []
    model, optimizer = sharded.build(embed=lambda m, b: ran.append(b.number) or [m.first(b.ids)])
    with PIPELINES["sparse_dist"](model, optimizer, "cpu") as pipeline:
        pipeline.progress(Failing(sharded.make_batches(), () if dist.get_rank() else (2,)))
        events(pipeline, sharded.make_batches(3 - dist.get_rank(), start=10))
    return ran


def test_a_kept_batch_runs_before_the_next_iterator(two_ranks):
    assert two_ranks.run(_switches_while_a_batch_is_kept) == [[0, 1, 10, 11, 12], [0, 1, 2, 10, 11]]

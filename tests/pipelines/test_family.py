"""The Lite, Fused and Eval pipelines."""

import threading
from functools import partial

import pytest
import torch

from embedline.pipelines import EvalPipelineSparseDist, PipelineError
from tests.support import sharded, toy
from tests.support.fake_cuda import FakeCuda
from tests.support.loops import (
    FAMILY,
    assert_identical,
    check_against_reference,
    drain,
    events,
    outcome,
    plain_loop,
)

VARIANTS = [
    ("lite", {}),
    ("fused", {}),
    ("fused", {"emb_lookup_stream": "current"}),
    ("fused", {"embedding_lookup_after_data_dist": True, "enqueue_batch_after_forward": True}),
]


def _equals(name, options, kind):
    build = partial(sharded.build, kind, ("table_wise", "row_wise"))
    return check_against_reference(name, build, sharded.make_batches, epochs=2, **options)[0].ahead


@pytest.mark.pairwise
@pytest.mark.parametrize("kind", ["mean", "sequence"])
@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
def test_equals_a_plain_loop(ranks, name, options, kind):
    has_lane = name == "fused" and "emb_lookup_stream" not in options
    assert ("lookup" in ranks.run(_equals, name, options, kind)[0]) == has_lane


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
def test_every_access_on_streams_is_ordered(name, options):
    with FakeCuda().installed() as cuda:
        check_against_reference(name, toy.build, toy.make_batches, epochs=2, **options)
    assert cuda.violations == []


def test_lite_holds_one_batch_ahead():
    loaded, seen = [], []
    model, optimizer = toy.build()
    model.on_forward = lambda batch: seen.append(len(loaded) - batch["number"])
    with FAMILY["lite"](model, optimizer, "cpu", loader_thread=False) as pipeline:
        drain(pipeline, (loaded.append(batch) or batch for batch in toy.make_batches(4)))
    assert seen == [2, 2, 2, 1]


def test_fused_updates_the_tables_beside_the_optimizer():
    model, optimizer = toy.build()
    meeting, steps = threading.Barrier(2, timeout=20), iter(range(9))
    model.table.on_event = lambda event, number, _: (
        (event, number) == ("update", 3) and meeting.wait()
    )

    def meet(*_):
        if next(steps) == 3:
            meeting.wait()

    optimizer.register_step_pre_hook(meet)
    with FAMILY["fused"](model, optimizer, "cpu") as pipeline:
        assert len(drain(pipeline, toy.make_batches())) == 7


@pytest.mark.parametrize("event", ["input_dist", "lookup"])
@pytest.mark.parametrize("name", ["lite", "fused"])
def test_a_failure_is_raised_once(name, event):
    model, optimizer = toy.build()
    model.table.on_event = lambda *what: what[:2] == (event, 2) and 1 / 0
    with FAMILY[name](model, optimizer, "cpu") as pipeline:
        happened = events(pipeline, toy.make_batches(5))
    assert [isinstance(each, str) for each in happened] == [False, False, True, False, False]


def test_fused_with_strict_refuses_a_module_that_stays():
    build = partial(toy.build, lambda model, batch: model.table(batch["ids"] + 0))
    with FAMILY["fused"](*build(), "cpu", strict=True) as pipeline:
        with pytest.raises(PipelineError, match="strict=True"):
            drain(pipeline, toy.make_batches())
    with pytest.raises(ValueError, match="emb_lookup_stream"):
        FAMILY["fused"](*build(), "cpu", emb_lookup_stream="other")


def _evaluates():
    model, optimizer = sharded.build()
    with torch.no_grad():
        outputs = plain_loop(model.eval(), None, sharded.make_batches())
    expected = outcome(outputs, model.train(), optimizer)
    with EvalPipelineSparseDist(model, optimizer, "cpu") as pipeline, torch.no_grad():
        assert_identical(
            outcome(drain(pipeline, sharded.make_batches()), model, optimizer), expected
        )
        assert pipeline.explain()[0].pipelined


def test_the_eval_pipeline_never_trains(ranks):
    ranks.run(_evaluates)


def _evaluates_with_gradients_first(name):
    """DDP's static graph is learned in its first step, which an evaluation must not use up."""
    model, optimizer = sharded.build()
    with FAMILY[name](model, optimizer, "cpu") as pipeline:
        model.eval()
        drain(pipeline, sharded.make_batches(2))
        model.train()
        drain(pipeline, sharded.make_batches())
    return outcome([], model.module.dense, optimizer)["weights"]


@pytest.mark.parametrize("name", FAMILY)
def test_replicas_stay_equal_after_an_evaluation_without_no_grad(two_ranks, name):
    assert_identical(*two_ranks.run(_evaluates_with_gradients_first, name))

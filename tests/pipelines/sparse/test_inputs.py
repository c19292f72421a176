"""`transform=`, `inputs=`, and models whose ids are not simply those of the batch."""

import dataclasses
import threading
from functools import cache, partial

import pytest
import torch.distributed as dist
from torchrec import KeyedJaggedTensor

from embedline.pipelines import PipelineError
from tests.support import sharded, toy
from tests.support.loops import (
    FAMILY,
    PIPELINES,
    SPARSE,
    assert_identical,
    check_against_reference,
    drain,
    events,
    outcome,
    plain_loop,
    reference,
)


def shifted(ids):
    return KeyedJaggedTensor(ids.keys(), (ids.values() + 1) % sharded.ROWS, lengths=ids.lengths())


def _transforms(name):
    threads = set()

    def transform(batch):
        threads.add(threading.current_thread().name)
        return dataclasses.replace(batch, ids=shifted(batch.ids))

    model, optimizer = sharded.build()
    outputs = reference(name, model, optimizer, list(map(transform, sharded.make_batches())))
    expected = outcome(outputs, model, optimizer)
    (model, optimizer), threads = sharded.build(), set()
    with FAMILY[name](model, optimizer, "cpu", transform=transform) as pipeline:
        assert_identical(
            outcome(drain(pipeline, sharded.make_batches()), model, optimizer), expected
        )
        assert pipeline.explain()[0].pipelined == (name != "base")
    assert threads == {"embedline-loader"}


@pytest.mark.parametrize("name", FAMILY)
def test_transform_runs_ahead(ranks, name):
    ranks.run(_transforms, name)


def test_a_failed_transform_is_raised_at_its_batch():
    def transform(batch):
        return None if batch["number"] == 3 else {**batch, "share": 1 / (batch["number"] - 1)}

    with PIPELINES["sparse_dist"](*toy.build(), "cpu", transform=transform) as pipeline:
        happened = events(pipeline, toy.make_batches(5))
    assert [isinstance(event, str) for event in happened] == [False, True, False, True, False]
    assert "ZeroDivisionError" in happened[1] and "transform returned None" in happened[3]


def rebuilt(model, batch):
    return [model.first(shifted(batch.ids)), model.first(batch.more)]


def _named(name):
    build, inputs = (
        partial(sharded.build, embed=rebuilt),
        {"first": lambda batch: shifted(batch.ids)},
    )
    calls = check_against_reference(name, build, sharded.make_batches, inputs=inputs)
    return [(call.input, call.fallbacks) for call in calls if call.pipelined]


@pytest.mark.parametrize("name", FAMILY)
def test_inputs_sends_a_computed_input_ahead(ranks, name):
    expected = [("inputs= function <lambda>", 0), ("batch.more", 0)]
    assert ranks.run(_named, name)[0] == ([] if name == "base" else expected)


def _named_wrongly(name):
    def named(batch):
        return batch.ids if dist.get_rank() else shifted(batch.ids)

    with PIPELINES[name](*sharded.build(embed=rebuilt), "cpu", inputs={"first": named}) as pipeline:
        with pytest.raises(PipelineError, match=r"first \(call 1\).*gives other values"):
            drain(pipeline, sharded.make_batches())


@pytest.mark.parametrize("name", SPARSE)
def test_a_wrong_inputs_function_is_an_error_on_every_rank(two_ranks, name):
    two_ranks.run(_named_wrongly, name)


def in_place(model, batch):
    batch.ids.values().add_(1).remainder_(sharded.ROWS)
    return [model.first(batch.ids)]


def by_flag(model, batch):
    return [model.first(batch.more if (batch.number + dist.get_rank()) % 3 == 2 else batch.ids)]


def skipping(model, batch):
    unused = [] if batch.number in (2, 3) else [model.second(batch.more)]
    return [model.first(batch.ids), *unused]


@cache
def _plain_result(embed):
    model, optimizer = sharded.build(embed=embed)
    return outcome(plain_loop(model, optimizer, sharded.make_batches()), model, optimizer)


def _changing(name, embed, options):
    expected = _plain_result(embed)
    model, optimizer = sharded.build(embed=embed)
    options = {**options, **({"start_batch": 900} if name == "semi_sync" else {})}
    if options.pop("named", False):
        options["inputs"] = {"first": lambda batch: batch.ids}
    with FAMILY[name](model, optimizer, "cpu", dynamic=True, **options) as pipeline:
        assert_identical(
            outcome(drain(pipeline, sharded.make_batches()), model, optimizer), expected
        )


@pytest.mark.parametrize(
    ("embed", "options"),
    [(in_place, {}), (rebuilt, {}), (by_flag, {}), (by_flag, {"named": True}), (skipping, {})],
)
@pytest.mark.parametrize("name", FAMILY)
def test_dynamic_gives_the_plain_loops_result(two_ranks, name, embed, options):
    two_ranks.run(_changing, name, embed, options)


def _reordered(name, kind):
    batches = sharded.make_batches()
    batches[3].ids = batches[3].ids.permute([1, 0])
    with FAMILY[name](*sharded.build(kind), "cpu") as pipeline:
        iterator = iter(batches)
        for _ in range(3):
            pipeline.progress(iterator)
        with pytest.raises(PipelineError, match=r"first was given the keys \['a', 'b'\].*permute"):
            pipeline.progress(iterator)


@pytest.mark.pairwise
@pytest.mark.parametrize("kind", ["sum", "sequence"])
@pytest.mark.parametrize("name", FAMILY)
def test_reordered_keys_never_reach_the_wrong_table(ranks, name, kind):
    ranks.run(_reordered, name, kind)


def test_a_named_input_that_forward_changes_in_place_is_not_trusted():
    def embed(model, batch):
        ids = batch["ids"]
        return model.table(ids.sub_(ids % toy.ROWS) if batch["number"] == 3 else ids + 0)

    options = {"inputs": {"table": lambda batch: batch["ids"]}}
    calls = check_against_reference(
        "prefetch", partial(toy.build, embed), toy.make_batches, **options
    )
    assert calls[0].pipelined and calls[0].fallbacks == 1

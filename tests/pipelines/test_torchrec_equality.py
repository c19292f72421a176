"""Each pipeline against a plain loop, bit for bit, on TorchRec's sharded modules."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from embedline.pipelines import TrainPipelineSemiSync
from tests.support import sharded
from tests.support.loops import (
    PIPELINES,
    SPARSE,
    assert_different,
    assert_identical,
    check_against_reference,
    check_all_against_reference,
    drain,
    outcome,
    plain_loop,
    reference,
    snapshot,
)

KINDS = ["sum", "mean", "weighted", "sequence"]
SHARDINGS = [
    ("table_wise", "table_wise"),
    ("last_rank", "last_rank"),
    ("row_wise", "row_wise"),
    ("column_wise", "column_wise"),
    ("row_wise", "table_wise"),
]


def first_call(explanation):
    return next(call for call in explanation if call.module == "first")


def _equals_plain_loop(kind, shardings):
    build = partial(sharded.build, kind, shardings)
    batches = partial(sharded.make_batches, weighted=kind == "weighted")
    ahead = {"base": (), "sparse_dist": ("input_dist",), "prefetch": ("input_dist", "prefetch")}
    for names in (ahead, ["semi_sync"]):  # the exact ones share a reference
        for name, explanation in check_all_against_reference(names, build, batches, epochs=2):
            assert first_call(explanation).ahead == ahead.get(name, ("input_dist", "lookup"))
            assert first_call(explanation).fallbacks == 0, name
            assert set(explanation.lanes.values()) == {"thread"}, name


@pytest.mark.pairwise
@pytest.mark.parametrize("shardings", SHARDINGS, ids="+".join)
@pytest.mark.parametrize("kind", KINDS)
def test_each_pipeline_equals_a_plain_loop(ranks, kind, shardings):
    ranks.run(_equals_plain_loop, kind, shardings)


def _data_parallel(name, kind, shardings):
    model, optimizer = sharded.build(kind, shardings)
    batches = partial(sharded.make_batches, weighted=kind == "weighted")
    expected = outcome(plain_loop(model, optimizer, batches()), model, optimizer)
    model, optimizer = sharded.build(kind, shardings)
    with PIPELINES[name](model, optimizer, "cpu") as pipeline:
        assert_identical(outcome(drain(pipeline, batches()), model, optimizer), expected)
        call = first_call(pipeline.explain())
    assert call.pipelined and "lookup" not in call.ahead
    assert ("updated by the optimizer" in call.reason) == (name == "semi_sync")


# fbgemm's CPU kernel for data-parallel tables always pools, so it cannot serve a sequence.
@pytest.mark.pairwise
@pytest.mark.parametrize("other", ["data_parallel", "table_wise"])
@pytest.mark.parametrize("kind", ["sum", "mean", "weighted"])
@pytest.mark.parametrize("name", SPARSE)
def test_data_parallel_tables_stay_exact(ranks, name, kind, other):
    ranks.run(_data_parallel, name, kind, ("data_parallel", other))


def _start_batch(start):
    def run(loop):
        model, optimizer = sharded.build()
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        outputs = loop(model, optimizer, sharded.make_batches(), after_step=schedule.step)
        return outcome(outputs, model, optimizer)

    def pipelined(model, optimizer, batches, after_step):
        with TrainPipelineSemiSync(model, optimizer, "cpu", start_batch=start) as pipeline:
            return drain(pipeline, batches, after_step)

    exact, stale = run(plain_loop), run(partial(plain_loop, stale_from=start))
    for _ in range(3):
        actual = run(pipelined)
        assert_identical(actual, stale)
    assert_identical(actual["outputs"][: start + 1], exact["outputs"][: start + 1])
    if start < 5:
        assert_different(actual["outputs"][start + 1], exact["outputs"][start + 1])
    else:
        assert_identical(actual, exact)


@pytest.mark.parametrize("start", [0, 1, 3, 5, 900])
def test_semi_sync_turns_stale_at_start_batch_and_follows_a_scheduler(ranks, start):
    ranks.run(_start_batch, start)


def called_twice(model, batch):
    return [model.first(batch.ids), model.first(batch.more)]


def two_modules(model, batch):
    return [model.second(features=batch.more), model.first(batch.ids.to(torch.device("cpu")))]


def result_unused(model, batch):
    model.second(batch.more).wait()
    return [model.first(batch.ids)]


def data_dependent(model, batch):
    result = model.first(batch.ids)
    # Differs between ranks, and fx cannot trace it.
    return [result] if batch.labels[0] > 0.5 else [result, result]


def _models(name, kind, embed, calls):
    build = partial(sharded.build, kind, ("row_wise", "table_wise"), embed)
    explanation = check_against_reference(name, build, sharded.make_batches)
    assert [call.input for call in explanation if call.pipelined] == calls
    assert not any(call.fallbacks for call in explanation)


@pytest.mark.pairwise
@pytest.mark.parametrize(
    ("embed", "calls"),
    [
        (called_twice, ["batch.ids", "batch.more"]),
        (two_modules, ["features=batch.more", "batch.ids"]),
        (result_unused, ["batch.more", "batch.ids"]),
        (data_dependent, ["batch.ids"]),
    ],
)
@pytest.mark.parametrize("kind", ["sum", "sequence"])
@pytest.mark.parametrize("name", SPARSE)
def test_models_that_tracing_cannot_follow(ranks, name, kind, embed, calls):
    ranks.run(_models, name, kind, embed, calls)


def _unused_table(kind, shardings):
    build = partial(sharded.build, kind, shardings, keys=["a"])
    check_against_reference("semi_sync", build, sharded.make_batches)


@pytest.mark.parametrize("shardings", [SHARDINGS[0], SHARDINGS[-1]], ids="+".join)
@pytest.mark.parametrize("kind", ["sum", "sequence"])
def test_semi_sync_with_an_unused_table(ranks, kind, shardings):
    ranks.run(_unused_table, kind, shardings)


def _state_between_steps(name):
    def state():
        states.append(snapshot([optimizer.state_dict(), model.state_dict()]))

    model, optimizer = sharded.build()
    expected = states = []
    reference(name, model, optimizer, sharded.make_batches(), after_step=state)
    model, optimizer = sharded.build()
    states = []
    with PIPELINES[name](model, optimizer, "cpu") as pipeline:
        drain(pipeline, sharded.make_batches(), state)
    assert_identical(states, expected)


@pytest.mark.parametrize("name", SPARSE)
def test_state_dict_holds_every_returned_batch(ranks, name):
    ranks.run(_state_between_steps, name)


def _work_between_steps(name):
    def run(loop):
        model, optimizer = sharded.build()
        extras = []

        def between():
            total = torch.tensor([1.0 + dist.get_rank()])
            dist.all_reduce(total)  # on the default group, while lanes communicate too
            model.eval()
            with torch.no_grad():
                extras.append([total, *loop(model, optimizer, sharded.make_batches(2, start=50))])
                extras.append(model(sharded.make_batches(1, start=60)[0]))
            model.train()

        outputs = loop(model, optimizer, sharded.make_batches(), after_step=between)
        return outcome([outputs, extras], model, optimizer)

    def pipelined(model, optimizer, batches, **options):
        if not pipelines:
            pipelines.append(PIPELINES[name](model, optimizer, "cpu"))
        return drain(pipelines[0], batches, **options)

    pipelines = []
    assert_identical(run(pipelined), run(partial(reference, name)))
    pipelines[0].close()


@pytest.mark.parametrize("name", PIPELINES)
def test_evaluation_and_collectives_between_steps(ranks, name):
    ranks.run(_work_between_steps, name)


def _stash_gradients(start):
    model, optimizer = sharded.build()
    dense, step, stash = list(model.module.dense.parameters()), optimizer.step, []

    def late_step():
        stash.append([parameter.grad.clone() for parameter in dense])
        number = len(stash) - 1
        if number > start:
            for parameter, grad in zip(dense, stash[-2], strict=True):
                parameter.grad.copy_(grad)
        if number != start:
            step()

    optimizer.step = late_step
    outputs = plain_loop(model, optimizer, sharded.make_batches(), stale_from=start)
    expected = outcome(outputs, model, optimizer)
    model, optimizer = sharded.build()
    with TrainPipelineSemiSync(model, optimizer, "cpu", True, False, start, True) as pipeline:
        outputs = drain(pipeline, sharded.make_batches())
    assert_identical(outcome(outputs, model, optimizer), expected)


@pytest.mark.parametrize("start", [0, 2])
def test_stash_gradients_applies_dense_gradients_one_step_late(ranks, start):
    ranks.run(_stash_gradients, start)


def _options(name, options):
    check_against_reference(name, sharded.build, sharded.make_batches, **options)


@pytest.mark.pairwise
@pytest.mark.parametrize(
    "options", [{"loader_thread": False}, {"free_tensors": False}, {"dynamic": True}], ids=str
)
@pytest.mark.parametrize("name", SPARSE)
def test_options_do_not_change_the_result(ranks, name, options):
    ranks.run(_options, name, options)

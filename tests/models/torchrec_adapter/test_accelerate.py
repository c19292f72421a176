"""accelerate(model) against the same model on fbgemm."""

import copy
import logging
import threading
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen as Fbgemm,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import UserEnabledConfigDefinition
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from embedline.common.compat.torchrec import table_kernels
from embedline.models import HeldUpdates, accelerate
from embedline.models.embeddings.kernels import cpu
from embedline.pipelines import PipelineError
from tests.support import sharded
from tests.support.loops import (
    PIPELINES,
    assert_identical,
    check_against_reference,
    drain,
    outcome,
    plain_loop,
    snapshot,
)

CLOSE = {"rtol": 1e-5, "atol": 1e-5}


def fast(*args, **options):
    model, optimizer = sharded.build(*args, **options)
    assert accelerate(accelerate(model)) is model
    return model, optimizer


def _matches_fbgemm(build, kind):
    def train(model, optimizer, start):
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        batches = sharded.make_batches(3, weighted=kind == "weighted", start=start)
        return outcome(
            plain_loop(model, optimizer, batches, after_step=schedule.step), model, optimizer
        )

    model, optimizer = build()
    expected = [train(model, optimizer, start) for start in (0, 3)]
    model, optimizer = build()
    train(model, optimizer, 0)
    accelerate(model)
    assert_identical(outcome(expected[0]["outputs"], model, optimizer), expected[0])
    with mock.patch.object(Fbgemm, "forward", side_effect=AssertionError("fbgemm ran")):
        torch.testing.assert_close(train(model, optimizer, 3), expected[1], **CLOSE)


@pytest.mark.pairwise
@pytest.mark.parametrize("sharding", ["table_wise", "last_rank", "row_wise", "column_wise"])
@pytest.mark.parametrize("kind", ["sum", "mean", "weighted", "sequence"])
def test_goes_on_from_fbgemms_state_under_every_sharding(ranks, kind, sharding):
    ranks.run(_matches_fbgemm, partial(sharded.build, kind, (sharding, sharding)), kind)


@pytest.mark.parametrize("fused", [torch.optim.SGD, torch.optim.Adagrad])
def test_other_optimizers(ranks, fused):
    ranks.run(_matches_fbgemm, partial(sharded.build, fused=fused), "sum")


def test_gradient_clipping(one_rank):
    options = {"gradient_clipping": True, "max_gradient": 0.01}
    one_rank.run(_matches_fbgemm, partial(sharded.build, fused_params=options), "sum")


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise"])
def test_feature_processors_get_their_gradient(ranks, sharding):
    ranks.run(_matches_fbgemm, partial(sharded.build_processed, sharding), "sum")


def _pipelines(name, kind):
    build = partial(fast, kind, ("row_wise", "table_wise"))
    explanation = check_against_reference(name, build, sharded.make_batches)
    assert set(explanation.lanes.values()) == {"thread"}


@pytest.mark.pairwise
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mean", "sequence"])
@pytest.mark.parametrize("name", PIPELINES)
def test_pipelines_stay_exact(ranks, name, kind):
    ranks.run(_pipelines, name, kind)


def _sort_runs_ahead():
    threads, sort = [], cpu.sort_by_row
    with (
        mock.patch.object(
            cpu,
            "sort_by_row",
            lambda *given: threads.append(threading.current_thread().name) or sort(*given),
        ),
        PIPELINES["sparse_dist"](*fast(), "cpu") as pipeline,
    ):
        drain(pipeline, sharded.make_batches(4))
    assert threads == ["MainThread"] + ["embedline-ids"] * 3


def test_a_pipeline_sorts_ahead(two_ranks):
    two_ranks.run(_sort_runs_ahead)


def _reports():
    def messages(**options):
        with mock.patch.object(logging.getLogger("embedline.models"), "handle") as handle:
            model, optimizer = fast(**options)
        torch.testing.assert_close(
            outcome(plain_loop(model, optimizer, sharded.make_batches(2)), model, optimizer)[
                "outputs"
            ],
            snapshot(plain_loop(*sharded.build(**options), sharded.make_batches(2))),
        )
        return model, [call.args[0].getMessage() for call in handle.call_args_list]

    assert messages()[1] == []
    assert (
        "a of first stays on fbgemm: it is data-parallel"
        in messages(shardings=("data_parallel", "table_wise"))[1][0]
    )
    model, logged = messages(fused=RowWiseAdagrad, fused_params={"weight_decay": 0.1})
    assert "a, b of first stays on fbgemm: it has weight decay" in logged[0]
    assert "forward" not in vars(next(table_kernels(model.module.first)))
    with pytest.raises(ValueError, match=r"fbgemm updates a, b of first.*must stay on fbgemm"):
        HeldUpdates(model)
    extra = UserEnabledConfigDefinition(use_writeback_bwd_prehook=True)
    writeback = {"fused": torch.optim.SGD, "fused_params": {"extra_optimizer_config": extra}}
    assert "forward" not in vars(next(table_kernels(fast(**writeback)[0].module.first)))
    clipping, scaler = fast(fused_params={"gradient_clipping": True}), torch.amp.GradScaler("cpu")
    with PIPELINES["base"](*clipping, "cpu", grad_scaler=scaler) as pipeline:
        with pytest.raises(PipelineError, match="gradient_clipping would clamp"):
            drain(pipeline, sharded.make_batches(2))
    with pytest.raises(ValueError, match="nothing to accelerate"):
        accelerate(torch.nn.Linear(1, 1))


def test_what_stays_on_fbgemm_is_reported(one_rank):
    one_rank.run(_reports)


def _held_and_bad_ids(sharding):
    (batch,) = sharded.make_batches(1)
    model, optimizer = fast(shardings=(sharding, sharding))
    model(batch)[0].sum().backward()
    expected = outcome([], model, optimizer)

    model, optimizer = fast(shardings=(sharding, sharding))
    before = outcome([], model, optimizer)
    with HeldUpdates(model) as held:
        (model(batch)[0].sum() * 8).backward()
        assert_identical(outcome([], model, optimizer), before)
        held.scale(1 / 8)
        held.apply()
    assert_identical(outcome([], model, optimizer), expected)

    batch.ids.values()[-1] = 21 + dist.get_rank()
    with pytest.raises(IndexError, match=f"'a' has the id {21 + dist.get_rank()}, but table 'a'"):
        model(batch)
    assert_identical(outcome([], model, optimizer), expected)


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise"])
def test_held_updates_and_bad_ids(ranks, sharding):
    ranks.run(_held_and_bad_ids, sharding)


def _older_lookups():
    expected = plain_loop(*fast(), sharded.make_batches(2))
    model, optimizer = fast()
    for kernel in table_kernels(model.module.first):
        del kernel.forward._all_frozen
        kernel.forward = copy.copy(kernel.forward)  # it restores the state as a pickle does
    assert_identical(plain_loop(model, optimizer, sharded.make_batches(2)), expected)


def test_a_lookup_with_the_attributes_of_the_first_release_trains(one_rank):
    one_rank.run(_older_lookups)

"""A resumed run equals the run that saved and went on, and weights load on any number of ranks."""

import itertools
import logging
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchrec.optim.warmup import WarmupOptimizer, WarmupStage

from embedline.models import accelerate, make_optimizer, shard
from embedline.trainer import CheckpointError, load_checkpoint, save_checkpoint
from examples import custom_module
from tests.support import sharded, tables
from tests.support.loops import FAMILY, PIPELINES, assert_identical, drain, outcome, snapshot
from tests.support.ranks import Ranks

MIXED = ("disk", "cached", "device")


def own(folder, placement=MIXED, seed=0):
    def wrap(model):
        torch.manual_seed(seed)
        model.top.extend([torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.3)])
        model.head.reset_parameters()
        return shard(model, "cpu") if dist.is_initialized() else model

    model, _ = tables.build(tables.placed(placement, folder, 130, "adam"), "adam", wrap)
    torch.manual_seed(seed + 10 * (dist.get_rank() if dist.is_initialized() else 0))
    return model, make_optimizer(model, torch.optim.AdamW, lr=0.05)


def own_batches():
    return tables.make_batches(7, seed=dist.get_rank() if dist.is_initialized() else 0)


def everything(optimizer):
    return {
        "accumulate": 2,
        "clip_norm": 0.5,
        "freeze": {"bottom": 3},
        "grad_scaler": torch.amp.GradScaler("cpu", growth_interval=2),
        "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9),
    }


def check_resumes(name, build, batches, folder, options=lambda optimizer: {}, save_after=3):
    def run(label, start):
        model, optimizer = build(label)
        with FAMILY[name](model, optimizer, "cpu", **options(optimizer)) as pipeline:
            iterator = iter(batches())
            start(pipeline, iterator)
            outputs = [drain(pipeline, iterator), drain(pipeline, batches())]
            return outcome([outputs, random.random()], model, optimizer), pipeline.status()

    def train_and_save(pipeline, iterator):
        for _ in range(save_after):
            pipeline.progress(iterator)
        save_checkpoint(folder / "checkpoint", pipeline, extra={"rank": dist.get_rank()})

    def load(pipeline, _):
        assert load_checkpoint(folder / "checkpoint", pipeline) == {"rank": dist.get_rank()}

    (expected, status), (actual, resumed) = run(0, train_and_save), run(1, load)
    assert_identical(actual, expected)
    assert resumed == status


def _own_tables(name, folder, options, save_after=3):
    build = lambda label: own(folder / str(label), seed=label)  # noqa: E731
    check_resumes(name, build, own_batches, folder, options, save_after)


def nothing(optimizer):
    return {}


@pytest.mark.pairwise
@pytest.mark.parametrize("options", [nothing, everything])
@pytest.mark.parametrize("name", FAMILY)
def test_tables_of_every_placement(ranks, name, options, tmp_path):
    ranks.run(_own_tables, name, tmp_path, options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "save_after"), [(nothing, 3), (everything, 3), (everything, 4)]
)
def test_three_ranks_round_their_sums_as_before(options, save_after, tmp_path):
    with Ranks(3) as ranks:
        ranks.run(_own_tables, "semi_sync", tmp_path, options, save_after)


def in_parts(optimizer):
    return {"micro_batches": 2}


def test_micro_batches(two_ranks, tmp_path):
    two_ranks.run(_own_tables, "sparse_dist", tmp_path, in_parts)


def test_at_the_start_of_a_window(two_ranks, tmp_path):
    two_ranks.run(_own_tables, "sparse_dist", tmp_path, everything, 4)


def stashing(optimizer):
    return {"stash_gradients": True}


def test_stashed_gradients(two_ranks, tmp_path):
    two_ranks.run(_own_tables, "semi_sync", tmp_path, stashing)


def _torchrec(name, shardings, accelerated, folder):
    def build(label):
        model, optimizer = sharded.build(shardings=shardings)
        return accelerate(model) if accelerated else model, optimizer

    options = everything_but if accelerated else nothing
    check_resumes(name, build, sharded.make_batches, folder, options)


def everything_but(optimizer):
    return {**everything(optimizer), "freeze": {"first.*.a.weight": 1}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shardings", "accelerated"),
    [(("row_wise", "column_wise"), False), (("last_rank", "data_parallel"), True)],
    ids=str,
)
@pytest.mark.parametrize("name", PIPELINES)
def test_torchrecs_tables(two_ranks, name, shardings, accelerated, tmp_path):
    two_ranks.run(_torchrec, name, shardings, accelerated, tmp_path)


def _warms_up(folder):
    def build(label):
        model, optimizer = sharded.build()
        return model, WarmupOptimizer(optimizer, [WarmupStage(max_iters=9, value=0.1)], lr=0.02)

    check_resumes("sparse_dist", build, sharded.make_batches, folder)


def test_torchrecs_warm_up_goes_on(two_ranks, tmp_path):
    two_ranks.run(_warms_up, tmp_path)


def build_custom(label):
    torch.manual_seed(label)
    model = custom_module.Model()
    return model, torch.optim.Adagrad(model.parameters(), lr=0.1)


def _custom(folder):
    check_resumes("semi_sync", build_custom, partial(custom_module.make_batches, 6), folder)


def _refuses_custom(folder):
    with pytest.raises(
        CheckpointError, match=r"items\.weight differs from rank to rank.*on 2 ranks"
    ):
        load_checkpoint(folder / "checkpoint", build_custom(0)[0])


def test_a_table_that_is_sharded_by_hand(one_rank, two_ranks, tmp_path):
    two_ranks.run(_custom, tmp_path)
    one_rank.run(_refuses_custom, tmp_path)


class Dense(torch.nn.Sequential):
    def forward(self, batch):
        loss = super().forward(batch).square().mean()
        return loss, loss.detach()


def _fsdp(folder):
    def build(label):
        torch.manual_seed(label)
        model = Dense(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1))
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        return model, torch.optim.Adam(model.parameters(), 0.1)

    def batches():
        return torch.randn(
            7, 4, 3, generator=torch.Generator().manual_seed(dist.get_rank())
        ).unbind()

    check_resumes("base", build, batches, folder, lambda o: {**everything(o), "freeze": {"0": 3}})


def test_fsdp(two_ranks, tmp_path):
    two_ranks.run(_fsdp, tmp_path)


def gathered(model):
    """Return the whole model's state, from the parts on all ranks."""
    parts = []
    for key, value in model.state_dict().items():
        if isinstance(value, ShardedTensor):
            shards = value.local_shards()
            parts += [(key, value.size(), s.metadata.shard_offsets, s.tensor) for s in shards]
        else:
            parts.append((key, None, None, value))
    everyone, whole = [None] * dist.get_world_size(), {}
    dist.all_gather_object(everyone, parts)
    for key, size, offsets, tensor in itertools.chain(*everyone):
        if size is None:
            whole.setdefault(key, tensor)
        else:
            place = tuple(slice(at, at + n) for at, n in zip(offsets, tensor.shape, strict=True))
            whole.setdefault(key, torch.zeros(size))[place] = tensor
    return snapshot(whole)


def _reshards(kind, folder, saves):
    size = dist.get_world_size()
    if kind == "own":
        placement = {1: "device", 2: MIXED, 4: ("host", "disk", "disk")}[size]
        (model, optimizer), batches = own(folder / str(size), placement, size), own_batches()
    else:
        shardings = ("row_wise", "table_wise")[:: 1 if saves else -1]
        (model, optimizer), batches = sharded.build(shardings=shardings), sharded.make_batches()
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
    with PIPELINES["sparse_dist"](model, optimizer, "cpu", scheduler=scheduler) as pipeline:
        if saves:
            iterator = iter(batches)
            for _ in range(3):
                pipeline.progress(iterator)
            save_checkpoint(folder / "checkpoint", pipeline)
        else:
            load_checkpoint(folder / "checkpoint", pipeline)
        found = gathered(model), pipeline.status().steps, optimizer.param_groups[-1]["lr"]
        assert saves or len(drain(pipeline, batches)) == len(batches)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["own", "torchrec"])
def test_saved_on_two_ranks_loads_on_one_and_on_four(
    one_rank, two_ranks, four_ranks, kind, tmp_path
):
    expected = two_ranks.run(_reshards, kind, tmp_path, True)[0]
    for ranks in (one_rank, four_ranks):
        assert_identical(ranks.run(_reshards, kind, tmp_path, False)[-1], expected)
    if kind == "own":  # and in a process with no group at all
        model, _ = own(tmp_path / "alone", "disk", seed=7)
        load_checkpoint(tmp_path / "checkpoint", model)
        assert_identical(snapshot(dict(model.state_dict())), expected[0])


def test_loading_rewinds_a_pipeline_that_has_gone_on(tmp_path):
    model, optimizer = own(tmp_path / "tables")
    with PIPELINES["prefetch"](model, optimizer, "cpu", **everything(optimizer)) as pipeline:
        save_checkpoint(tmp_path, pipeline)  # before the optimizer has any state
        iterator = iter(own_batches())
        expected = outcome([pipeline.progress(iterator) for _ in range(5)], model, optimizer)
        load_checkpoint(tmp_path, pipeline)
        iterator = iter(own_batches())
        actual = outcome([pipeline.progress(iterator) for _ in range(5)], model, optimizer)
    assert_identical(actual, expected)


def _uneven(folder, uneven):
    def batches():
        return sharded.make_batches(6 - 4 * dist.get_rank())

    options = lambda optimizer: {"uneven": uneven}  # noqa: E731
    check_resumes(
        "sparse_dist", lambda _: sharded.build(), batches, folder, options, 2 + (uneven == "pad")
    )


@pytest.mark.parametrize("uneven", ["stop", "pad"])
def test_where_one_rank_has_run_out(two_ranks, uneven, tmp_path):
    two_ranks.run(_uneven, tmp_path, uneven)


def _warns(folder):
    records = []
    logger, handler = logging.getLogger("embedline.pipelines"), logging.Handler()
    handler.emit = records.append
    logger.addHandler(handler)
    _reshards("torchrec", folder, False)
    logger.removeHandler(handler)
    return [record.getMessage() for record in records]


def test_another_number_of_ranks_says_that_the_epoch_starts_again(one_rank, two_ranks, tmp_path):
    two_ranks.run(_reshards, "torchrec", tmp_path, True)
    assert (
        "from 2 ranks, and there are 1. The epoch starts again"
        in one_rank.run(_warns, tmp_path)[0][0]
    )

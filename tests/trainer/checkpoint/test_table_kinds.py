"""Growing, sequence, row-wise and bfloat16 tables in checkpoints."""

import json
import tracemalloc
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from embedline.models import EmbeddingTables, KeyedIds, Table, shard
from embedline.models.embeddings.storage import disk, snapshot
from embedline.pipelines import TrainPipelineBase
from embedline.trainer import CheckpointError, load_checkpoint, save_checkpoint
from tests.release import programs
from tests.support.loops import PIPELINES, assert_identical, drain, outcome
from tests.support.mixed import build, make_batches, rows_of


def _sharded(model):
    return shard(model, "cpu") if dist.is_initialized() else model


def _resumes(folder, sharding=None, stop=13, **options):
    def start(name, seed=0):
        model, dense = build(name and folder / name, sharding, _sharded, seed)
        return model, dense, PIPELINES["prefetch"](model, dense, "cpu", **options)

    data = make_batches(seed=dist.get_rank() if dist.is_initialized() else 0)
    model, dense, pipeline = start("first")
    with pipeline:
        batches = iter(data)
        for _ in range(stop):
            pipeline.progress(batches)
        save_checkpoint(folder / "saved", pipeline)
        expected = outcome(drain(pipeline, batches), model, dense)
    for name in ("second", None):
        model, dense, pipeline = start(name, seed=1)
        with pipeline:
            load_checkpoint(folder / "saved", pipeline)
            assert_identical(outcome(drain(pipeline, data), model, dense), expected)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"accumulate": 2}], ids=str)
def test_a_resumed_run_equals_the_uninterrupted_one(options, tmp_path):
    _resumes(tmp_path, **options)
    assert json.loads((tmp_path / "saved/checkpoint.json").read_text())["format_version"] == 2


def test_row_wise_shards_resume(two_ranks, tmp_path):
    two_ranks.run(_resumes, tmp_path, "row_wise", accumulate=2)


@mock.patch.object(snapshot, "_BLOCK_BYTES", 40)  # so that every kind of table has many blocks
@mock.patch.object(disk, "_BLOCK_BYTES", 40)
def _load_and_train(source, target, folder, sharding, **options):
    """Return the rows as they were loaded, and as they were saved after more steps."""
    model, dense = build(folder, sharding, _sharded, seed=dist.get_world_size())
    with TrainPipelineBase(model, dense, "cpu", **options) as pipeline:
        if source:
            load_checkpoint(source, pipeline, position=False)
        loaded, batches = rows_of(model), iter(make_batches(seed=dist.get_rank(), size=2))
        for _ in range(9):
            pipeline.progress(batches)
        save_checkpoint(target, pipeline)
        return loaded, rows_of(model)


def test_any_sharding_loads_into_any_other(one_rank, two_ranks, three_ranks, tmp_path):
    source = saved = None
    for at, (ranks, sharding, on_disk) in enumerate(
        [
            (two_ranks, "row_wise", True),
            (three_ranks, "row_wise", False),
            (two_ranks, "table_wise", True),
            (two_ranks, "row_wise", True),
            (one_rank, None, False),
        ]
    ):
        target, folder = tmp_path / f"saved {at}", tmp_path / f"tables {at}" if on_disk else None
        loaded, now = ranks.run(_load_and_train, source, target, folder, sharding)[-1]
        assert_identical(loaded, saved or loaded)
        source, saved = target, now


def _loads_version_1(folder):
    for name in ("one-rank", "two-ranks"):
        saved = Path(programs.__file__).with_name("0346f6b") / name
        load_checkpoint(saved, whole := programs.dlrm())
        model = shard(programs.dlrm(**programs.on_disk(folder / name)), "cpu", sharding="row_wise")
        load_checkpoint(saved, model)
        assert_identical(rows_of(model), rows_of(whole))


def test_version_1_loads_into_row_wise_shards(three_ranks, tmp_path):
    three_ranks.run(_loads_version_1, tmp_path)


def _other_sharding_inside_a_window(folder):
    _load_and_train(None, folder, None, "row_wise", accumulate=2)
    with pytest.raises(CheckpointError, match="now sharded in another way"):
        _load_and_train(folder, folder, None, "table_wise", accumulate=2)


def test_held_gradients_of_another_sharding_are_refused(two_ranks, tmp_path):
    two_ranks.run(_other_sharding_inside_a_window, tmp_path)


def _alone(table):
    model = torch.nn.ModuleList([EmbeddingTables([table]), torch.nn.Linear(1, 1)])
    return TrainPipelineBase(model, torch.optim.SGD(model.parameters()), "cpu"), model


@pytest.mark.slow
def test_a_table_passes_through_in_blocks(tmp_path):
    pipeline, _ = _alone(table := Table("a", 200_000, 64))
    save_checkpoint(tmp_path, pipeline)
    _, model = _alone(table)
    tracemalloc.start()
    load_checkpoint(tmp_path, model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 8 << 20 < peak < 200_000 * 64 * 4 / 2


@pytest.mark.parametrize("rows", [None, 5000], ids=["growing", "fixed"])
@pytest.mark.parametrize("placement", ["device", "disk"])
def test_a_table_of_several_blocks_keeps_every_row(rows, placement, tmp_path):
    def start(name):
        options = {"path": tmp_path / name, "cache_bytes": 2**25} if placement == "disk" else {}
        return _alone(Table("a", rows, 1024, placement=placement, **options))

    (pipeline, model), ids = start("first"), torch.arange(5000)
    assert len(ids) > 2 * snapshot.rows_per_block(1024)
    model[0](KeyedIds(["a"], ids, lengths=torch.ones_like(ids))).values().square().sum().backward()
    save_checkpoint(tmp_path / "saved", pipeline)
    load_checkpoint(tmp_path / "saved", loaded := start("second")[1])
    assert_identical(loaded[0].ids("a"), ids)
    assert_identical(loaded[0].read("a", ids), model[0].read("a", ids))


def test_rows_change_their_type_where_that_loses_no_row(tmp_path):
    on_disk = {"placement": "disk", "cache_bytes": 999}
    pipeline, wide = _alone(Table("a", 9, 3, path=tmp_path / "wide", **on_disk))
    save_checkpoint(tmp_path / "saved", pipeline)
    pipeline, narrow = _alone(Table("a", 9, 3, dtype=torch.bfloat16, path=tmp_path, **on_disk))
    load_checkpoint(tmp_path / "saved", narrow)
    assert_identical(narrow.state_dict()["0.a.weight"], wide.state_dict()["0.a.weight"].bfloat16())
    save_checkpoint(tmp_path / "saved", pipeline)
    with pytest.raises(CheckpointError, match="saved from bfloat16 files"):
        load_checkpoint(tmp_path / "saved", wide)

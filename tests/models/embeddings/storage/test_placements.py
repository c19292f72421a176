"""Every placement and cache size gives the bits of a table in memory."""

import copy
import json
import re
import shutil
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from embedline.models import EmbeddingTables, KeyedIds, StorageError, Table, TableOptimizer
from embedline.models.embeddings.storage import cache_transfers
from embedline.models.embeddings.storage.disk import DiskFile
from tests.support.commands import ROOT, python
from tests.support.loops import (
    PIPELINES,
    assert_different,
    assert_identical,
    drain,
    outcome,
    plain_loop,
    reference,
    snapshot,
)
from tests.support.ranks import Ranks
from tests.support.tables import OPTIMIZERS, build, make_batches, placed, weights_of


def in_memory(name="base", optimizer="rowwise_adagrad"):
    model, dense = build(placed("device"), optimizer)
    return outcome(reference(name, model, dense, make_batches()), model, dense)


def pipelined(name, tables, optimizer="rowwise_adagrad", **options):
    model, dense = build(tables, optimizer)
    try:
        with PIPELINES[name](model, dense, "cpu", **options) as pipeline:
            return outcome(drain(pipeline, make_batches()), model, dense), model
    finally:
        model.embeddings.close()


@pytest.mark.pairwise
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    "placement", ["device", "host", "cached", "disk", ("disk", "device", "cached")], ids=str
)
@pytest.mark.parametrize("name", PIPELINES)
def test_equals_the_table_in_memory(name, placement, optimizer, tmp_path):
    actual, _ = pipelined(name, placed(placement, tmp_path, 50, optimizer), optimizer)
    assert_identical(actual, in_memory(name, optimizer))


@pytest.mark.slow
@pytest.mark.parametrize("ahead", [1, 3])
def test_every_cache_size_fits_or_says_what_would(ahead, tmp_path):
    expected, fitted = in_memory(), []
    for slots in [*range(1, 70, 3), 200, 1000]:
        tables = placed("disk", tmp_path / str(slots), slots)
        try:
            actual, _ = pipelined("prefetch", tables, prefetch_batches=ahead)
        except StorageError as error:
            had, wanted = map(int, re.search(r"from (\d+) to at least (\d+)", str(error)).groups())
            assert had == tables[0].cache_bytes < wanted
        else:
            assert_identical(actual, expected)
            fitted.append(slots)
    assert 4 < fitted[0] < 70


def test_the_size_that_the_error_names_is_enough(tmp_path):
    ids = KeyedIds(["a"], torch.arange(10), lengths=torch.tensor([10]))

    def look_up(budget):
        return EmbeddingTables([Table("a", 99, 4, placement="host", cache_bytes=budget)])(ids)

    with pytest.raises(StorageError, match=r"holds 0 rows.* need 10.* at least 420 "):
        look_up(1)
    with pytest.raises(StorageError):
        look_up(419)
    assert look_up(420).values().shape == (1, 4)


def test_the_staged_copies_of_a_gpu_cache():
    with mock.patch.object(cache_transfers, "_in_place", lambda tensor: False):
        assert_identical(pipelined("prefetch", placed("cached", slots=50))[0], in_memory())


@pytest.mark.slow
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sets(st.integers(0, 39), max_size=5), st.integers(0, 2)), max_size=40))
def test_the_cache_keeps_leased_rows_and_loses_no_change(script):
    module = EmbeddingTables(
        [Table("a", 40, 1, placement="host", cache_bytes=15 * 26)], TableOptimizer("sgd")
    )
    store, expected, leases = module._stores["a"], weights_of(module)[0].clone(), []
    for wanted, kept in script:
        del leases[: len(leases) - min(kept, len(leases))]
        rows = np.array(sorted(wanted), np.int64)
        leases.append((rows, store.acquire(rows)))
        for rows, lease in leases:
            assert torch.equal(store.weight[lease.slots], expected[rows])
            store.weight[lease.slots] += 1
            expected[rows] += 1
            lease.mark_changed()
    assert torch.equal(weights_of(module)[0], expected)


def test_prefetch_does_all_reads_and_writes_on_its_lane_while_steps_go_on(tmp_path):
    model, dense = build(placed("disk", tmp_path, 70))
    batches, threads, stepped = iter(make_batches()), set(), threading.Event()

    def watched(method):
        def call(*args):
            threads.add((method.__name__, threading.current_thread().name))
            assert stepped.wait(20), "the step waited for a prefetch three batches ahead"
            return method(*args)

        return call

    with PIPELINES["prefetch"](model, dense, "cpu", prefetch_batches=3) as pipeline:
        pipeline.progress(batches)
        pipeline.synchronize()
        with mock.patch.multiple(
            DiskFile, read=watched(DiskFile.read), write=watched(DiskFile.write)
        ):
            for _ in range(3):
                pipeline.progress(batches)
            stepped.set()
            drain(pipeline, batches)
    assert threads == {("read", "embedline-prefetch"), ("write", "embedline-prefetch")}


def test_hit_rate_and_traffic(tmp_path):
    table = Table("a", 99, 4, placement="disk", cache_bytes=2 * 38, path=tmp_path)
    module = EmbeddingTables([table], TableOptimizer("sgd"))
    for rows in ([1, 1, 2], [2], [3, 4]):
        ids = KeyedIds(["a"], torch.tensor(rows), lengths=torch.tensor([len(rows)]))
        module(ids).values().sum().backward()
    stats = module.cache_stats()["a"]
    assert (stats.capacity_rows, stats.hits, stats.misses, stats.hit_rate) == (2, 1, 4, 0.2)
    assert (stats.bytes_read, stats.bytes_written) == (4 * 16, 2 * 16)


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["cached", "disk"])
def test_evaluation_and_loading_in_mid_epoch(placement, tmp_path):
    def run(tables, loop):
        model, dense = build(tables)
        start, scores = snapshot(model.state_dict()), []

        def between():
            model.eval()
            scores.extend(model(batch)[0] for batch in make_batches(8, seed=1))  # graphs are kept
            model.train()
            if len(scores) == 40:
                model.load_state_dict(start)

        return outcome([loop(model, dense, between), scores], model, dense)

    def with_prefetch(model, dense, between):
        with PIPELINES["prefetch"](model, dense, "cpu", prefetch_batches=2) as pipeline:
            return drain(pipeline, make_batches(), between)

    expected = run(placed("device"), lambda m, o, b: plain_loop(m, o, make_batches(), after_step=b))
    assert_identical(run(placed(placement, tmp_path, 60), with_prefetch), expected)


def test_the_state_of_a_cached_table_is_of_one_step():
    model, dense = build(placed("cached", slots=30))
    state = model.embeddings.state_dict()
    before = snapshot(state)
    plain_loop(model, dense, make_batches())
    assert_identical(dict(state), before)


def test_a_kept_loss_does_not_keep_the_files_locked(tmp_path):
    model, _ = build(placed("disk", tmp_path))
    loss = model(make_batches(1)[0])[0]
    loss.backward()
    del model, _
    assert EmbeddingTables(placed("disk", tmp_path)).state_dict()["a.steps"] == 1


def test_a_cache_larger_than_memory_is_refused(tmp_path):
    table = Table("a", 10**10, 256, placement="disk", cache_bytes=2**50, path=tmp_path)
    with pytest.raises(StorageError, match="Lower its cache_bytes"):
        EmbeddingTables([table]).open()


def test_closing_with_batches_in_flight(tmp_path):
    model, dense = build(placed(("disk", "cached", "disk"), tmp_path, 60))
    with PIPELINES["prefetch"](model, dense, "cpu", prefetch_batches=2) as pipeline:
        outputs = drain(
            pipeline, make_batches(), lambda: (pipeline.synchronize(), model.embeddings.close())
        )
    assert_identical(outcome(outputs, model, dense), in_memory())


def test_a_scheduler_reaches_the_tables_also_after_loading():
    model, optimizer = build(placed("device"))
    optimizer.load_state_dict(optimizer.state_dict())
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0)
    before = snapshot(weights_of(model.embeddings))
    plain_loop(model, optimizer, make_batches(1))
    assert_identical(weights_of(model.embeddings), before)
    optimizer.param_groups[-1]["lr"] = 0.1
    plain_loop(model, optimizer, make_batches(1))
    assert_different(weights_of(model.embeddings), before)


def test_to_moves_only_what_the_placement_says(tmp_path):
    module = EmbeddingTables(
        [
            *placed(("device", "host", "disk"), tmp_path),
            Table("d", 9, 4, placement="host", cache_bytes=999),
        ]
    )
    module.open()
    module.double().to("meta").open()
    places = [store.weight.device.type for store in module._stores.values()]
    assert places == ["meta", "cpu", "cpu", "meta"]
    assert {store.weight.dtype for store in module._stores.values()} == {torch.float32}


def test_copies_and_wrong_shapes(tmp_path):
    model, dense = build(placed(("device", "cached", "host")))
    plain_loop(model, dense, make_batches(3))
    twin, state = copy.deepcopy(model), snapshot(model.state_dict())
    plain_loop(model, dense, make_batches(3))
    assert_identical(twin.state_dict(), state)
    with pytest.raises(ValueError, match=r"c.weight has the shape \(3, 3\).*No table was changed"):
        twin.load_state_dict({**model.state_dict(), "embeddings.c.weight": torch.ones(3, 3)})
    assert_identical(twin.state_dict(), state)
    with pytest.raises(StorageError, match="cannot be copied"):
        copy.deepcopy(EmbeddingTables(placed("disk", tmp_path)))


def test_initial_rows_are_uniform_and_fixed_by_the_file_format():
    weight, other = weights_of(EmbeddingTables([Table(n, 10_000, 16) for n in "ab"], seed=0))
    assert weight.abs().max() <= 0.01 and weight.std() == pytest.approx(0.01 / 3**0.5, rel=0.01)
    correlations = torch.cat([weight, weight.roll(1, 0), other], 1).T.corrcoef() - torch.eye(48)
    assert correlations.abs().max() < 0.05
    assert weight[1234, :3].view(torch.int32).tolist() == [-1156802335, 941746094, -1154485177]


def test_files_are_continued_by_a_later_model(tmp_path):
    expected, dense = build(placed("device"), "adam")
    plain_loop(expected, dense, make_batches())
    model, dense = build(placed("disk", tmp_path, 50, "adam"), "adam")
    plain_loop(model, dense, make_batches())
    del model, dense  # that flushes
    later = EmbeddingTables(placed("disk", tmp_path, 50, "adam"), TableOptimizer("adam"), seed=99)
    assert_identical(later.state_dict(), expected.embeddings.state_dict())


def test_a_100_gb_table_starts_at_once(tmp_path):
    table = Table("a", 400_000_000, 64, placement="disk", cache_bytes=1 << 20, path=tmp_path)
    module = EmbeddingTables([table], TableOptimizer("sgd", 1.0))
    ids = KeyedIds(["a"], torch.tensor([0, 399_999_999]), lengths=torch.tensor([1, 1]))
    first = module(ids).values()
    first.sum().backward()
    module.close()
    assert torch.equal(module(ids).values(), first - 1)
    size = (tmp_path / "a.rows").stat()
    assert size.st_size > 100e9 and size.st_blocks * 512 < 1e7
    with pytest.raises(StorageError, match="save_checkpoint"):
        module.state_dict()
    with pytest.raises(StorageError, match='placement="disk"'):
        EmbeddingTables([Table("a", 10**12, 64)]).open()


@pytest.mark.slow
def test_rows_past_32_bits_are_their_own(tmp_path):
    table = Table("a", 2**32 + 2, 4, placement="disk", cache_bytes=1 << 16, path=tmp_path)
    module = EmbeddingTables([table], TableOptimizer("sgd", 1.0))
    ids = KeyedIds(["a"], torch.tensor([1, 2**32 + 1]), lengths=torch.tensor([1, 1]))
    first = module(ids).values()
    first[1].sum().backward()
    assert torch.equal(module(ids).values(), first - torch.tensor([[0], [1]]))


def rewrite(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda at: rewrite(at / "a.json", format_version=3), "format version 3"),
        (lambda at: rewrite(at / "a.json", dim=16), "holds a table with .*'dim': 16"),
        (lambda at: (at / "a.json").write_text("{"), "missing or damaged"),
        (lambda at: (at / "a.json").unlink(), "missing or damaged"),
        (lambda at: (at / "a.rows").unlink(), "Cannot open .*a.rows"),
        (lambda at: (at / "a.rows").write_bytes(b""), "has 0 bytes"),
        (lambda at: (at / "a.dirty").touch(), "ended without a flush.*delete"),
    ],
)
def test_files_that_do_not_fit_are_refused_and_left_alone(damage, message, tmp_path):
    pipelined("base", placed("disk", tmp_path))
    damage(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(StorageError, match=message):
        EmbeddingTables(placed("disk", tmp_path)).open()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


TRAIN = """
import sys
from tests.support.loops import plain_loop
from tests.support.tables import build, make_batches, placed
model, dense = build(placed("disk", sys.argv[1], 30))
plain_loop(model, dense, make_batches())
"""


def _open_elsewhere(folder):
    with pytest.raises(StorageError, match="in use by another process"):
        EmbeddingTables(placed("disk", folder)).open()


def test_a_second_process_is_refused(one_rank, tmp_path):
    first = EmbeddingTables(placed("disk", tmp_path))
    first.open()
    one_rank.run(_open_elsewhere, tmp_path)


@pytest.mark.slow
def test_exit_flushes(tmp_path):
    python("-c", TRAIN, tmp_path, quick=False)
    expected = {
        k[len("embeddings.") :]: v for k, v in in_memory()["weights"].items() if "embeddings" in k
    }
    assert_identical(dict(EmbeddingTables(placed("disk", tmp_path)).state_dict()), expected)


_alive_until_killed = []


def _train_and_stay(folder):
    _alive_until_killed.extend(build(placed("disk", folder, 30)))
    plain_loop(*_alive_until_killed, make_batches())


@pytest.mark.slow
def test_the_files_of_a_killed_process_are_refused(tmp_path):
    with Ranks(1) as process:  # leaving it sends SIGKILL
        process.run(_train_and_stay, tmp_path)
    with pytest.raises(StorageError, match="ended without a flush"):
        EmbeddingTables(placed("disk", tmp_path)).open()


FULL = """
import os, sys
from embedline.models import StorageError
from tests.support.loops import assert_identical, plain_loop
from tests.support.tables import build, make_batches, placed

batches, filler = make_batches(rows=5000), sys.argv[1] + "/filler"
expected, dense = build(placed("device", rows=5000))
plain_loop(expected, dense, batches)
model, dense = build(placed("disk", sys.argv[1], 30, rows=5000))
model.embeddings.open()
with open(filler, "wb", buffering=0) as file:
    file.write(bytes(4 << 20))
for batch in batches:
    try:
        plain_loop(model, dense, [batch])
    except StorageError as error:
        print(error)
        os.remove(filler)
        plain_loop(model, dense, [batch])
assert_identical(model.state_dict(), expected.state_dict())
"""


@pytest.mark.slow
def test_a_full_disk_is_a_clear_error_and_loses_nothing(tmp_path):
    mounted = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=2m none "$0" && "$@"',
        tmp_path,
    ]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], check=False).returncode:
        pytest.skip("cannot mount a small file system")
    result = subprocess.run(
        [*mounted, sys.executable, "-c", FULL, tmp_path],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    assert "The disk is full" in result.stdout and ".rows" in result.stdout

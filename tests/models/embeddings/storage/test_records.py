"""Scattered rows of a file, moved in spans."""

import errno
import os

import numpy as np
import pytest

from embedline.models import EmbeddingTables, StorageError, Table
from embedline.models.embeddings.storage import cache, records
from embedline.models.embeddings.storage.initial_values import InitialValues
from tests.support.loops import assert_identical, plain_loop
from tests.support.tables import build, make_batches, placed

ROWS, INITIAL = 2000, InitialValues(seed=3, scale=0.5)


@pytest.mark.parametrize("dim", [1, 64, 17_000])
def test_spans_leave_the_rows_between_them_alone(tmp_path, dim):
    random, count = np.random.default_rng(dim), ROWS if dim < 100 else 9
    weight, state = np.empty((count, dim), np.float32), np.zeros((count, 1), np.uint32)
    INITIAL.draw_all(weight)
    weight = weight.view(np.uint32)
    with open(tmp_path / "rows", "w+b") as file:
        file.truncate(4 * count * (dim + 1))
        for share, is_sorted in [(1, True), (0.5, True), (0.1, True), (0.5, False), (0, True)]:
            rows = np.flatnonzero(random.random(count) < share)
            rows = rows if is_sorted else random.permutation(rows)
            weight[rows] += 1
            state[rows] += 1
            assert not records.write_rows(file.fileno(), INITIAL.recipe, rows, weight, state, rows)
            for rows in (np.arange(count), np.arange(count)[::-3].copy(), np.arange(0, count, 3)):
                found = np.empty_like(weight[rows]), np.empty_like(state[rows])
                at = np.arange(len(rows))
                assert not records.read_rows(file.fileno(), INITIAL.recipe, rows, *found, at)
                assert (found[0] == weight[rows]).all() and (found[1] == state[rows]).all()


def test_near_rows_share_a_call():
    rows = np.array([0, 1, 9, 100, 99, 200, 201, 202, 203])
    assert records._spans(rows, 10, 256)[:, :2].tolist() == [[0, 2], [3, 3], [4, 4], [5, 8]]
    assert records._spans(rows[5:], 3, 256).tolist() == [[0, 2, 51200, 768], [3, 3, 51968, 256]]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no /dev/full")
def test_a_full_disk_is_an_error_and_no_signal():
    rows, values = np.array([0, 1, 5]), np.ones((6, 2), np.uint32)
    with open("/dev/full", "r+b") as file:
        number = records.write_rows(file.fileno(), INITIAL.recipe, rows, values, values, rows)
    assert number == errno.ENOSPC


def test_tables_on_several_threads_give_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "threads_for", lambda work: 3)
    models = [build(placed(placement, tmp_path)) for placement in ("device", "disk")]
    for model, dense in models:
        plain_loop(model, dense, make_batches(8))
    assert_identical(*(model.state_dict() for model, _ in models))


def test_a_failure_on_one_thread_leaves_no_row_pinned(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "threads_for", lambda work: 3)
    tables = [Table(n, 99, 4, placement="disk", cache_bytes=400, path=tmp_path) for n in "abcd"]
    module = EmbeddingTables(tables)
    stores, fits = list(module._stores.values()), np.arange(8)
    with pytest.raises(StorageError, match="table 'c' holds"):
        cache.acquire_all(stores, [fits, fits, np.arange(50), fits])
    assert len(cache.acquire_all(stores, [fits + 50] * 4)) == 4

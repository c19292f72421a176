"""The three placements with the model on a GPU. These need torch and Numba, but no TorchRec."""

import pytest
import torch

from tests.support.loops import PIPELINES, assert_identical, drain, outcome, reference, snapshot
from tests.support.tables import OPTIMIZERS, build, make_batches, placed

pytestmark = pytest.mark.gpu


def on_gpu(name, tables, optimizer, **options):
    model, dense = build(tables, optimizer, wrap=lambda model: model.cuda())
    with PIPELINES[name](model, dense, "cuda", **options) as pipeline:
        return outcome(drain(pipeline, make_batches()), model, dense), model


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    "placement", ["device", "host", "cached", "disk", ("disk", "device", "host")], ids=str
)
@pytest.mark.parametrize("name", PIPELINES)
def test_matches_the_cpu(name, placement, optimizer, tmp_path):
    model, dense = build(placed("device"), optimizer)
    expected = snapshot(reference(name, model, dense, make_batches()))
    actual, _ = on_gpu(name, placed(placement, tmp_path, 60, optimizer), optimizer)
    torch.testing.assert_close(actual["outputs"], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("cached", "uncached"), [("cached", "device"), ("disk", "host")])
def test_a_cache_changes_no_bit(cached, uncached, tmp_path):
    actual, _ = on_gpu("prefetch", placed(cached, tmp_path, 60, "adam"), "adam", prefetch_batches=2)
    assert_identical(actual, on_gpu("base", placed(uncached), "adam")[0])


def test_host_tables_stay_on_the_host(tmp_path):
    _, model = on_gpu("sparse_dist", placed(("device", "host", "cached")), "adam")
    state = model.embeddings.state_dict()
    for part in ("weight", "optimizer_state"):
        assert [state[f"{name}.{part}"].is_cuda for name in "abc"] == [True, False, False]

from dataclasses import replace
from functools import partial

import pytest
import torch

from embedline.bench.measuring.meters import PeakMemory
from embedline.bench.reporting import report
from embedline.bench.settings import WORKLOADS, Settings
from embedline.bench.training.loops import StaleLoop
from tests.support import toy
from tests.support.loops import assert_identical, drain, outcome, plain_loop

WORKLOAD = replace(WORKLOADS["small"], ranks=2, batch_size=100)
SETTINGS = Settings(
    "small", WORKLOAD, "dlrm", None, "cpu", (), peers=True, compare_freeing=False,
    accelerate=False, prefetch_batches=1, table_dir=None, threads=None,
    steps=2, memory_steps=2, rounds=3, seed=0,
)  # fmt: skip


def run(name, source, rounds, loss=0.5, **identity):
    facts = {"losses": [loss, 1.0], "lanes": {}, "calls": [], "timeline": [None]}
    return {
        "name": name,
        "source": source,
        "pipeline": "sparse-dist" if source != "plain" else "",
        "free_tensors": True,
        "variant": "",
        "micro_batches": 1,
        "balanced": False,
        "autocast": False,
        "rounds": [{"readings": r, "total": sum(r), **facts} for r in rounds],
        **identity,
    }


def time_pass(runs, device="cpu", **timing):
    """What the ranks return. A step needs 2 ms for float32 products, and 1 ms for its tables."""
    rounds = len(runs[0]["rounds"])
    usual = {"ended_by": "rounds", "rounds": rounds, "seconds": 1, "in_blocks": False, "steps": 2}
    return {
        "runs": runs,
        "timing": {**usual, **timing},
        "machine": {"float32_flops": 1e9, "bfloat16_flops": 2e9, "bytes_per_second": 1e9},
        "work": {"flops": 2e6, "bytes": 1e6},
        "environment": {"device": device, "threads_per_rank": 1, "packages": {}},
        "data_rows": None,
        "own_batches": False,
        "loader_seconds": 0,
    }


def build(loss):
    runs = [
        run("plain loop", "plain", [[1, 1]] * 3),
        run("ours", "embedline", [[10, 10], [10, 30], [5, 5]], loss),
        run("torchrec.TrainPipelineSparseDist", "torchrec", [[20, 20], [20, 20], [15, 15]]),
    ]
    return report.build(SETTINGS, {"time": time_pass(runs), "memory": {"runs": runs}})


def test_ratios_pair_the_rounds():
    row = build(0.5)["results"][1]
    assert (row["speedup"], row["speedup_range"]) == (2, [1, 3])
    assert (row["runtime_median_ms"], row["runtime_p90_ms"]) == (10, 20)
    assert row["samples_per_second"] == 200 / 0.010


@pytest.mark.parametrize(("loss", "ok"), [(0.5, True), (0.5 + 1e-9, False), (float("nan"), False)])
def test_a_cpu_loss_must_be_the_same_bits(loss, ok):
    assert build(loss)["ok"] == ok


def test_the_stale_reference_is_one_step_stale():
    build_model = partial(
        toy.build, lambda m, batch: m.table(batch["ids"]) * m.table(batch["more"])
    )
    model, optimizer = build_model()
    outputs = plain_loop(model, optimizer, toy.make_batches(), stale_from=0)
    expected = outcome(outputs, model, optimizer)
    model, optimizer = build_model()
    outputs = drain(StaleLoop(model, optimizer, torch.device("cpu"), ["table"]), toy.make_batches())
    assert_identical(outcome(outputs, model, optimizer), expected)


@pytest.mark.slow
def test_the_memory_meter_sees_a_passing_peak_once():
    size, meter = 256 * 2**20, PeakMemory(torch.device("cpu"))
    meter.mark()
    torch.ones(size, dtype=torch.uint8)
    meter.mark()
    meter.mark()
    with_peak, without = meter.readings()
    assert without < size / 2 < with_peak

"""The benchmark on machines other than this one: with a GPU, a bad driver, or no Linux."""

import json
import os
import sys
from dataclasses import replace

import pytest
import torch

from embedline.bench import host
from embedline.bench.measuring import worker
from embedline.bench.measuring.meters import PeakMemory
from embedline.bench.modes import sweep
from embedline.bench.reporting import comparison, page, report
from embedline.bench.settings import BenchError, Setup
from embedline.bench.training import subjects
from embedline.cli import main
from embedline.models import Table
from tests.bench.measuring.test_measuring import SETTINGS, WORKLOAD, time_pass
from tests.support.tables import make_batches

CUDA, MIB = torch.device("cuda", 0), 2**20


class Allocator:
    """The counters of torch's allocator. A block that a stream holds is active, not allocated."""

    def __init__(self, monkeypatch, allocated, held, cached):
        self.allocated, self.held, self.reserved = allocated, held, allocated + held + cached
        self.reset_peak_memory_stats()
        for name in ("memory_stats", "reset_peak_memory_stats", "empty_cache", "synchronize"):
            monkeypatch.setattr(torch.cuda, name, getattr(self, name))

    def _now(self):
        active = self.allocated + self.held
        self.reserved = max(self.reserved, active)
        return {"allocated": self.allocated, "active": active, "reserved": self.reserved}

    def allocate_and_free(self, size, held):
        self.allocated += size
        self.peaks = {name: max(self.peaks[name], now) for name, now in self._now().items()}
        self.allocated -= size
        self.held += size * held

    def memory_stats(self):
        return {f"{name}_bytes.all.peak": peak for name, peak in self.peaks.items()}

    def reset_peak_memory_stats(self):
        self.peaks = self._now()

    def synchronize(self):
        self.held = 0

    def empty_cache(self):
        self.reserved = self.allocated + self.held


def test_gpu_memory_counts_held_blocks_and_nothing_of_the_last_row(monkeypatch):
    allocator = Allocator(monkeypatch, allocated=1000, held=70, cached=500)
    meter = PeakMemory(CUDA)
    meter.mark()
    for held in (True, False):
        allocator.allocate_and_free(100, held)
        allocator.allocate_and_free(30, held)
        allocator.synchronize()
        meter.mark()
    assert meter.readings() == [130, 100] and meter.reserved_bytes() == 130


@pytest.mark.parametrize("source", ["premade", "on the fly", "own"])
@pytest.mark.parametrize("device", [CUDA, torch.device("cpu")], ids=str)
def test_every_row_gets_pinned_batches_on_a_gpu(source, device, monkeypatch, tmp_path):
    def pin_memory(tensor):
        copy = tensor.clone()
        copy.was_pinned = True
        return copy

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    model = torch.nn.Linear(1, 1)
    made = model, torch.optim.SGD(model.parameters()), make_batches() if source == "own" else None
    monkeypatch.setattr(subjects, "_load_factory", lambda spec: lambda: made)
    workload = replace(WORKLOAD, on_the_fly=source == "on the fly")
    settings = replace(SETTINGS, model="mine:make", workload=workload)
    setup = Setup(device, 0, 1, 4, 13, (Table("a", 10, 4),))
    with subjects.SubjectFactory(settings, setup, tmp_path).build("") as subject:
        for batch in subject.feed(3, lambda: None):
            ids = batch.sparse_features
            for tensor in (batch.dense_features, batch.labels, ids.values(), ids.lengths()):
                assert hasattr(tensor, "was_pinned") == (device == CUDA)


def test_a_gpu_with_an_unusable_driver_is_not_chosen(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert worker.choose_device(replace(SETTINGS, device="auto"), 1).type == "cpu"
    with pytest.raises(BenchError, match="Check the driver"):
        worker.choose_device(replace(SETTINGS, device="cuda"), 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert worker.choose_device(replace(SETTINGS, device="auto"), 1) == CUDA


def result_on(device, memory):
    """A report of one of our rows and its twin that frees nothing, beside the two references."""

    def runs(measured):
        rows = [
            ("plain loop", "plain", True),
            ("ours", "embedline", True),
            ("ours (no freeing)", "embedline", False),
            ("torchrec.TrainPipelineSparseDist", "torchrec", True),
        ]
        same = {"pipeline": "", "variant": "", "micro_batches": 1}
        same.update(autocast=False, balanced=False)
        same["rounds"] = [measured]
        return [{"name": n, "source": s, "free_tensors": f, **same} for n, s, f in rows]

    measured = {"readings": [1, 1], "total": 2, "losses": [1], "lanes": {}, "calls": []}
    timed = time_pass(runs(measured), device)
    return report.build(SETTINGS, {"time": timed, "memory": {"runs": memory and runs(memory)}})


@pytest.mark.parametrize(
    ("device", "memory", "shown"),
    [
        ("H100", {"readings": [3 * MIB], "reserved_bytes": 20 * MIB}, "3.0 MiB, 20.0 MiB reserved"),
        ("cpu", None, "not measured"),
    ],
)
def test_every_view_shows_reserved_or_unmeasured_memory(device, memory, shown):
    result = result_on(device, memory)
    assert result["ok"] and f"Memory (P90): {shown} " in report.render(result)
    assert shown in page.render(result, {})
    assert shown in sweep.render({"size": "rows", "reports": [result]})
    assert "no regression" in comparison.render(comparison.compare(result, result))


@pytest.mark.parametrize(("device", "regressions"), [("cpu", ["more memory"]), ("H100", [])])
def test_version_1_is_compared_only_in_what_it_measured_alike(device, regressions, tmp_path):
    old = {**result_on(device, {"readings": [10 * MIB]}), "format_version": 1}
    for row in old["results"]:
        del row["memory_reserved_bytes"]
    (tmp_path / "old.json").write_text(json.dumps(old))
    new = result_on(device, {"readings": [20 * MIB]})
    row = comparison.compare(comparison.load(tmp_path / "old.json", SETTINGS), new)[0]
    assert (row["speed"], row["regressions"]) == (1, regressions)
    assert row["is_relative"] == (device == "cpu")


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--soak", "--soak"),
        ("--reader", "--reader"),
        ("--workload disk-cold", "page cache"),
        ("--workload slow-link", "slow link"),
    ],
)
def test_what_needs_linux_is_refused_by_name(flags, name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert main(["bench", *flags.split()]) == 2
    error = capsys.readouterr().err
    assert name in error and "needs Linux" in error


def passes_without_linux(folder):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("sched_getaffinity", "posix_fadvise"):
            patch.delattr(os, name)
        patch.setattr(host, "RESET_PEAK", folder / "missing")
        workload = replace(WORKLOAD, ranks=1, tables=2, rows=20, warmup=1)
        settings = replace(SETTINGS, workload=workload, pipelines=("base",), peers=False, rounds=1)
        run = worker.Pass(settings, torch.device("cpu"), 0, folder)
        return report.build(settings, {"time": run.time(), "memory": run.memory()})


def test_without_linux_it_still_times_the_pipelines(one_rank, tmp_path):
    (result,) = one_rank.run(passes_without_linux, tmp_path)
    assert result["ok"] and result["environment"]["cores"] == os.cpu_count()
    assert "Memory: not measured. On a CPU that needs Linux" in report.render(result)

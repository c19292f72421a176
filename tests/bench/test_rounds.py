"""Blocks, intervals, autocast, the floor and the tour. The times are made up, or not looked at."""

import importlib.util
import io
import json
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from embedline.bench import command, host, ratios
from embedline.bench.measuring import launch, stepping, stored, worker
from embedline.bench.reporting import report
from embedline.bench.settings import WORKLOADS
from embedline.bench.training import work
from embedline.bench.training.contenders import contenders
from embedline.cli import main
from embedline.models import DLRM, Table
from tests.bench.measuring.test_measuring import SETTINGS, WORKLOAD, run, time_pass

OPEN_ENDED = replace(SETTINGS, time_limit=60, pipelines=("sparse-dist",))
OURS, PEER = "TrainPipelineSparseDist", "torchrec.TrainPipelineSparseDist"


def made_up(settings, step_ms, rounds=6):
    """The result of both passes, where `step_ms(row, round)` gives each time."""
    runs = [
        run(rounds=[[step_ms(row, n)] for n in range(rounds)], **stored.contender_to_json(row))
        for row in contenders(settings)
    ]
    timed = time_pass(runs, ended_by="precision", in_blocks=True)
    timed["stale_losses"] = {each["name"]: [0.5, 1.0] for each in runs}
    return {"time": timed, "memory": {"runs": runs}}


def rows_of(settings, passes):
    return {row["name"]: row for row in report.build(settings, passes)["results"]}


@pytest.mark.parametrize(
    ("count", "ends"), [(1, [1, 1]), (8, [1, 8]), (9, [2, 8]), (100, [40, 61])]
)
def test_the_interval_is_that_of_the_sign_tests_tables(count, ends):
    assert ratios.interval(range(count, 0, -1)) == ends


@pytest.mark.parametrize(
    ("noise", "rounds", "seconds", "why"),
    [
        (0, 5, 1, None),
        (0, 6, 1, "precision"),
        (1, 6, 59, None),
        (1, 6, 60, "time limit"),
        (1, 2, 60, None),
    ],
)
def test_a_run_ends_when_every_interval_is_narrow_or_time_is_up(noise, rounds, seconds, why):
    def step_ms(row, n):  # a drift of the machine cancels out
        return (1 + n) * (10 + noise * n * (row.source == "embedline"))

    runs = made_up(OPEN_ENDED, step_ms, rounds)["time"]["runs"]
    assert ratios.why_to_stop(OPEN_ENDED, runs, seconds) == why
    assert ratios.why_to_stop(SETTINGS, runs, seconds) == ("rounds" if rounds >= 3 else None)


def test_a_loader_gains_nothing_from_a_pause(monkeypatch):
    slept = []
    clock = mock.Mock(sleep=slept.append, perf_counter=lambda: sum(slept))
    monkeypatch.setattr(stepping, "time", clock)
    loader = stepping.SlowLoader(1)
    for action in "resume wait pause wait wait resume wait wait".split():  # noqa: SIM905
        getattr(loader, action)()
    assert slept == [1, 1, 1, 3, 1]


def test_a_row_under_autocast_is_set_against_peers_and_a_floor_of_its_precision():
    settings = replace(OPEN_ENDED, compare_autocast=True)
    times = {OURS: 12, f"{OURS} (bfloat16)": 8, PEER: 24, f"{PEER} (bfloat16)": 4}
    rows = rows_of(settings, made_up(settings, lambda row, n: times.get(row.name, 1)))
    full, half = rows[OURS], rows[f"{OURS} (bfloat16)"]
    assert (full["speedup"], full["floor_ms"], full["times_floor"]) == (2, 3, 4)
    assert (half["speedup"], half["floor_ms"], half["times_floor"]) == (0.5, 2, 4)
    assert report.ratio(half, "speed_against_float32") == [1.5] * 3


@pytest.mark.parametrize(
    ("name", "block", "loss", "matches"),
    [
        (OURS, 5, 0.5 + 1e-9, False),
        (f"{OURS} (bfloat16)", 5, 0.5 + 1e-9, False),
        (f"{OURS} (2 micro-batches)", 0, 0.501, False),
        (f"{OURS} (2 micro-batches)", 5, 0.6, True),
        (f"{OURS} (2 micro-batches, bfloat16)", 0, 0.501, True),
        ("plain loop (bfloat16)", 0, 0.51, False),
    ],
)
def test_exact_rows_are_checked_in_every_block_and_others_in_the_first(name, block, loss, matches):
    settings = replace(OPEN_ENDED, compare_autocast=True, micro_batches=2)
    passes = made_up(settings, lambda row, n: 1)
    (changed,) = (each for each in passes["time"]["runs"] if each["name"] == name)
    changed["rounds"][block]["losses"] = [loss, 1.0]
    assert rows_of(settings, passes)[name]["loss_matches"] == matches


def test_the_work_of_a_small_dlrm():
    workload = replace(WORKLOAD, tables=2, dim=4, ranks=2, batch_size=5)
    settings = replace(SETTINGS, workload=workload)
    model = DLRM([Table("a", 9, 4), Table("b", 9, 4)], bottom_mlp=(), top_mlp=(8,))
    bottom, pairs, top = 13 * 4, 3 * 4, (4 + 3) * 8 + 8
    assert work.count_flops(settings, model) == 2 * 10 * (2 * bottom + 3 * (pairs + top))
    ids = [[np.array([1, 2]), np.array([1])], [np.array([2, 3]), np.array([1])]]
    assert work.count_bytes(settings, ids) == 16 * (3 * (3 + 1) + 2 * 2 * 10)


def blocks(folder):
    workload = replace(WORKLOAD, tables=2, rows=20, dim=4, batch_size=8, top_mlp=(8,), warmup=1)
    settings = replace(
        SETTINGS, workload=workload, model="torchrec-dlrm", pipelines=("semi-sync",), steps=4,
        time_limit=0, rounds=2, compare_autocast=True,
    )  # fmt: skip
    with mock.patch.object(host, "free_bytes", lambda: 2**30):
        timed = worker.Pass(settings, torch.device("cpu"), 0, folder).time()
    return report.build(settings, {"time": timed, "memory": {"runs": None}})


def test_blocks_on_two_ranks_with_and_without_autocast(two_ranks, tmp_path):
    result = two_ranks.run(blocks, tmp_path)[0]
    rows = {row["name"]: row for row in result["results"]}
    assert result["ok"] and result["timing"]["in_blocks"]
    assert rows["torchrec.TrainPipelineSemiSync"]["error"]
    for name in ("plain loop", "TrainPipelineSemiSync", PEER):
        full, half = rows[name], rows[f"{name} (bfloat16)"]
        assert half["loss_matches"] and half["final_loss"] != full["final_loss"]
        assert len(half["round_mean_ms"]) == 2 and half["times_floor"] > 0
    assert "Ended by the time limit of 0 s" in report.render(result)


def test_free_memory_ends_at_a_containers_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(host, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    assert host.free_bytes() == 0
    (tmp_path / "meminfo").write_text("MemAvailable:   8 kB\n")
    (tmp_path / "memory.current").write_text("1000\n")
    for limit, free in ("max", 8192), ("3000", 2000):
        (tmp_path / "memory.max").write_text(f"{limit}\n")
        assert host.free_bytes() == free


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_progress_bar_needs_a_terminal(is_terminal, monkeypatch):
    monkeypatch.setattr(worker.dist, "get_rank", lambda: 0)
    monkeypatch.setattr(sys, "stderr", output := io.StringIO())
    output.isatty = lambda: is_terminal
    rows = contenders(OPEN_ENDED)
    assert list(worker._with_progress(rows, "round 1")) == rows
    assert ("round 1" in output.getvalue()) == is_terminal


@pytest.fixture
def launched(monkeypatch):
    """Ours loses where nothing waits, ties with the slow loader, and gains on two ranks."""

    def measure(settings):
        ours = {"small": [20] * 6, "slow-loader": [9, 11] * 3, "one-hot": [5] * 6}[settings.name]
        seen.append(settings)
        return made_up(settings, lambda row, n: ours[n] if row.source == "embedline" else 10)

    seen = []
    monkeypatch.setattr(launch, "measure", measure)
    return seen


def test_no_arguments_give_the_tour_with_its_ties_and_losses(launched, capsys):
    assert main(["bench"]) == 0
    text = capsys.readouterr().out
    assert [each.workload.ranks for each in launched] == [1, 1, 2]
    assert text.count("| Runtime (P90): ") == 9 + 9 + 10
    gains = text.split("What each change buys")[1]
    assert "import: a loss, 0.50x" in gains and "import: a tie, 1.01x (0.91-1.11)" in gains
    assert "Both together: a gain, 2.00x" in gains


def test_the_tour_gives_no_verdict_from_a_few_rounds(monkeypatch, capsys):
    monkeypatch.setattr(launch, "measure", lambda each: made_up(each, lambda row, n: 10, rounds=5))
    assert main(["bench", "--tour", "--rounds=5"]) == 0
    assert "import: too few rounds to tell, 1.00x" in capsys.readouterr().out


def test_without_torchrec_the_tour_has_the_plain_loop_as_its_baseline(launched, capsys):
    with mock.patch.object(command, "importlib", wraps=importlib) as imports:
        imports.util.find_spec = lambda name: None
        assert main(["bench", "--tour", "--rows=7", "--rounds=6", "--json"]) == 0
    output = capsys.readouterr()
    assert [case["baseline"] for case in json.loads(output.out)["cases"].values()] == [
        "plain loop"
    ] * 2
    assert "two ranks: left out" in output.err
    assert {(each.workload.rows, each.time_limit) for each in launched} == {(7, None)}


@pytest.mark.parametrize(
    ("flag", "duration"),
    [("--seed=0", (30, 3, 60)), ("--steps=7", (7, 3, None)), ("--rounds=7", (30, 7, None))],
)
def test_any_flag_gives_one_workload_and_a_count_fixes_its_rounds(flag, duration, launched):
    assert main(["bench", flag]) == 0
    (settings,) = launched
    assert settings.workload == WORKLOADS["small"]
    assert (settings.steps, settings.rounds, settings.time_limit) == duration

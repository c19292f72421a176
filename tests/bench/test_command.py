"""The benchmark, end to end and tiny. No test asserts a speed."""

import json
import os
import re
import subprocess
import sys

import pytest

from embedline.bench.measuring.link import slow_link
from embedline.bench.settings import BenchError
from embedline.cli import main
from tests.support.commands import ROOT, TORCHRUN, forked

SCRIPT = "bench/pipeline_bench.py"
SIZES = ["--rows=50", "--dim=8", "--batch-size=16", "--top-mlp=8", "--warmup=1"]
TINY = [*SIZES, "--steps=3", "--rounds=1"]
OURS = [
    "TrainPipelineBase",
    "TrainPipelineSparseDist",
    "TrainPipelineSemiSync",
    "PrefetchTrainPipelineSparseDist",
]


def bench(*flags, command=("-m", "tests.bench.time_only"), **options):
    report = json.loads(forked(*command, *TINY, *flags, "--json", **options).stdout)
    return report, {row["name"]: row for row in report["results"]}


@pytest.mark.slow
def test_rows_json_freeing_and_failing_peers(tmp_path):
    flags = ["--tables", 3, "--ranks", 2, "--compare-freeing", "--json", tmp_path / "out.json"]
    result = forked(SCRIPT, *TINY, *flags, "--rounds", 2, "--workload", "memory")
    report = json.loads((tmp_path / "out.json").read_text())
    rows = {row["name"]: row for row in report["results"]}
    assert (report["format_version"], report["ok"]) == (2, True)
    assert report["baseline"] == "torchrec.TrainPipelineSparseDist"
    for name in OURS:
        row = rf"^{name} +\| Runtime \(P90\): [\d.]+ ms +\| Memory \(P90\): [\d.]+ MiB +\| median"
        assert re.search(row + r".* samples/s +\| [\d.]+x \(.* ok$", result.stdout, re.MULTILINE)
        assert f"Freeing, {name}: " in result.stdout
        assert len(rows[name]["round_mean_ms"]) == 2
        is_exact = rows[name]["final_loss"] == rows["plain loop"]["final_loss"]
        assert is_exact == (name != "TrainPipelineSemiSync")
    assert re.search(r"torchrec.TrainPipelineSemiSync +\| failed: \w+Error", result.stdout)
    assert "row/s" not in result.stderr  # a progress bar needs a terminal


@pytest.mark.slow
def test_real_data_on_two_ranks_with_every_lane_running(criteo_file):
    flags = "--ranks=2", "--model=dlrm", "--pipelines=semi-sync,prefetch"
    report, rows = bench("--data", criteo_file, *flags)
    assert report["data_rows"] == (1 + 3 + 4) * 16 * 2
    lanes = {lane: at for name in OURS[2:] for lane, at in rows[name]["lanes"].items()}
    assert lanes == dict.fromkeys(["loader", "ids", "embeddings", "prefetch"], "thread")
    assert rows["torchrec.TrainPipelineSparseDist"]["loss_matches"]


@pytest.mark.slow
def test_under_torchrun_with_a_slow_loader_and_fsdp():
    flags = "--model=dcn --tables=2 --workload=slow-loader --wrap=always --pipelines=semi-sync"
    report, rows = bench(*flags.split(), "--no-peers", command=[*TORCHRUN, SCRIPT])
    assert report["settings"]["workload"]["ranks"] == 2 and report["loader_wait_ms"] > 0
    assert list(rows) == ["plain loop", "plain loop (FSDP)", "TrainPipelineSemiSync (FSDP)"]
    assert report["baseline"] == "plain loop"
    assert report["ok"] and rows["TrainPipelineSemiSync (FSDP)"]["loss_matches"]
    assert rows["plain loop (FSDP)"]["dense_bytes"] < 0.55 * rows["plain loop"]["dense_bytes"]


@pytest.fixture
def namespaces():
    try:
        with slow_link(2):
            pass
    except BenchError as error:
        pytest.skip(str(error))


@pytest.mark.slow
def test_on_two_hosts(namespaces, tmp_path):
    flags = "--model=dlrm", "--tables=2", "--no-peers", "--micro-batches=2", "--json"
    command = ["bench/two_hosts.sh", SCRIPT, *TINY, *flags, "--pipelines=sparse-dist,semi-sync"]
    python = tmp_path / "python"  # each host then imports torch once, not four times
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m tests.support.forking "$@"\n')
    python.chmod(0o755)
    environment = {**os.environ, "PYTHON": str(python), "GBIT": "2", "CUDA_VISIBLE_DEVICES": ""}
    report = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment, timeout=140))
    assert report["ok"] and report["settings"]["workload"]["ranks"] == 2
    assert {at for row in report["results"][1:] for at in row["lanes"].values()} == {"thread"}


@pytest.mark.slow
def test_own_model_and_batches_over_a_slow_link(namespaces):
    """These ranks are fresh Pythons, since nsenter starts them."""
    flags = "--model=examples/custom_module.py:factory", "--workload=slow-link", "--no-peers"
    report, rows = bench(*flags)
    assert report["ok"] and report["work"] is rows["plain loop"]["times_floor"] is None
    assert rows["TrainPipelineSemiSync"]["calls"][0]["ahead"] == ["input_dist", "lookup"]


DRIFTING = """
import itertools
from embedline.models import DLRM

builds = itertools.count()

def make(setup):
    model = DLRM(setup.tables)
    model.head.bias.data += next(builds)
    return model
"""


@pytest.mark.slow
def test_a_loss_that_differs_fails_the_run(tmp_path):
    (tmp_path / "drifting.py").write_text(DRIFTING)
    flags = "--model", "drifting:make", "--tables", 2, "--pipelines", "base", "--no-peers"
    report, rows = bench(*flags, status=1, PYTHONPATH=str(tmp_path))
    assert not report["ok"] and not rows["TrainPipelineBase"]["loss_matches"]


def test_a_rank_that_dies_ends_the_run(tmp_path):
    (tmp_path / "dying.py").write_text(
        "import os, time\ndef make(setup):\n    os._exit(7) if setup.rank else time.sleep(999)"
    )
    flags = "--model", f"{tmp_path}/dying.py:make", "--ranks", 2
    assert "Rank 1 ended with status 7" in forked(SCRIPT, *flags, status=2).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data missing.tsv", "there is no file missing.tsv"),
        ("--data README.md", "README.md, line 1: found 1 columns"),
        ("--data README.md --tables 3", "Leave out --tables"),
        ("--json missing/out.json", "cannot write missing/out.json"),
        ("--data README.md --json README.md", "is the data file"),
        ("--workload slow-link --ranks 1", "needs two ranks"),
        ("--dim 6", "multiple of 4"),
        ("--model missing:make", "cannot import missing"),
        ("--model json:missing", "json has no function missing"),
        ("--model resnet", "or module:factory"),
        ("--steps 0", "whole number of 1 or more"),
        ("--pipelines fast", "not one of base"),
        ("--compare missing.json", "cannot read missing.json"),
        ("--compare README.md", "is no report"),
        ("--compare README.md --report README.md", "is the file of --compare"),
        ("--sweep colour=1,2", "SIZE=A,B"),
        ("--sweep tables=1,2 --trace out.json", "has no --trace"),
        ("--micro-batches 2 --pipelines semi-sync", "needs sparse-dist"),
        ("--rounds 2 --time-limit 5", "--rounds makes a run of fixed length"),
        ("--tour --workload disk", "Leave out --workload"),
        ("--kernel --autocast", "has no autocast"),
        ("--own-stack --accelerate", "takes no"),
        ("--embedding-bag --model dlrm --ranks 2", "needs --ranks 1"),
    ],
)
def test_mistakes_get_a_message(flags, message):
    error = forked("-m", "embedline.cli", "bench", *flags.split(), status=2).stderr
    assert message in error and "Traceback" not in error


@pytest.mark.slow
def test_accelerated_rows_have_their_own_reference():
    report, rows = bench("--accelerate", "--tables", 2, "--pipelines", "sparse-dist,semi-sync")
    assert report["ok"] and rows["torchrec.TrainPipelineSparseDist"]["loss_matches"]
    accelerated = rows["TrainPipelineSparseDist (accelerated)"]
    assert accelerated["reference_loss"] == rows["plain loop (accelerated)"]["final_loss"]


@pytest.mark.slow
def test_disk_tables_are_compared_with_ram_and_leave_no_files(tmp_path):
    flags = "--workload", "disk-cold", "--tables", 2, "--rows", 2000, "--table-dir", tmp_path
    report, rows = bench(*flags, "--warmup", 30, "--pipelines", "prefetch", command=[SCRIPT])
    assert report["ok"] and report["baseline"] == "TrainPipelineSparseDist"
    prefetch = rows["PrefetchTrainPipelineSparseDist"]
    assert prefetch["final_loss"] == rows["TrainPipelineSparseDist (in RAM)"]["final_loss"]
    assert prefetch["cache"]["bytes_written"] > 0 and len(prefetch["speed_against_ram"]) == 3
    assert list(tmp_path.iterdir()) == []


def test_the_kernels_alone():
    report = json.loads(forked(SCRIPT, *TINY, "--kernel", "--json").stdout)
    assert report["ok"] and report["update_ms"].keys() == {"embedline", "fbgemm"}


LEAKING = """
from embedline.models import DLRM

def make(setup):
    model, kept = DLRM(list(setup.tables), top_mlp=(8,)), []
    model.register_forward_hook(lambda *call: kept.append(b"x" * 2**16 * LEAKS))
    return model
"""


@pytest.mark.slow
@pytest.mark.parametrize("leaks", [False, True])
def test_the_soak_tells_a_leak_from_flat_memory(leaks, tmp_path):
    (tmp_path / "model.py").write_text(f"LEAKS = {leaks}{LEAKING}")
    flags = ["--soak", 520, "--tables", 2, "--pipelines", "semi-sync", "--no-peers"]
    result = forked(
        SCRIPT, *TINY, *flags, "--model", tmp_path / "model.py:make", "--json", status=int(leaks)
    )
    (row,) = json.loads(result.stdout)["results"]
    assert row["flat"] != leaks and len(row["memory_bytes"]) == 10
    assert ("GROWS" in result.stderr) == leaks


@pytest.mark.slow
def test_the_reader_alone(capsys, monkeypatch):
    monkeypatch.setattr("embedline.bench.modes.reader._PART", 200)  # the lines that it makes up
    assert main(["bench", "--reader", "50", "--rounds", "1", "--json"]) == 0
    output = capsys.readouterr()
    assert [size["rows"] for size in json.loads(output.out)["sizes"]] == [50, 500]
    assert "shuffled batches" in output.err


def test_sigterm_ends_the_ranks_and_leaves_no_files(tmp_path):
    (tmp_path / "tables").mkdir()
    (tmp_path / "stopping.py").write_text(
        "import os, signal, time\ndef make():\n    open('pid', 'w').write(str(os.getpid()))\n"
        "    os.kill(os.getppid(), signal.SIGTERM)\n    time.sleep(999)"
    )
    forked(ROOT / SCRIPT, "--model=stopping:make", "--table-dir=tables", cwd=tmp_path, status=143)
    assert not os.path.exists(f"/proc/{(tmp_path / 'pid').read_text()}")
    assert not os.listdir(tmp_path / "tables")

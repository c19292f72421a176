"""The `sequence` workload and `--published`, end to end and tiny. No test asserts a speed."""

import json

import numpy as np
import pytest

from embedline.bench.modes import published
from embedline.cli import main
from tests.support.commands import forked


def write_lines(path, items):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{n} {' '.join(map(str, own))}\n" for n, own in enumerate(items)))


@pytest.mark.slow
def test_every_row_of_the_table_is_measured_and_checked(tmp_path):
    random = np.random.default_rng(0)
    walks = [(first + np.arange(random.integers(6, 12))) % 40 for first in range(30)]
    write_lines(tmp_path / "amazon-beauty/sequences.txt", walks)
    write_lines(tmp_path / "gowalla/train.txt", [walk[:-2] for walk in walks])
    write_lines(tmp_path / "gowalla/test.txt", [walk[-2:] for walk in walks])
    sizes = "--rows=500 --dim=8 --batch-size=6 --warmup=1 --steps=2 --rounds=1 --json"
    done = forked("-m", "tests.bench.time_only", "--published", tmp_path, *sizes.split())
    report = json.loads(done.stdout)
    assert report["ok"] and report["epoch"]["loss_matches"]
    assert report["runs"]["beauty"]["test_users"] == report["runs"]["gowalla"]["test_users"] == 30
    rows = {row["name"]: row for row in report["sequence"]["results"]}
    assert all(row["loss_matches"] for row in rows.values())
    assert report["sequence"]["baseline"] == "torchrec.TrainPipelineSparseDist"
    assert "speed_against_unbalanced" in rows["TrainPipelineSparseDist (our tables, balanced)"]
    assert "Gowalla, recall@20 / ndcg@20: 0." in published.render(report)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workload sequence --model dlrm", "Leave out --model"),
        ("--workload sequence --micro-batches 2", "Leave out --micro-batches"),
        ("--workload sequence --kernel", "Leave out --kernel"),
        ("--published nowhere", "there is no nowhere/amazon-beauty/sequences.txt"),
    ],
)
def test_what_cannot_be_measured_is_refused(flags, message, capsys):
    assert main(["bench", *flags.split()]) == 2
    assert message in capsys.readouterr().err

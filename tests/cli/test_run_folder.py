"""What keeps a run's folder whole: one writer, checksums, and no loss of the best epoch."""

import errno
import json
import os
import shutil
import signal
import sys
from dataclasses import fields
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from embedline.cli import main
from embedline.trainer.errors import UserError
from embedline.trainer.files.locks import LockTaken, locked
from embedline.trainer.options import stored_settings
from embedline.trainer.options.settings import Settings
from embedline.trainer.run import launch, table_folders
from tests.cli.running import after_batch, files_in, result, status
from tests.support.commands import python
from tests.support.logs import clicks

pytestmark = pytest.mark.usefixtures("with_a_log")
ONE_EPOCH = "log.csv --out run --epochs 1 --patience 0"


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--overwrite"])
def test_a_second_run_is_refused_before_the_first_has_saved(flags, capsys):
    statuses = []
    with after_batch(1, lambda: statuses.append(status(f"{ONE_EPOCH} --dim 4 {flags}"))):
        assert status(ONE_EPOCH) == 0
    assert statuses == [2] and "another process is training" in capsys.readouterr().err
    assert json.loads(Path("run/run.json").read_text())["settings"]["dim"] == 16


def test_a_run_that_ends_while_another_starts_is_not_replaced(capsys):
    run = launch.run_on_ranks

    def after_another_run(work, settings):
        run(work, settings)
        return run(work, settings)

    with mock.patch("embedline.cli.train.run_on_ranks", after_another_run):
        assert status(ONE_EPOCH) == 2
    assert "holds a run. Pass --resume" in capsys.readouterr().err


def _forks(folder):
    """A child that leaves the scopes neither frees the lock nor removes the tables."""
    child = None
    try:
        with locked(folder / "lock"), table_folders.temporary(str(folder)) as tables:
            if child := os.fork():
                os.waitpid(child, 0)
                table_folders.remove_abandoned(str(folder))
                assert os.listdir(tables)
                with pytest.raises(LockTaken), locked(folder / "lock"):
                    pass
    finally:
        if child == 0:
            os._exit(0)

    # A child that outlives a killed owner does not keep the lock.
    reader, writer = os.pipe()
    has_started, starts = os.pipe()
    if (owner := os.fork()) == 0:
        with table_folders.temporary(str(folder)) as tables:
            Path(tables, "a.rows").touch()
            if os.fork() == 0:
                os.close(writer)
                os.write(starts, b"x")
                os.read(reader, 1)
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(owner, 0)
    os.read(has_started, 1)
    assert list(folder.glob("tables-*/a.rows"))
    table_folders.remove_abandoned(str(folder))
    os.close(writer)
    assert not list(folder.glob("tables-*"))


def test_locks_and_tables_belong_to_the_process_and_not_to_its_forks(one_rank, tmp_path):
    one_rank.run(_forks, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("parent", ["run", "scratch"])
def test_only_the_tables_of_dead_runs_are_removed(parent):
    def copy_tables():
        (tables,) = Path(parent).glob("tables-*")
        copies.append(tables)
        shutil.copytree(tables, "copy")

    copies = []
    Path("scratch").mkdir()
    with after_batch(2, copy_tables):
        result(f"{ONE_EPOCH} --placement disk" + " --table-dir scratch" * (parent == "scratch"))
    shutil.copytree("copy", copies[0])  # as a kill leaves it
    shutil.copytree("copy", f"{parent}/tables-mybackup")
    Path(parent, "tables-of-mine").mkdir()
    with table_folders.temporary(parent) as in_use:
        shutil.copytree("copy", copies[0], dirs_exist_ok=True)
        result("--resume run --placement device")
        left = {path.name for path in Path(parent).glob("tables-*")}
    assert left == {"tables-mybackup", "tables-of-mine", Path(in_use).name}


@pytest.mark.slow
@pytest.mark.parametrize("last", ["gone", "older"])
def test_resuming_goes_on_from_best_if_that_is_the_newest(last, capsys):
    flags = "--holdout 0 --batch-size 128"  # so each epoch is the best so far
    expected = result(f"log.csv --epochs 4 {flags}")["epochs"]
    result(f"{ONE_EPOCH} {flags}")
    shutil.copytree("run/last", "first")
    assert result("--resume run --epochs 3")["best_epoch"] == 3
    best = files_in("run/best")
    shutil.rmtree("run/last")
    if last == "older":
        shutil.copytree("first", "run/last")
    assert result("--resume run --epochs 2")["best_epoch"] == 3
    assert "going on from run/best" in capsys.readouterr().out and files_in("run/best") == best
    assert result("--resume run --epochs 4")["epochs"] == expected


@pytest.mark.slow
def test_resuming_says_what_is_missing(capsys):
    expected = result(ONE_EPOCH)["epochs"]
    shutil.rmtree("run/best")
    result("--resume run")
    assert "run/best is missing" in capsys.readouterr().out
    shutil.rmtree("run/last")
    assert result("--resume run")["epochs"] == expected
    assert "starting from the beginning" in capsys.readouterr().out


@pytest.mark.slow
def test_checkpoints_without_their_run_json_are_not_replaced(capsys):
    result(ONE_EPOCH)
    Path("run/run.json").unlink()
    before = files_in("run")
    assert status(ONE_EPOCH) == 2 and "run/best holds a checkpoint" in capsys.readouterr().err
    assert files_in("run") == before and status(f"{ONE_EPOCH} --overwrite") == 0


def test_run_json_has_a_checksum_and_loads_without_one(capsys):
    result(ONE_EPOCH)
    run, predict = json.loads(Path("run/run.json").read_text()), ["predict", "run", "log.csv"]
    assert run["format_version"] == 3
    run["encoding"]["dense"][0]["mean"] += 1
    for version, said in ((3, "checksum is wrong"), (1, "checksum is wrong"), (4, "Upgrade")):
        Path("run/run.json").write_text(json.dumps({**run, "format_version": version}))
        assert main(predict) == status("--resume run") == 2
        assert capsys.readouterr().err.count(said) == 2
    del run["crc32"]
    Path("run/run.json").write_text(json.dumps(run))
    assert main(predict) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("file", "said"), [("log.csv", "trained"), ("valid.csv", "validated")])
def test_resuming_notices_changed_labels_but_not_a_new_form(file, said, capsys):
    (frame := clicks(600)).to_csv("valid.csv", index=False)
    result(f"{ONE_EPOCH} --valid valid.csv")
    before = files_in("run")
    frame.assign(label=1 - frame.label).to_csv(file, index=False)
    assert status("--resume run --epochs 2") == 2
    assert f"was {said} on other data" in capsys.readouterr().err and files_in("run") == before
    frame.to_parquet(file)
    assert len(result("--resume run --epochs 2")["epochs"]) == 2


@pytest.mark.slow
def test_a_run_resumes_on_a_processor_that_rounds_otherwise():
    encoding, log1p = result(ONE_EPOCH)["encoding"], np.log1p
    with mock.patch.object(np, "log1p", lambda values: np.nextafter(log1p(values), np.float32(99))):
        assert result("log.csv --epochs 1")["encoding"] != encoding
        assert result("--resume run --epochs 2")["encoding"] == encoding


def test_every_option_is_stored_under_its_key():
    settings = Settings(**{each.name: f"the {each.name}" for each in fields(Settings)})
    assert stored_settings.from_dict(stored_settings.to_dict(settings)) == settings


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("train --resume run --epochs 2", "run/run.json"),
        ("train log.csv --epochs 1 --json result.json", "result.json"),
        ("predict run log.csv --out result.json", "result.json"),
    ],
)
def test_a_full_disk_names_the_file_and_keeps_the_old_one(command, file, capsys):
    result(ONE_EPOCH)
    before = files_in(".")
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))):
        assert main(command.split()) == 2
    assert f"{file}: No space left" in capsys.readouterr().err and files_in(".") == before


@pytest.mark.slow
def test_a_full_disk_under_the_output_or_the_logs_is_named(capsys):
    assert status(f"{ONE_EPOCH} --json /dev/full") == 2
    assert "/dev/full: No space left" in capsys.readouterr().err
    for command in ("train log.csv", "predict run log.csv"):
        with open("/dev/full", "w") as full, mock.patch.object(sys, "stdout", full):
            assert main(command.split()) == 2
        assert "standard output: No space left" in capsys.readouterr().err
    full_disk = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with mock.patch("torch.utils.tensorboard.SummaryWriter.add_scalar", side_effect=full_disk):
        assert status("log.csv --epochs 1 --tensorboard board") == 2
    assert "board: No space left" in capsys.readouterr().err


def test_a_gpu_whose_driver_is_unusable_is_not_chosen(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert launch.choose_device("auto") == torch.device("cpu")
    with pytest.raises(UserError, match="torch can use 0"):
        launch.choose_device("cuda")


ELSEWHERE = """
import os, signal, sys
import embedline.models, torch._dynamo, torch.distributed.checkpoint, pyarrow.parquet, tqdm
sys.modules["fcntl"] = None
del os.sched_getaffinity, os.register_at_fork, signal.SIGPIPE, signal.SIGKILL, signal.SIGUSR1
from embedline.cli import main
assert main("train log.csv --out run --epochs 1".split()) == 0
assert main("predict run log.csv --out scores.csv".split()) == 0
sys.platform = "darwin"
assert main("train log.csv --ranks 2".split()) == 2
"""


@pytest.mark.slow
def test_without_linux_s_calls_only_starting_ranks_is_refused():
    assert "--ranks needs Linux" in python("-c", ELSEWHERE, cwd=".").stderr

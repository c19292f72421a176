"""SIGTERM, and a rank that stalls."""

import contextlib
import datetime
import itertools
import os
import re
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from embedline.common.launcher.termination import Terminated, sigterm
from embedline.models import Metrics
from embedline.pipelines import PipelineError
from embedline.pipelines.distributed import failures
from embedline.trainer.options.settings import Settings
from embedline.trainer.run import reading, training
from embedline.trainer.run.launch import Rank
from tests.cli.running import after_batch, files_in, result, status
from tests.support.commands import TORCHRUN, forked
from tests.support.ranks import Ranks

pytestmark = pytest.mark.usefixtures("with_a_log")
FLAGS = "log.csv --epochs 2 --patience 0"


def terminate():
    signal.raise_signal(signal.SIGTERM)


def in_validation(wanted):
    calls, update = itertools.count(1), Metrics.update

    def update_and_terminate(*arguments):
        if next(calls) == wanted:
            terminate()
        update(*arguments)

    return mock.patch.object(Metrics, "update", update_and_terminate)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "moment", "batches"),
    [
        ("", lambda: after_batch(4, terminate), 4),
        ("", lambda: after_batch(15, terminate), 15),
        ("--accumulate 4", lambda: after_batch(17, terminate), 19),
        ("--accumulate 99 --holdout 0", lambda: after_batch(2, terminate), 19),
        ("", lambda: in_validation(1), 15),
        ("--pipeline prefetch --placement disk", lambda: in_validation(6), 30),
    ],
)
def test_sigterm_saves_and_the_run_resumes_to_the_same_result(
    flags, moment, batches, capsys, caplog
):
    expected = result(f"{FLAGS} {flags}")["epochs"]
    with moment():
        assert status(f"{FLAGS} {flags} --out run") == 143
    said = capsys.readouterr().err
    assert f"SIGTERM after {batches} batches; saved in run; to go on, pass --resume run" in said
    assert "not applied" not in caplog.text and not list(Path("run").glob("tables-*"))
    assert result("--resume run")["epochs"] == expected


@pytest.mark.slow
def test_sigterm_inside_a_save_does_not_cut_it_short():
    save = torch.save
    with mock.patch("torch.save", lambda *a, **named: (terminate(), save(*a, **named))):
        assert status(f"{FLAGS} --out run --checkpoint-every 3") == 143
    assert result("--resume run")["epochs"] == result(FLAGS)["epochs"]


@pytest.mark.slow
def test_sigterm_with_nothing_to_save(capsys):
    with after_batch(2, terminate):
        assert status(FLAGS) == 143
    assert "after 2 batches; not saved" in capsys.readouterr().err
    result(f"{FLAGS} --out run")
    before = files_in("run")
    with mock.patch.object(reading, "open_data", lambda *_, **__: terminate()):
        assert status(f"{FLAGS} --out run --overwrite") == 143
    assert capsys.readouterr().err == "stopped by SIGTERM\n" and files_in("run") == before


def _train(folder, timeout=40, **options):
    os.chdir(folder)
    group = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=timeout))
    rank = Rank(dist.get_rank(), 2, torch.device("cpu"), group, dist.group.WORLD)
    with sigterm.handled():
        return training.train(Settings(files=["log.csv"], epochs=2, **options), rank)["epochs"]


def _one_rank_is_terminated(folder, in_training):
    expected = _train(folder)
    moment = after_batch(5, terminate) if in_training else in_validation(2)
    with moment if dist.get_rank() == 1 else contextlib.nullcontext():
        with pytest.raises(Terminated, match=f"after {5 if in_training else 15} batches; saved"):
            _train(folder, out="run")
    assert _train(folder, out="run", resume=True) == expected


@pytest.mark.slow
@pytest.mark.parametrize("in_training", [True, False])
def test_sigterm_to_one_rank_stops_all_at_one_batch(two_ranks, in_training, tmp_path):
    two_ranks.run(_one_rank_is_terminated, tmp_path, in_training)


SENDER = """
import os, signal, time
import torch.distributed as dist
from embedline.trainer.run.progress import Progress
from embedline.common.launcher.termination import sigterm

def step(self, number, loss):
    if number == 5 and dist.get_rank() == 1:
        {}
        while not sigterm.was_received:
            time.sleep(0.01)

Progress.step = step
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "sending", "exit_status"),
    [
        ([], "os.kill(os.getppid(), signal.SIGTERM)", 143),
        ([], "os.killpg(0, signal.SIGTERM)", 143),  # forked() gives the command its own session
        (TORCHRUN, "os.kill(os.getppid(), signal.SIGTERM)", 1),
    ],
    ids=["launcher", "process group", "torchrun"],
)
def test_sigterm_to_what_has_started_the_ranks(launcher, sending, exit_status, capsys):
    Path("sender.py").write_text(SENDER.format(sending))
    flags = f"{FLAGS} --out run --ranks 2 --import sender.py --placement disk".split()
    said = forked(*launcher, "-m", "embedline.cli", "train", *flags, cwd=".", status=exit_status)
    assert said.stderr.count("SIGTERM after 5 batches; saved in run") == (2 if launcher else 1)
    assert sorted(os.listdir("run")) == [".lock", "last", "run.json", "vocabulary.parquet"]
    Path("sender.py").write_text("")
    with mock.patch.object(training.assembly, "import_modules"):
        assert len(result("--resume run --ranks 1")["epochs"]) == 2


def _stalls_between_steps(folder):
    def stall():
        time.sleep(60 * dist.get_rank())

    _train(folder)  # compiles the kernels, so that no rank is late by itself
    with mock.patch.object(failures, "GRACE", 0.5), after_batch(3, stall):
        with pytest.raises(PipelineError) as caught:
            _train(folder, timeout=3)
    return str(caught.value)


@pytest.mark.slow
def test_a_rank_that_stalls_between_steps_is_named(tmp_path):
    with Ranks(2, lost=[1]) as ranks:
        assert re.search("rank 1 does not answer", ranks.run(_stalls_between_steps, tmp_path)[0])


@pytest.mark.slow
def test_the_timeout_reaches_the_pipeline(capsys):
    network = training.assembly.network

    @contextlib.contextmanager
    def slow_network(*arguments):
        with network(*arguments) as model:
            model.register_forward_pre_hook(lambda *_: time.sleep(0.5))
            yield model

    with mock.patch.object(training.assembly, "network", slow_network):
        assert status(f"{FLAGS} --timeout 0.1") == 2
    assert "timeout=0.1" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--pipeline semi-sync", "--micro-batches 2"])
def test_sigterm_with_lookups_under_way(flags):
    """A save changes the next batch's staleness or rounding, so the results are only close."""
    with after_batch(4, terminate):
        assert status(f"{FLAGS} {flags} --out run") == 143
    with in_validation(1):
        assert status("--resume run") == 143
    expected = result(f"{FLAGS} {flags}")["valid"]
    assert result("--resume run")["valid"] == pytest.approx(expected, abs=0.01)

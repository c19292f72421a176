"""The trainer's own loop on the stand-in GPU."""

import signal
from dataclasses import replace
from unittest import mock

import pytest
import torch

from embedline.trainer.options.settings import Settings
from embedline.trainer.run import progress
from embedline.trainer.run.launch import Rank
from embedline.trainer.run.training import train
from tests.support.fake_gpu import GPU, FakeGpu
from tests.support.logs import clicks

pytestmark = pytest.mark.triton
CPU = torch.device("cpu")


@pytest.fixture
def settings(tmp_path):
    clicks(40)[["label", "user_id", "price"]].to_csv(path := tmp_path / "log.csv", index=False)
    handler = signal.getsignal(signal.SIGTERM)
    yield Settings(files=[str(path)], epochs=1, batch_size=8, dim=4, holdout=0)
    signal.signal(signal.SIGTERM, handler)


def losses(settings, device):
    return [each["train_loss"] for each in train(settings, Rank(0, 1, device, None))["epochs"]]


@pytest.mark.parametrize("options", [{}, {"clip_norm": 0.1}, {"accumulate": 2}], ids=str)
def test_steady_steps_do_not_wait(settings, options, monkeypatch):
    settings, board = replace(settings, tensorboard="board", table_rows=64, **options), mock.Mock()
    monkeypatch.setattr(progress, "open_tensorboard", lambda folder: board)
    monkeypatch.setattr(progress, "_LOG_EVERY", 1)
    expected, waits, own = losses(settings, CPU), [], progress.Progress.step
    logged = [call.args for call in board.add_scalar.mock_calls[:5]]
    board.reset_mock()

    def step(*arguments):
        own(*arguments)
        waits.append(gpu.waits_of_main_thread())
        gpu.next_step()

    monkeypatch.setattr(progress.Progress, "step", step)
    with FakeGpu().installed() as gpu:
        assert losses(settings, GPU) == pytest.approx(expected, rel=1e-4)
    assert waits[1:-1] == [[]] * 3 and gpu.violations == []
    assert [call.args for call in board.add_scalar.mock_calls[:5]] == [
        (name, pytest.approx(loss, rel=1e-4), number) for name, loss, number in logged
    ]


def test_a_run_moves_from_a_cpu_to_a_gpu_and_back(settings, tmp_path, monkeypatch):
    settings = replace(settings, batch_size=20, epochs=3)
    expected, own, fused = losses(settings, CPU), torch.optim.AdamW.zero_grad, []

    def zero_grad(optimizer):
        fused.append(optimizer.param_groups[0]["fused"])
        own(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "zero_grad", zero_grad)
    saved = replace(settings, out=str(tmp_path / "run"))
    losses(replace(saved, epochs=1), CPU)
    with FakeGpu().installed():
        losses(replace(saved, epochs=2, resume=True), GPU)
    assert losses(replace(saved, resume=True), CPU) == pytest.approx(expected, rel=1e-4)
    assert fused == [None, None, True, True, None, None]

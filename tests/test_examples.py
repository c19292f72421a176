import re

import pytest

from tests.support.commands import ROOT, TORCHRUN, python


@pytest.mark.parametrize("launcher", [[], TORCHRUN], ids=["one_rank", "torchrun"])
def test_training_loop_learns(launcher):
    output = python(*launcher, "examples/train_loop.py", quick=not launcher).stdout
    losses = [float(loss) for loss in re.findall(r"valid loss ([\d.]+)", output)]
    assert len(losses) == 3 and losses[-1] < losses[0]
    assert "pipelined from batch.sparse_features" in output


@pytest.mark.parametrize("launcher", [[], TORCHRUN], ids=["one_rank", "torchrun"])
def test_custom_module_learns_without_torchrec(launcher, tmp_path):
    (tmp_path / "torchrec.py").write_text("raise ImportError('this example must not need it')")
    output = python(*launcher, "examples/custom_module.py", PYTHONPATH=str(tmp_path)).stdout
    first, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert last < first / 10
    assert "ahead: input_dist, lookup" in output and "lane embeddings: thread" in output


def test_the_readme_loop_runs(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert 0 < float(python("-c", code, cwd=tmp_path).stdout.split()[-1]) < 1


def test_the_resumable_loop_ends_alike_after_a_restart(tmp_path):
    whole = python(*TORCHRUN, "examples/resumable.py", tmp_path)
    assert "Rank 0 ran out after 30 batches" in whole.stderr
    resumed = python(*TORCHRUN, "examples/resumable.py", tmp_path).stdout  # from batch 80
    assert len(whole.stdout.splitlines()) == 5 and resumed == whole.stdout.splitlines(True)[-1]


def test_the_two_tower_model_learns_with_both_calls_pipelined():
    output = python(*TORCHRUN, "examples/two_tower.py").stdout
    before, after = map(float, re.findall(r"([\d.]+) (?:before|after)", output))
    assert before < 0.2 and after > 0.8
    assert "items (call 1, train): pipelined from batch['history']" in output
    assert "items (call 2, train): pipelined from batch['next']" in output

"""The benchmark's `--quality`."""

import json

import pytest
import torch

from embedline.bench.modes import quality_peers
from embedline.cli import main
from tests.support.logs import clicks


@pytest.mark.slow
def test_all_three_learn_and_two_are_timed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, value in {"_HIDDEN": (8,), "_BATCH_SIZE": 16, "_INVERSE_PENALTIES": (1,)}.items():
        monkeypatch.setattr(quality_peers, name, value)
    monkeypatch.setattr(quality_peers, "_RATE", 0.01)
    for seed, name in enumerate(["train.csv", "test.csv"]):
        clicks(300, seed).to_csv(name, index=False)
    assert main(["bench", "--quality", "train.csv", "test.csv", "--rounds", "1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [metrics["auc"] > 0.6 for metrics in report["test"].values()] == [True] * 3
    assert list(map(len, report["seconds"].values())) == [1, 1]
    assert main(["bench", "--quality", "train.csv", "none.csv"]) == 2


def test_the_regression_reaches_its_optimum():
    ids, labels = torch.tensor([[1], [1], [1], [2]]), torch.tensor([1.0, 1, 0, 0])
    data = quality_peers.Examples([ids], torch.ones(4, 1), torch.zeros(4, 1), labels)
    (model := quality_peers._LogisticRegression(3, 1)).fit(data, 2)
    errors = (labels - model(data).sigmoid()).detach()
    expected = 2 * torch.zeros(3).index_add(0, ids[:, 0], errors)
    torch.testing.assert_close(model.table.weight.detach()[:, 0], expected, atol=1e-3, rtol=0)

"""A run's life beyond its first file: a test, the latest rows, tomorrow's file, its own network."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from embedline.cli import main
from embedline.models import Metrics
from embedline.trainer import load_checkpoint
from embedline.trainer.run import assembly, epochs, run_folder, vocabulary
from embedline.trainer.run.history import History
from embedline.trainer.run.rates import PlateauSchedule
from tests.cli.running import after_batch, files_in, result, status
from tests.support.logs import clicks

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("with_a_log")]


def metrics_of(run, file):
    assert main(["predict", run, file, "--out", "scores.csv"]) == 0
    metrics, scores = Metrics(["binary"]), pd.read_csv("scores.csv").score.to_numpy()
    metrics.update(torch.tensor(scores).logit(), torch.tensor(pd.read_csv(file).label.to_numpy()))
    return metrics.compute()


def state_of(folder):
    run = run_folder.read(Path(folder))
    with assembly.network(run.settings, run.encoding) as model:
        load_checkpoint(f"{folder}/best", model)
        return model.state_dict()


def test_the_test_is_scored_once_with_the_best_epoch(monkeypatch, capsys):
    clicks(200, seed=1).to_csv("test.csv", index=False)
    monkeypatch.setattr(History, "is_last_epoch_best", lambda self: not self.best)
    without = result("log.csv --out run")
    assert "last epoch is the best" not in capsys.readouterr().out
    found = result("log.csv --test test.csv")
    assert found["epochs"] == without["epochs"] and "test" not in without
    assert (found["best_epoch"], len(found["epochs"]), found["test_rows"]) == (1, 3, 200)
    assert found["test"]["logloss"] == pytest.approx(metrics_of("run", "test.csv")["logloss"])
    assert found["test"]["logloss"] != pytest.approx(metrics_of("run/last", "test.csv")["logloss"])


def test_the_latest_rows_are_held_out_and_an_unused_time_is_named(capsys):
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(600) * 7 % 10, "D")
    (frame := clicks(600).assign(date=days)).to_csv("dated.csv", index=False)
    frame[days >= "2024-01-09"].to_csv("late.csv", index=False)
    result("dated.csv --epochs 1")
    said = capsys.readouterr().out
    assert "--split-by date" in said and "last epoch is the best" in said
    valid = result("dated.csv --epochs 1 --split-by date --out run")["valid"]
    assert valid["logloss"] == pytest.approx(metrics_of("run", "late.csv")["logloss"])
    assert "--split-by" not in capsys.readouterr().out


def test_the_holdout_follows_no_period():
    rows = np.arange(1000)
    pd.DataFrame({"item": rows % 7, "label": rows % 5 // 4}).to_csv("fifth.csv", index=False)
    assert result("fifth.csv --epochs 1")["valid"]["auc"] is not None


def test_tomorrow_goes_on_from_today(monkeypatch):
    later = clicks(300, seed=2)
    later.assign(user_id=later.user_id.replace("0001", "new")).to_csv("day2.csv", index=False)
    result("log.csv --epochs 1 --dim 4 --out run")
    before, steps, begin = files_in("run"), [], epochs.EpochLoop._train_epoch

    def note_steps(loop, *arguments):
        steps.append({int(state["step"]) for state in loop.optimizer.state.values()})
        return begin(loop, *arguments)

    monkeypatch.setattr(epochs.EpochLoop, "_train_epoch", note_steps)
    flags = "day2.csv --from run --epochs 2 --patience 0 --checkpoint-every 2"
    whole = result(f"{flags} --out run2")
    assert steps == [{15}, {23}] and files_in("run") == before and whole["settings"]["dim"] == 4
    old, new = state_of("run"), state_of("run2")
    assert len(new["embeddings.userid.ids"]) == len(old["embeddings.userid.ids"]) + 1
    assert new["embeddings.userid.steps"] > 15
    known = vocabulary.read(Path("run2"), "userid").to_pydict()
    assert {"0001", "new"} <= set(known["id"])
    assert sorted(known["key"]) == sorted(new["embeddings.userid.ids"].tolist())

    def interrupt():
        raise KeyboardInterrupt

    with after_batch(5, interrupt):
        assert status(f"{flags} --out cut") == 130
    assert result("--resume cut")["epochs"] == whole["epochs"]
    for wrong in ("--dim 8 --out other", "--out run --overwrite"):
        assert status(f"day2.csv --from run {wrong}") == 2


def test_the_rates_fall_after_each_epoch_that_is_no_better():
    optimizer = torch.optim.SGD([torch.ones(1)], lr=1)
    schedule, history, rates = PlateauSchedule(optimizer, 0.5), History(), []
    for auc in (0.6, 0.7, 0.65, 0.68, 0.8):
        history.epochs.append({"valid": {"auc": auc}})
        schedule.begin_epoch(history)
        rates.append(optimizer.param_groups[0]["lr"])
    assert rates == [1, 1, 0.5, 0.25, 0.25]


def test_the_flags_of_a_published_recipe():
    recipe = (
        "--dim 10 --table-init 1e-4 --cross-layers 4 --cross-rank 0 --top-mlp 8,8 --batch-norm "
        "--dropout 0.4 --table-optimizer adam --table-decay 0.05 --no-linear --no-fm"
    )
    found = result(f"log.csv {recipe} --bfloat16 --table-dtype bfloat16 --epochs 3 --out run")
    state = state_of("run")
    assert found["valid"]["auc"] > 0.6 and not any("linear" in key for key in state)
    assert state["embeddings.city.weight"].dtype == torch.bfloat16
    assert state["embeddings.city.optimizer_state"].shape[1] == 20
    assert state["interaction.layers.3.0.weight"].shape == (40, 40)
    assert state["top.1.running_mean"].any() and state["head.weight"].shape == (1, 48)


def test_a_network_of_ones_own(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    example = Path(__file__).parents[2] / "examples/custom_network.py"
    found = result(f"log.csv --model {example}:Network --epochs 3 --out run")
    assert found["valid"]["auc"] > 0.7 and metrics_of("run", "log.csv")["auc"] > 0.7
    assert status(f"log.csv --model {example}:missing") == 2
    assert "no function or class missing" in capsys.readouterr().err


def test_a_huge_loss_is_divergence_but_a_huge_label_is_not(capsys):
    assert status("log.csv --lr 27 --table-lr 27") == 2
    assert "Training has diverged" in capsys.readouterr().err
    frame = clicks(200)
    frame.assign(label=frame.label * 7e19).to_csv("huge.csv", index=False)
    assert result("huge.csv --head regression --epochs 3")["valid"]["rmse"] < 3.5e19


def test_a_run_of_format_2_keeps_its_recipe():
    result("log.csv --epochs 1 --out run")
    stored = json.loads(Path("run/run.json").read_text())
    names = "files", "model", "top_mlp", "table_lr"
    old = {name: stored["settings"][name] for name in names} | {"top_mlp": None}
    del stored["crc32"]
    Path("run/run.json").write_text(json.dumps(stored | {"format_version": 2, "settings": old}))
    settings = run_folder.read(Path("run")).settings
    assert (settings.split, settings.cross, settings.cross_rank) == ("even", "stacked", 64)
    assert not (settings.linear or settings.fm or settings.top_mlp or settings.table_decay)


def test_with_equal_auc_the_lower_loss_is_better():
    losses = [0.5, 0.3, 0.4]
    history = History([{"valid": {"auc": 1.0, "loss": loss}} for loss in losses], best=2)
    assert history.plateaus() == 1 and not history.is_last_epoch_best()


def test_going_on_follows_the_flags_that_are_given():
    clicks(600).assign(Day=np.arange(600) % 10).to_csv("dated.csv", index=False)
    first = result("dated.csv --epochs 1 --split-by DAY --dense day --batch-size 32 --out run")
    assert "day" in [column["name"] for column in first["encoding"]["dense"]]
    second = result("dated.csv --from run --holdout 0 --batch-size 64")["settings"]
    assert second["table_decay"] == first["settings"]["table_decay"] / 2 and not second["split_by"]


def test_a_network_may_be_named_again_and_must_fit(capsys):
    Path("again.py").write_text("from embedline.models import DCNv2\nodd = lambda tables: None\n")
    result("log.csv --epochs 1 --model again.py:DCNv2 --out run")
    assert result("log.csv --from run --model again.py:DCNv2")["best_epoch"] == 1
    for flags, cause in [
        ("--model again.py:odd", "must take (embeddings, dense_features, head)"),
        ("--batch-norm --top-mlp 4 --batch-size 1", "Raise --batch-size"),
    ]:
        assert status(f"log.csv {flags}") == 2 and cause in capsys.readouterr().err

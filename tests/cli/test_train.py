"""`embedline train` and `embedline predict`, end to end."""

import ast
import csv
import importlib
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from embedline import models
from embedline.cli import main
from embedline.models import Metrics
from embedline.models.heads import registry
from embedline.trainer.run import training
from tests.support.commands import ROOT, TORCHRUN, forked, python
from tests.support.logs import clicks, write

FRAME = clicks(600).assign(stars=lambda frame: 3 + frame.user_id.astype(int) % 2 * 40)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    monkeypatch.setattr(sys, "path", list(sys.path))
    FRAME.drop(columns="stars").to_csv("log.csv", index=False)
    FRAME.to_csv("both.csv", index=False)
    yield tmp_path
    sys.modules.pop("custom_head", None)


def train(flags="", file="log.csv"):
    assert main(["train", *file.split(), "--json", "result.json", *flags.split()]) == 0
    with open("result.json") as result:
        return json.load(result)


def scores(*flags, file="log.csv"):
    assert main(["predict", "run", file, "--out", "scores.csv", *flags]) == 0
    return pd.read_csv("scores.csv")


def auc(found, labels):
    metrics = Metrics(["binary"])
    metrics.update(torch.tensor(found.to_numpy()).logit(), torch.tensor(labels.to_numpy()))
    return metrics.compute()["auc"]


@pytest.mark.slow
def test_it_learns_reports_and_predicts_what_it_has_validated(capsys):
    result = train("--out run --tensorboard board --split even")
    said = capsys.readouterr().out
    assert (result["rows"], result["train_rows"], result["valid_rows"]) == (600, 480, 120)
    assert result["valid"]["auc"] > 0.75 and 0 < result["valid"]["logloss"] < 0.69
    assert len(result["epochs"]) == min(40, result["best_epoch"] + 2)
    for part in (
        "dense: price",
        "sparse: city",
        "samples/s",
        "AUC",
        "log loss",
        "normalised entropy",
    ):
        assert part in said
    found = scores().score
    assert auc(found[4::5], FRAME.label[4::5]) == pytest.approx(result["valid"]["auc"], abs=1e-3)
    FRAME[::-1].drop(columns="label").to_parquet("other")
    np.testing.assert_allclose(scores(file="other").score[::-1], found, rtol=1e-5)

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logged = EventAccumulator("board").Reload().Scalars("valid/auc")
    assert logged[0].value == pytest.approx(result["epochs"][0]["valid"]["auc"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--pipeline base",
        "--pipeline prefetch --placement disk",
        "--placement host --cache-mb 0.1",
    ],
)
def test_the_same_input_and_seed_give_the_same_result(flags, folder):
    expected = train("--epochs 2")["epochs"]
    FRAME.drop(columns="stars").to_csv("saved.csv.gz", sep=";", decimal=",")
    assert train(f"--epochs 2 --out run {flags}", "saved.csv.gz")["epochs"] == expected
    assert len(scores()) == 600 and not list(folder.glob("run/tables*"))
    assert train("--epochs 2 --seed 1")["epochs"] != expected


@pytest.mark.slow
def test_micro_batches_and_compiling_change_only_the_rounding(monkeypatch):
    compiled, compile_dense = [], models.compile_dense

    def backend(graph, inputs):
        compiled.append(graph)
        return graph.forward

    monkeypatch.setattr(models, "compile_dense", lambda m: compile_dense(m, backend=backend))
    expected = train("--epochs 1")["valid"]["loss"]
    for flags in ("--micro-batches 4", "--compile --out run"):
        assert train(f"--epochs 1 {flags}")["valid"]["loss"] == pytest.approx(expected, rel=1e-4)
    assert compiled and len(scores()) == 600


@pytest.mark.slow
@pytest.mark.parametrize("pipeline", ["sparse-dist", "semi-sync"])
def test_a_run_that_is_interrupted_resumes_to_the_same_result(pipeline, monkeypatch, capsys):
    flags = f"--epochs 3 --patience 0 --checkpoint-every 4 --accumulate 3 --pipeline {pipeline}"
    expected = train(f"{flags} --out whole")

    def interrupt(self, number, loss):
        if number == 23:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(training.Progress, "step", interrupt)
        assert main(["train", "log.csv", "--out", "run", *flags.split()]) == 130
    assert train("--resume run", file="")["epochs"] == expected["epochs"]
    assert "resumed after 1 epochs and 5 batches" in capsys.readouterr().out
    assert train("--out run --resume")["valid"] == expected["valid"]
    assert len(train("--out run --resume --epochs 4")["epochs"]) == 4


@pytest.mark.slow
def test_options_from_toml_and_heads_of_each_kind(folder):
    (folder / "settings").mkdir()
    write(folder / "settings/run.toml", """
        files = ["../both.csv"]
        label = ["label", "stars"]
        head = {name = "mmoe", experts = 2}
        freeze = {"embeddings.city" = 5}
        top-mlp = [16]
        epochs = 1
        lr = 0.01
    """)  # fmt: skip
    valid = train("--config settings/run.toml --epochs 5 --model dlrm --out run", file="")["valid"]
    assert valid["label/auc"] > 0.75 and valid["stars/rmse"] < 5
    assert (scores(file="both.csv").stars_score - FRAME.stars).abs().mean() < 5
    assert train("--label stars --head regression --ignore label", "both.csv")["valid"]["rmse"] < 5
    assert (
        train("--label stars --positive-from 10 --valid both.csv", "both.csv")["valid_rows"] == 600
    )
    assert train("--holdout 0 --epochs 2")["valid"] is None


@pytest.mark.slow
def test_a_local_head_is_imported_for_training_and_for_prediction():
    result = train(f"--import {ROOT}/examples/custom_head.py --head focal(gamma=1) --out run")
    assert result["valid"]["loss"] < result["valid"]["logloss"] and result["valid"]["auc"] > 0.75
    assert (
        len(forked("-m", "embedline.cli", "predict", "run", "log.csv", cwd=".").stdout.split())
        == 601
    )


@pytest.mark.slow
def test_a_run_that_fails_does_not_replace_the_one_before():
    train("--epochs 1 --out run")
    expected = scores()
    assert (
        main(["train", "log.csv", "--out=run", "--overwrite", "--lr=1e30", "--table-lr=1e30"]) == 2
    )
    assert scores().equals(expected)


def test_copied_text_stays_text():
    texts = ["=1+1", "+x", "-2+3", "@SUM(A1)", " =A1", "-2.5", "007", 'a,"b"\nc']
    train("--epochs 1 --out run")
    FRAME[: len(texts)].assign(**{"=note": texts}).to_csv("notes.csv", index=False, quoting=1)
    scores("--keep", "=note,user_id", file="notes.csv")
    with open("scores.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=note", "user_id", "score"]
    assert [row[0] for row in rows] == [f"'{text}" for text in texts[:5]] + texts[5:]
    assert [row[1] for row in rows] == list(FRAME.user_id[: len(texts)])


@pytest.mark.slow
def test_several_ranks_started_here_or_by_torchrun_and_under_fsdp():
    """The first run is of fresh Pythons, as a user's is."""
    flags = ["train", "log.csv", "--epochs", 2, "--holdout", 0.201, "--json", "-"]
    flags += ["--split", "even"]
    ours = json.loads(
        python("-m", "embedline.cli", *flags, "--ranks", 2, "--out", "run", cwd=".").stdout
    )
    theirs = json.loads(
        forked(*TORCHRUN, "-m", "embedline.cli", *flags, "--wrap", "always", cwd=".").stdout
    )
    assert ours["ranks"] == theirs["ranks"] == 2 and ours["valid_rows"] == 120
    assert theirs["valid"] == pytest.approx(ours["valid"], abs=1e-3)
    held = [n for n in range(600) if (n + 1) * 201 // 1000 > n * 201 // 1000]
    assert auc(scores().score[held], FRAME.label[held]) == pytest.approx(
        ours["valid"]["auc"], abs=1e-3
    )
    assert len(train("--resume run --epochs 3 --patience 0 --ranks 1")["epochs"]) == 3
    assert json.loads(Path("run/run.json").read_text())["settings"]["ranks"] == 1


@pytest.mark.slow
def test_a_mistake_on_several_ranks_is_said_once():
    said = forked(
        "-m",
        "embedline.cli",
        "train",
        "log.csv",
        "--ranks",
        2,
        "--label",
        "city",
        cwd=".",
        status=2,
    )
    assert said.stderr.count("\n") == 1 and "line 2, column city" in said.stderr


MISTAKES = {
    "train": "Name the file",
    "train missing.csv": "There is no file missing.csv",
    "train log.csv --label clicked": "no column 'clicked'",
    "train log.csv --holdout 1": "--holdout must be a number from 0 to below 1",
    "train log.csv --holdout 0.0001": "no rows to validate on",
    "train log.csv --holdout 0.1 --valid log.csv": "exclude each other",
    "train log.csv --epochs two": "--epochs must be a whole number from 1",
    "train log.csv --lr 0": "--lr must be a number above 0",
    "train log.csv --lr 1e30 --table-lr 1e30": "diverged",
    "train log.csv --head mmo": "The nearest are mmoe",
    "train both.csv --label label,stars --positive-from 9": "1 task(s), but there are 2",
    "train both.csv --label stars": "Pass --positive-from",
    "train log.csv --freeze top": "must be PATTERN=STEPS",
    "train log.csv --freeze botom=3": "'botom' matches no parameter",
    "train log.csv --import nowhere": "--import nowhere: ModuleNotFoundError",
    "train log.csv --wrap class:Conv": "the model has no Conv",
    "train log.csv --cache-mb 1": "is for --placement",
    "train log.csv --placement disk --cache-mb 0.0001": "Raise --cache-mb, in bytes from",
    "train log.csv --table-rows 4000000000 --dim 4096": "GB of memory",
    "train log.csv --table-rows 4000000000 --dim 8192": "Use --placement disk.",
    "train log.csv --placement disk --cache-mb 0.0002": "cache of table",
    "train log.csv --encoding klingon": "no text encoding",
    "train log.csv --json log.csv": "one of the input files",
    "train log.csv --json no/where.json": "cannot write",
    "train log.csv --out log.csv": "is a file",
    "train log.csv --out run": "holds a run",
    "train log.csv --micro-batches 2 --pipeline semi-sync": "needs --pipeline sparse-dist",
    "train log.csv --resume": "needs the run's folder",
    "train --resume run --valid log.csv": "--valid cannot change",
    "train log.csv --encoding hex": "no text encoding",
    "train log.csv --holdout 0.9999999": "no rows to train on",
    "train log.csv --head mmoe(experts=100000000000)": "not enough memory",
    "train . --json log.csv": "one of the input files",
    "train log.csv --positive-from 5": "every row counts as 0",
    "predict run log.csv --out run/run.json": "belongs to the run",
    "train --resume nowhere": "no run in nowhere",
    "train --resume run --dim 8": "--dim cannot change",
    "train fewer.csv --resume run": "trained on other data",
    "train --config log.csv": "no valid TOML",
    "train --config typo.toml": "no option 'epoch'. Try epochs",
    "train log.csv --split-by city": "line 2, column city",
    "train log.csv --split-by price --valid log.csv": "Leave out --valid",
    "train log.csv --from nowhere": "no run in nowhere",
    "train log.csv --model resnet": "module:factory",
    "train log.csv --plateau 2": "at most 1",
    "predict nowhere log.csv": "no run in nowhere",
    "predict run typo.toml": "typo.toml",
    "predict run log.csv --keep nothing": "no column 'nothing'",
    "predict run log.csv --out log.csv": "one of the input files",
}


@pytest.mark.slow
@pytest.mark.parametrize("command", MISTAKES)
def test_a_mistake_gets_a_short_message(command, capsys, folder):
    if " run" in command:
        train("--epochs 1 --out run")
    write(folder / "typo.toml", "epoch = 3")
    FRAME[1:].to_csv("fewer.csv", index=False)
    capsys.readouterr()
    assert main(command.split()) == 2
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("error: ") and MISTAKES[command] in last and len(last) < 400
    assert (folder / "log.csv").read_text().startswith("label,")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target"), [("criteo/train_10k.tsv", 0.73), ("movietweetings/ratings.dat", 0.8)]
)
def test_quality_with_no_flags(criteo_file, name, target):
    assert train(file=str(criteo_file.parents[1] / name))["valid"]["auc"] >= target


@pytest.mark.parametrize(
    "name",
    [
        "assembly",
        "divergence",
        "epochs",
        "launch",
        "prediction",
        "reading",
        "run_folder",
        "tasks/clicks",
        "tasks/item_network",
        "tasks/ranker",
        "tasks/ranking",
        "training",
        "vocabulary",
    ],
)
def test_the_trainer_uses_only_public_names(name):
    """So these files can serve as an example of a user's own training program."""
    tree, theirs = ast.parse((ROOT / f"trainer/run/{name}.py").read_text()), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level == 3 + name.count("/") and node.module:
            theirs |= {(node.module, alias.name) for alias in node.names}
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("models", "pipelines"):
            theirs.add((node.value.id, node.attr))
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[1] != "_":
            assert ast.unparse(node.value) == "self"
    assert theirs
    for module, each in theirs:
        if not module.startswith("common"):
            assert (
                "." not in module and each in importlib.import_module(f"embedline.{module}").__all__
            )

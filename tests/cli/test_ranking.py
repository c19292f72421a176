"""`embedline train --task next-item` and `retrieval`, and what their runs serve."""

import io
import json
import math
import runpy
import shutil
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from embedline.cli import main
from embedline.trainer import load_run
from embedline.trainer.run.tasks import ranker
from embedline.trainer.run.tasks.ranking_metrics import summed_metrics
from tests.cli.running import after_batch, result, status
from tests.support.commands import ROOT, forked

pytestmark = pytest.mark.slow
write_events = runpy.run_path(str(ROOT / "examples/make_events.py"))["write"]
TASKS = {"next-item": ("hr@10", "ndcg@10", 10), "retrieval": ("recall@20", "ndcg@20", 20)}
SMALL = "--dim 16 --max-length 12 --negatives 64 --table-lr 0.03"


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    """Work in a folder with log.csv. early.csv and late.csv split it before each user's last 2."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ranker, "_EVENTS_A_BLOCK", 300)  # so that there are several blocks
    write_events("log.csv", 150)
    table = pd.read_csv("log.csv").sort_values("time")
    from_end = table.groupby("user").cumcount(ascending=False)
    table[from_end >= 2].to_csv("early.csv", index=False)
    table[from_end < 2].to_csv("late.csv", index=False)
    return table.assign(from_end=from_end)


def brute_force(lists, wanted, top):
    recalls, ndcgs = [], []
    for best, targets in zip(lists, map(set, wanted), strict=True):
        places = [place for place, item in enumerate(best[:top]) if item in targets]
        ideal = sum(1 / math.log2(place + 2) for place in range(min(top, len(targets))))
        recalls.append(len(places) / len(targets))
        ndcgs.append(sum(1 / math.log2(place + 2) for place in places) / ideal)
    return np.mean(recalls), np.mean(ndcgs)


def test_the_metrics_equal_their_definition():
    random = np.random.default_rng(0)
    best = np.stack([random.permutation(12)[:5] for _ in range(50)])
    best[::7, 3:] = -1
    wanted = [random.integers(14, size=random.integers(1, 9)) for _ in best]  # with repeats
    sums = summed_metrics(best, np.concatenate(wanted), np.array([*map(len, wanted)]), 5)
    assert sums / 50 == pytest.approx(brute_force(best, wanted, 5))


def metrics_by_sorting(run, known, targets, top):
    """Sort all scores of each user, with ties to the item that the log has first."""
    order = {item: at for at, item in enumerate(pd.read_csv(run[1])["item"].unique())}
    scores = load_run(run[0]).recommend(known, top=10**6, keep_seen=True).to_pandas()
    scores = scores.assign(order=scores["item"].map(order))
    seen, wanted = (t.groupby("user")["item"].agg(list) for t in (known, targets))
    lists = {
        user: [item for item in own["item"] if item not in seen[user]]
        for user, own in scores.sort_values(["score", "order"], ascending=[False, True]).groupby(
            "user"
        )
        if user in wanted
    }
    return brute_force(lists.values(), wanted[list(lists)], top)


def test_next_item_tests_on_the_last_event_and_validates_on_the_one_before(log, capsys):
    found = result(f"log.csv --task next-item {SMALL} --epochs 8 --out run")
    is_long = log.groupby("user")["item"].transform("size") >= 3
    assert found["short_users"] == log[~is_long]["user"].nunique() > 0
    assert f"{found['short_users']} users have under 3 events" in capsys.readouterr().out
    for name, place in (("test", 0), ("valid", 1)):
        known, targets = log[log.from_end > place], log[is_long & (log.from_end == place)]
        expected = metrics_by_sorting(("run", "log.csv"), known, targets, 10)
        assert (found[name]["hr@10"], found[name]["ndcg@10"]) == pytest.approx(expected)
    assert found["test"]["hr@10"] > 0.4  # chance is 0.05
    by_epoch = [epoch["valid"]["ndcg@10"] for epoch in found["epochs"]]
    assert found["best_epoch"] == 1 + np.argmax(by_epoch)


@pytest.mark.parametrize("flags", ["", "--negatives in-batch", "--table-init 0 --freeze *=999"])
def test_retrieval_tests_on_a_later_file(flags, log):
    """Rows of zeros that never train make every score a tie."""
    found = result(
        f"early.csv --task retrieval {SMALL} --epochs 8 --test late.csv --out run {flags}"
    )
    known, targets = log[log.from_end >= 2], log[log.from_end < 2]
    expected = metrics_by_sorting(("run", "early.csv"), known, targets, 20)
    assert (found["test"]["recall@20"], found["test"]["ndcg@20"]) == pytest.approx(expected)
    assert (expected[0] > 0.3) == ("freeze" not in flags)


def test_the_test_events_change_nothing_else(log):
    log.to_csv("log.csv", index=False)
    first = result(flags := f"log.csv --task next-item {SMALL} --epochs 2")
    # Late events, whose items all have their numbers by then.
    is_long = log.groupby("user")["item"].transform("size") >= 3
    is_changed = is_long & (log.from_end == 0) & log["item"].duplicated()
    log.assign(item=log["item"].mask(is_changed, log["item"].iloc[0])).to_csv(
        "log.csv", index=False
    )
    second = result(flags)
    assert first["epochs"] == second["epochs"] and first["test"] != second["test"]


@pytest.mark.parametrize("flags", ["next-item", "retrieval --pipeline prefetch --placement disk"])
def test_a_stopped_run_resumes_to_the_same_bits(flags):
    expected = result(flags := f"log.csv {SMALL} --epochs 2 --task {flags}")
    with after_batch(13, lambda: signal.raise_signal(signal.SIGTERM)):
        assert status(f"{flags} --out run") == 143
    resumed = result("--resume run")
    assert resumed["epochs"] == expected["epochs"] and resumed.get("test") == expected.get("test")


@pytest.mark.parametrize("task", ["next-item --balance-tokens --dropout 0", "retrieval"])
def test_two_ranks_train_as_one(task):
    flags = f"early.csv --task {task} {SMALL} --epochs 1 --test late.csv"
    expected = result(flags)
    forked(
        "-m", "embedline.cli", "train", *f"{flags} --ranks 2 --out run --json r".split(), cwd="."
    )
    found = json.loads(Path("r").read_text())
    losses = [each["epochs"][0]["train_loss"] for each in (found, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert found["test"] == pytest.approx(expected["test"], abs=0.02)
    assert len(load_run("run").recommend(users="u0")) == 10


def recommended(flags, capsys):
    capsys.readouterr()
    assert main(["recommend", *flags.split()]) == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out))


def test_recommend_serves_all_users_or_new_histories(log, capsys):
    result(f"log.csv --task next-item {SMALL} --epochs 1 --out run")
    table = recommended("run --top 3", capsys)
    assert list(table) == ["user", "rank", "item", "score"]
    assert table["rank"].tolist() == [1, 2, 3] * 150 and table.merge(log).empty
    assert table.groupby("user")["score"].is_monotonic_decreasing.all()
    own = log[log.user == "u3"].assign(user="=new")
    strangers = pd.DataFrame({"user": ["=new", "other"], "item": "unknown", "time": 10**9})
    pd.concat([own, strangers])[["time", "user", "item"]].to_csv("new.csv", index=False)
    new, old = recommended("run new.csv --top 3", capsys), table[table.user == "u3"]
    assert set(new["user"]) == {"'=new"} and new["item"].tolist() == old["item"].tolist()
    with load_run("run") as model:
        in_python = model.recommend(users=["u3"], top=3)
        with pytest.raises(KeyError, match="nobody has no history"):
            model.recommend(users=["nobody"])
    assert in_python["score"].to_pylist() == pytest.approx(old["score"].tolist(), abs=1e-4)
    assert main(["recommend", "run", "--user", "u3"]) == 2
    assert main(["predict", "run", "log.csv"]) == 2 and "recommend" in capsys.readouterr().err


@pytest.mark.parametrize("task", TASKS)
def test_a_run_goes_on_from_another_with_new_users_and_items(task, log):
    first = result(f"early.csv --task {task} {SMALL} --epochs 6 --out first")
    with open("late.csv", "a") as file:
        file.writelines(f"new,fresh{n},{n}\n" for n in range(5))
    second = result("late.csv --from first --epochs 1 --out second")
    assert second["epochs"][0]["train_loss"] < 0.8 * first["epochs"][0]["train_loss"]
    shutil.rmtree("first")
    assert len(result("--resume second --epochs 2")["epochs"]) == 2
    served = load_run("second").recommend(top=999).to_pandas()
    assert served["user"].nunique() == 151 and "fresh0" in set(served["item"])
    assert served.merge(log).empty  # it still knows what the first run's users have seen


@pytest.mark.parametrize("columns", [["user", "item"], ["user", "item", "time"]], ids=str)
def test_going_on_with_the_whole_log_validates_on_no_trained_event(columns, log):
    is_old = log.user.str[1:].astype(int) < 120
    log[is_old][columns].to_csv("old.csv", index=False)
    log[columns].to_csv("all.csv", index=False)
    first = result(f"old.csv --task retrieval {SMALL} --epochs 1 --out first")
    again = result("old.csv --from first --table-lr 1e-12")
    assert again["valid"] == pytest.approx(first["valid"])
    more = result("all.csv --from first")
    assert more["train_rows"] + more["valid_rows"] == (~is_old).sum()


def test_a_resumed_run_keeps_its_split(capsys):
    result(f"early.csv --task next-item {SMALL} --epochs 1 --out run")
    assert status("--resume run --test late.csv") == 2
    assert "--test cannot change" in capsys.readouterr().err


@pytest.mark.parametrize("task", TASKS)
def test_an_export_ranks_as_the_run_does(task, log):
    result(f"log.csv --task {task} {SMALL} --epochs 1 --out run --placement disk")
    assert main(["export", "run", "--out", "served"]) == 0
    example = runpy.run_path(str(ROOT / "examples/recommend_exported.py"))["recommend"]
    model, sizes = load_run("run"), log["user"].value_counts()
    keys = pd.read_parquet("served/vocabulary.parquet").set_index("id")["key"]
    queries = pd.read_parquet("served/vectors/users.parquet").set_index("id")["vector"]
    users, histories = sizes.index[[0, 70, -1]], torch.full((3, 200), -1)
    for row, user in enumerate(users):
        history, expected = log[log.user == user]["item"].tolist(), model.recommend(users=user)
        items, scores = zip(*example(Path("served"), history), strict=True)
        assert list(items) == expected["item"].to_pylist()
        assert scores == pytest.approx(expected["score"].to_pylist(), abs=1e-4)
        histories[row, 1::2][: len(history)] = torch.tensor(keys[history].to_numpy())
    found = torch.export.load("served/model.pt2").module()(histories)
    np.testing.assert_allclose(found, np.stack(queries[users]), atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("log.csv --user user", "--user is for --task next-item or retrieval"),
        ("log.csv --task retrieval --blocks 3", "--blocks is for --task next-item"),
        ("log.csv --task retrieval --label time", "--label is for --task click"),
        ("log.csv --task next-item --attention-heads 5", "must divide --dim"),
        ("log.csv --task next-item --negatives in-batch --balance-tokens", "a number"),
        ("log.csv --task next-item --item user --user user", "different columns"),
        ("late.csv --task next-item", "No user has 3 events"),
        ("log.csv --task retrieval --test log.csv", "no new event"),
    ],
)
def test_mistakes_name_their_fix(flags, message, capsys):
    assert status(flags) == 2
    assert message in capsys.readouterr().err

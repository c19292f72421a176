"""`load_run` against `embedline predict`."""

import gc
import importlib
import os
import sys
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from embedline.cli import main
from embedline.readers import DataError
from embedline.trainer import CheckpointError, load_run
from tests.support.commands import ROOT
from tests.support.logs import clicks

RELEASED = ROOT / "tests/release/0346f6b"


def test_each_kind_of_table_gets_the_scores_of_the_release():
    frame, wanted = pd.read_csv(RELEASED / "log.csv"), pd.read_csv(RELEASED / "scores.csv").score
    state = torch.get_rng_state()
    model = load_run(RELEASED / "run")
    assert torch.equal(torch.get_rng_state(), state)
    for table in (frame, pa.Table.from_pandas(frame), frame.iloc[:, :0:-1].to_dict("list")):
        np.testing.assert_allclose(model.predict(table), wanted, atol=1e-6)
    one = model.predict({"user_id": ["u0"], "price": [0], "tags": [["a", "b"]]})
    assert one.dtype == np.float32 and one == pytest.approx(wanted[:1].tolist())
    assert model.predict(frame[:0]).shape == (0,)
    with pytest.raises(DataError, match="lacks the column price"):
        model.predict(frame.drop(columns="price"))
    with pytest.raises(TypeError, match="dict of columns"):
        model.predict(frame.to_dict("records"))


@pytest.mark.slow
def test_disk_tables_give_the_commands_scores_and_are_removed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = clicks().assign(stars=np.arange(60) % 5)
    frame.to_csv("log.csv", index=False)
    flags = "--label label,stars --head mmoe --placement disk --cache-mb 0.1 --batch-size 16"
    assert main(f"train log.csv --out run --epochs 1 --dim 4 {flags}".split()) == 0
    assert main(["predict", "run", "log.csv", "--out", "scores.csv"]) == 0
    wanted = pd.read_csv("scores.csv", dtype=np.float32)
    os.mkdir("disk")
    with load_run("run/best", table_dir="disk") as model:
        assert model.score_names == list(wanted) and os.listdir("disk")
        assert np.array_equal(model.predict(frame), wanted)
        np.testing.assert_allclose(model.predict(frame[:1]), wanted[:1], atol=1e-5)
    with pytest.raises(ValueError, match="closed"):
        model.predict(frame)
    load_run("run", table_dir="disk")
    gc.collect()
    assert not os.listdir("disk")


def test_a_folder_without_a_run_is_a_public_error(tmp_path):
    with pytest.raises(CheckpointError, match="There is no run"):
        load_run(tmp_path)


def test_only_load_run_needs_pyarrow():
    import embedline

    loaded = ("embedline.trainer", "embedline.readers")
    with mock.patch.dict(sys.modules), mock.patch.dict(vars(embedline)):
        for name in [name for name in sys.modules if name.startswith(loaded)]:
            del sys.modules[name]
        sys.modules["pyarrow"] = None
        trainer = importlib.import_module("embedline.trainer")
        assert "load_run" in dir(trainer)
        with pytest.raises(ImportError, match="pyarrow"):
            trainer.load_run  # noqa: B018

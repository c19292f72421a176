"""`embedline export`, and the example that scores with its files. Few tests pay for a trace."""

import contextlib
import errno
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch

from embedline.cli import main
from embedline.trainer import load_run
from embedline.trainer.serving import programs, vectors
from tests.cli.running import files_in
from tests.support.commands import ROOT, python
from tests.support.logs import clicks

pytestmark = pytest.mark.slow
RELEASED = ROOT / "tests/release/0346f6b"
RAW_ROWS = """\
city,Tags,user_id,price,place
Köln,a|b,0003,12.5,"[0.5, -2.0]"
Atlantis,new| c |newer|c,77,,1.5 7
,,,NA,
NA,b|NA,5.0,-3e4,NA
Zürich,"['a rather long tag', 'd']",8,0,0.25|3
"""
# In a process that cannot import Embedline. ONNX comes first, to show that it needs no torch.
SERVER = """
import contextlib, runpy, sys
sys.modules["embedline"] = None
example, *jobs = sys.argv[1:]
for job in jobs:
    assert job.endswith("torch") or "torch" not in sys.modules
    sys.argv = [example, *job.split()]
    with open(job, "w") as file, contextlib.redirect_stdout(file):
        runpy.run_path(example, run_name="__main__")
"""


def command(line):
    return main(line.split())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, log = tmp_path_factory.mktemp("trained"), clicks(100)
    log["city"] = [*log.city[:60], *(f"rare{n}" for n in range(40))]
    log["stars"], log["place"] = log.index % 5, [[n / 7, -n / 3] for n in range(100)]
    log.to_csv(folder / "log.csv", index=False)
    model = "--dim 4 --top-mlp 8 --batch-norm --dropout 0.3 --linear --table-init 0.5"
    roles = "--label label,stars --head mmoe --dense price,place --sparse user_id,tags,city"
    assert command(f"train {folder}/log.csv --out {folder}/run --epochs 1 {model} {roles}") == 0
    return folder / "run"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_example_equals_predict_without_embedline(run, monkeypatch):
    monkeypatch.setattr(programs, "_MOST_BYTES_IN_ONNX", 0)
    assert command(f"export {run} --out grown") == 0
    assert Path("grown/model.onnx.data").stat().st_size
    assert command(f"export {RELEASED}/run --out hashed --parts torch") == 0
    header, *lines = RAW_ROWS.splitlines(keepends=True)
    texts = {"all.csv": RAW_ROWS, "one.csv": header + lines[0], "empty.csv": header + lines[2]}
    for name, text in texts.items():
        Path(name).write_text(text, encoding="utf-8")
    jobs = {f"grown {name} {runtime}": run for runtime in ("onnx", "torch") for name in texts}
    jobs["hashed all.csv torch"] = RELEASED / "run"
    python("-c", SERVER, ROOT / "examples/score_exported.py", *jobs, cwd=".")
    for job, source in jobs.items():
        assert command(f"predict {source} {job.split()[1]} --out wanted.csv") == 0
        found, wanted = pd.read_csv(job), pd.read_csv("wanted.csv")
        pd.testing.assert_frame_equal(found, wanted, rtol=0, atol=1e-5)
        assert wanted.iloc[:, 0].is_unique


def test_each_id_with_a_row_has_its_vector(run, monkeypatch):
    monkeypatch.setattr(vectors, "_MOST_ROWS_PER_BLOCK", 8)
    assert command(f"export {run} --out a/b --parts vectors") == 0
    files = json.loads(Path("a/b/export.json").read_text())["files"]
    assert files["onnx"] is None and len(files["vectors"]) == 6
    assert all(Path("a/b", each["path"]).exists() for each in files["vectors"])
    path = "a/b/vectors/embeddings/city.parquet"
    found, tables = pd.read_parquet(path), load_run(run).model.embeddings
    assert pq.ParquetFile(path).num_row_groups > 1
    assert sorted(found.key) == tables.ids("city").tolist()
    assert np.array_equal(np.stack(found.vector), tables.read("city", found.key.to_numpy()))
    spelled = pd.read_parquet("a/b/vocabulary.parquet").query("feature == 'city'")
    assert {"Köln", "Paris, FR"} < set(found.id) < set(spelled.id)  # some were only validated on
    assert "0003" in set(pd.read_parquet("a/b/vectors/embeddings/userid.parquet").id)


def test_an_older_run_gets_its_ids_from_its_files(capsys):
    export, path = f"export {RELEASED}/run --parts vectors", "vectors/embeddings/tags.parquet"
    assert command(f"{export} --out bare") == 0
    assert "fixtures/log.csv" in (note := capsys.readouterr().err) and "--files" in note
    bare = pd.read_parquet(f"bare/{path}")
    assert bare.key.tolist() == list(range(16)) and bare.id.isna().all()
    assert command(f"{export} --out named --files {RELEASED}/log.csv") == 0
    named = pd.read_parquet(f"named/{path}")
    assert sorted(named.id) == list("abcd")
    assert np.array_equal(np.stack(named.vector), np.stack(bare.vector)[named.key])
    assert command(f"{export} --out neither --files gone.csv") == 2


def test_only_an_export_is_replaced_and_only_by_a_whole_one(run, capsys):
    export = f"export {run} --parts vectors --out"
    os.mkdir("out")
    assert command(f"{export} out") == 0
    before, full = files_in("."), OSError(errno.ENOSPC, "No space left on device")
    assert command(f"{export} out") == 2 and "--overwrite" in capsys.readouterr().err
    with mock.patch.object(pq.ParquetWriter, "write_batch", side_effect=full):
        assert command(f"{export} out --overwrite") == 2
    assert "error: out/vectors/embeddings/" in capsys.readouterr().err
    assert files_in(".") == before and os.listdir() == ["out"]
    Path("out/model.onnx").write_text("of the earlier export")
    assert command(f"{export} out --overwrite") == 0 and files_in(".") == before
    Path("out/notes.txt").write_text("mine")
    for target in ("out", "out/notes.txt", ".", run, run / "best/inside"):
        assert command(f"{export} {target} --overwrite") == 2
        assert "--out: " in capsys.readouterr().err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_does_not_abort_the_programs_writer():
    program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))
    with pytest.raises(OSError, match="No space left"):
        programs.save_program(program, Path("/dev/full"))


def test_mistakes_name_their_fix(run, capsys):
    shutil.copytree(run, "damaged")
    Path("damaged/vocabulary.parquet").write_text("PAR1")
    no_onnx = mock.patch.dict(sys.modules, onnx=None)
    for flags, scope, message in [
        (f"{run}", no_onnx, "pip install onnx onnxscript"),
        (f"{run} --parts tf", None, "torch, onnx, vectors"),
        (f"{run} --parts vectors --files x.csv", None, "Leave out --files"),
        ("nowhere --parts vectors", None, "There is no run"),
        ("damaged --parts vectors", None, "Restore it"),
    ]:
        with scope or contextlib.nullcontext():
            assert command(f"export {flags} --out out") == 2
        assert message in capsys.readouterr().err and os.listdir() == ["damaged"]


BRANCHING = """
from embedline.models import DLRM

class Net(DLRM):
    def forward(self, batch):
        assert batch.dense_features.isfinite().all()
        return super().forward(batch)
"""


def test_a_model_that_cannot_be_traced_is_explained(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("branching.py").write_text(BRANCHING)
    clicks().to_csv("log.csv", index=False)
    assert command("train log.csv --out run --epochs 1 --dim 4 --model branching.py:Net") == 0
    capsys.readouterr()
    assert command("export run --out out --parts torch") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "cannot trace" in line and "--parts vectors" in line and not Path("out").exists()

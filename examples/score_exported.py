"""Score a CSV file with what `embedline export` has written. Embedline need not be installed.

python examples/score_exported.py EXPORT FILE.csv onnx    # needs NumPy, PyArrow and onnxruntime
python examples/score_exported.py EXPORT FILE.csv torch   # needs NumPy, PyArrow and torch
"""

import csv
import json
import re
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq


class Scorer:
    def __init__(self, folder, runtime):
        folder = Path(folder)
        self.about = json.loads((folder / "export.json").read_text())
        if self.about["format_version"] != 1:
            raise ValueError(f"{folder} has a newer format than this program reads.")
        files, self.keys = self.about["files"], {}
        if files["vocabulary"]:
            known = pq.read_table(folder / files["vocabulary"]).to_pylist()
            self.keys = {(each["feature"], each["id"]): each["key"] for each in known}
        if not files[runtime]:
            raise ValueError(f"{folder} was exported without the part {runtime}.")
        self.run = RUNTIMES[runtime](folder / files[runtime])

    def score(self, rows):
        """Return the scores of a list of rows. A row maps each column's name to its cell's text."""
        rows = [{bare(name): cell.strip() for name, cell in row.items()} for row in rows]
        bags = [self.bag(row, column) for column in self.about["sparse"] for row in rows]
        bags = bags or [[]] * len(rows)  # with no column of ids, one feature has empty bags
        return self.run(
            dense=np.array([self.dense(row) for row in rows], np.float32),
            ids=np.array([key for bag in bags for key in bag], np.int64),
            lengths=np.array([len(bag) for bag in bags], np.int64).reshape(-1, len(rows)),
        )

    def dense(self, row):
        values, gaps = [], []
        for column in self.about["dense"]:
            cell = row[bare(column["column"])]
            if column["position"] is not None and cell not in self.about["missing"]:
                numbers = re.findall(r"[^][\s,|]+", cell.replace(self.about["bag_separator"], " "))
                cell = numbers[column["position"]] if numbers else ""
            is_empty = not cell or cell in self.about["missing"]
            x = np.float32(0 if is_empty else cell)
            scaled = (np.sign(x) * np.log1p(abs(x)) - column["mean"]) / column["scale"]
            values.append(0 if is_empty else scaled)
            gaps += [is_empty] if column["has_gaps"] else []
        return values + gaps or [1]  # with no column of numbers, the model takes a constant

    def bag(self, row, column):
        cell = row[bare(column["column"])]
        texts = cell.split(self.about["bag_separator"])
        if cell.startswith("[") and cell.endswith("]"):  # a list, as pandas prints one
            texts = map("".join, re.findall(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""", cell[1:-1]))
        texts = map(str.strip, texts)
        ids = [(column["feature"], t) for t in texts if t and t not in self.about["missing"]]
        return [self.keys[id] if id in self.keys else hashed_key(id[1], column) for id in ids]


def bare(name):
    return re.sub(r"[\s_]", "", name.casefold())


def hashed_key(text, column):
    """Return the key of an id that the vocabulary lacks.

    A server may give export.json's `unknown_key` instead. docs/serving.md says what that changes.
    """

    def mixed(value):
        for _ in range(2):
            value = (value ^ value >> 32) * 0xD6E8FEB86659FD93 % 2**64
        return value ^ value >> 32

    number = re.fullmatch(r"(0*)([0-9]+)(\.0)?", text)  # 012 and 12.0 are 12
    data = (number[2] if number else text).encode()
    zeros = min(len(number[1]), 15) if number and column["keeps_zeros"] else 0
    state = len(data)
    for at in range(0, len(data), 8):
        state = mixed(state) ^ int.from_bytes(data[at : at + 8], "big")
    key = mixed(state) & ~15 | zeros
    if column["rows"] is None:
        return key - (key >> 63 << 64)  # as an int64
    return ((key + zeros * 0x9E3779B97F4A7C15) % 2**64 >> 32) * column["rows"] >> 32


def with_onnx(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return lambda **inputs: session.run(["scores"], inputs)[0]


def with_torch(path):
    import torch

    program = torch.export.load(path).module()
    return lambda dense, ids, lengths: program(*map(torch.tensor, (dense, ids, lengths))).numpy()


RUNTIMES = {"onnx": with_onnx, "torch": with_torch}

if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[3] not in RUNTIMES:
        sys.exit(__doc__)
    scorer = Scorer(sys.argv[1], sys.argv[3])
    with open(sys.argv[2], newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    print(",".join(each["name"] for each in scorer.about["scores"]))
    for first in range(0, len(rows), 4096):
        np.savetxt(sys.stdout, scorer.score(rows[first : first + 4096]), "%.9g", ",")

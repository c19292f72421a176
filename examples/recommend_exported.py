"""Rank items with an exported next-item or retrieval model. This imports no Embedline.

python examples/recommend_exported.py served i7 i9 i10    # the history, the oldest item first
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow.parquet as pq


def recommend(folder: Path, history: list[str], top: int = 10) -> list[tuple[str, float]]:
    about = json.loads((folder / "export.json").read_text())
    items = pq.read_table(folder / about["files"]["items"])  # row n has the key n
    ids, vectors = items["id"].to_pylist(), np.stack(items["vector"].to_numpy())
    keys = {item: key for key, item in enumerate(ids)}
    if not (known := [keys[item] for item in history if item in keys]):
        return []
    tower = onnxruntime.InferenceSession(folder / about["files"]["onnx"])
    (queries,) = tower.run(None, {"history": np.array([known], np.int64)})
    scores = vectors @ queries[0]  # with many items, a nearest-neighbour index does this
    left_out = set() if about["keep_seen"] else set(known)
    best = [key for key in np.argsort(-scores, kind="stable") if key not in left_out]
    return [(ids[key], float(scores[key])) for key in best[:top]]


if __name__ == "__main__":
    for item, score in recommend(Path(sys.argv[1]), sys.argv[2:]):
        print(item, score)

"""`export.json`: what a server must know to turn raw rows into the exported model's inputs."""

from collections.abc import Sequence
from typing import Any

from ...models.integration import NO_ID
from ...readers import Encoding
from ..run.prediction import score_names

FORMAT_VERSION = 1


def describe(encoding: Encoding, tasks: Sequence[str], files: dict[str, Any]) -> dict[str, Any]:
    """Return the document. Its keys are its own, so that a change in `Encoding` moves none."""
    scores = zip(score_names(encoding), encoding.labels, tasks, strict=True)
    return {
        "format_version": FORMAT_VERSION,
        "task": "click",
        "files": {"torch": None, "onnx": None, "vocabulary": None, "vectors": [], **files},
        "scores": [{"name": name, "label": c.name, "task": task} for name, c, task in scores],
        "missing": list(encoding.missing),
        "bag_separator": encoding.bag_separator,
        "unknown_key": NO_ID,
        "dense": [
            {
                "column": c.name,
                "position": c.position,
                "mean": c.mean,
                "scale": c.scale,
                "has_gaps": c.has_gaps,
            }
            for c in encoding.dense
        ],
        "sparse": [
            {"column": c.name, "feature": c.feature, "rows": c.rows, "keeps_zeros": c.keeps_zeros}
            for c in encoding.sparse
        ],
    }

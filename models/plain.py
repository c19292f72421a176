"""A model on Embedline's tables as plain torch modules, for `torch.export` and ONNX."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .batch import Batch
from .embeddings.keyed import KeyedIds
from .embeddings.module import EmbeddingTables
from .embeddings.plain import PlainTables
from .heads import Head


def to_plain(model: nn.Module, *, features: Sequence[str] | None = None) -> nn.Module:
    """Copy a model for inference, with torch's own operators in place of its `EmbeddingTables`.

    The copy gives what the model gives in `eval()` mode. It is on the CPU, with all rows in memory.
    A table of fixed size also takes the id -1, which gives zeros.

    Args:
        model: An `EmbeddingTables`, or any module that holds some. It does not change.
        features: For a model that takes a `Batch`, returns `(loss, Output)` and has a `head`, as
            `DLRM` and `DCNv2` do: the keys of its batches. The copy then maps the tensors
            `(dense, ids, lengths)` to the head's predictions, so `torch.export` takes it as it is.
            `lengths` is shaped (features, rows), and `ids` has all bags in that order. By default
            the copy takes and returns what the model does.

    Returns:
        The copy, in `eval()` mode and with no gradients.

    Raises:
        ValueError: If the model is sharded or has no `EmbeddingTables`, or if `features` is given
            for a model without a `Head`, or is empty or names a key twice.
        TypeError: If `model` is no module.

    Example:
        >>> plain = to_plain(model, features=["user", "ad"])
        >>> plain(dense, torch.tensor([3, 4, 7, 8]), torch.tensor([[1, 1], [2, 0]]))
    """
    tables = _whole_tables(model)
    if features is not None:
        _check_scorable(model, features)
    # deepcopy takes what its memo has for an object, wherever the model refers to that.
    replacements: dict[int, Any] = {id(each): PlainTables(each) for each in tables}
    plain = copy.deepcopy(model, replacements)
    plain = plain if features is None else Scorer(plain, features)
    return plain.cpu().eval().requires_grad_(False)


def _whole_tables(model: nn.Module) -> list[EmbeddingTables]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    # By an attribute, since the sharded class cannot be imported without TorchRec.
    if any(hasattr(each, "_shardings") for each in model.modules()):
        raise ValueError(
            "The model is sharded, so a rank has only a part of it. Save it with save_checkpoint, "
            "load that into a model that is not sharded, and convert that one."
        )
    tables = [each for each in model.modules() if isinstance(each, EmbeddingTables)]
    if not tables:
        raise ValueError("The model has no EmbeddingTables, so there is nothing to convert.")
    return tables


def _check_scorable(model: nn.Module, features: Sequence[str]) -> None:
    if isinstance(features, str) or not features or len(set(features)) < len(features):
        raise ValueError(f"features must be a list of distinct keys, not {features!r}.")
    if not isinstance(getattr(model, "head", None), Head):
        raise ValueError(
            "features is for a model whose attribute `head` is a Head. Leave it out, and call the "
            "copy from a module of your own that takes tensors."
        )


def _no_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return logits.new_zeros(())


class Scorer(nn.Module):
    """A model of a `Batch` as a function of tensors. A saved program can take no other class."""

    def __init__(self, model: Any, features: Sequence[str]) -> None:
        super().__init__()
        self.model, self.features = model, list(features)
        model.head.loss = _no_loss  # nobody reads it, and it may do what a tracer cannot follow

    def forward(
        self, dense: torch.Tensor, ids: torch.Tensor, lengths: torch.Tensor
    ) -> torch.Tensor:
        """Return the predictions, shaped (rows,) for one task and (rows, tasks) for several."""
        rows, tasks = dense.shape[0], len(self.model.head.tasks)
        if lengths.shape != (len(self.features), rows):
            raise ValueError(
                f"lengths must be shaped (features, rows), which is {len(self.features), rows}, "
                f"not {tuple(lengths.shape)}."
            )
        labels = dense.new_zeros((rows,) if tasks == 1 else (rows, tasks))
        batch = Batch(dense, KeyedIds(self.features, ids, lengths=lengths.reshape(-1)), labels)
        scores: torch.Tensor = self.model.head.predict(self.model(batch)[1].logits)
        return scores.reshape(labels.shape)

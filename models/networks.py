"""DLRM (Naumov et al., 2019) and DCN-v2 (Wang et al., 2021)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from . import torchrec_adapter
from .batch import Batch
from .dense.layers import MLP, CrossNetwork, DotInteraction, interact_in_place
from .embeddings.config import Table, check_names
from .embeddings.module import EmbeddingTables
from .heads import Head, build_head
from .heads.registry import HeadSpec
from .linear_term import LinearTerm

# Older pickles of whole models hold these names.
_DotInteraction, _CrossNetwork = DotInteraction, CrossNetwork


class Output(NamedTuple):
    """What a step returns, detached from the graph.

    Attributes:
        loss: The batch's loss, a scalar.
        logits: The head's output, shaped (rows,) for one task and (rows, tasks) for several.
        labels: The batch's labels.
    """

    loss: torch.Tensor
    logits: torch.Tensor
    labels: torch.Tensor


def _resolve(embeddings: Sequence[Table] | nn.Module) -> tuple[nn.Module, Sequence[Table]]:
    """Return the embedding module and its tables."""
    module = embeddings if isinstance(embeddings, nn.Module) else EmbeddingTables(embeddings)
    tables = (
        module.tables if isinstance(module, EmbeddingTables) else torchrec_adapter.describe(module)
    )
    check_names(tables)
    for table in tables:
        if table.pooling is None:
            raise ValueError(
                f"DLRM and DCNv2 need one vector for each feature, but table {table.name!r} has "
                "pooling=None. Give it 'sum' or 'mean', or write a model of your own."
            )
    return module, tables


def _widths(tables: Sequence[Table]) -> list[int]:
    return [table.dim for table in tables for _ in table.features]


def _sum_of_dot_products(joined: torch.Tensor, features: int) -> torch.Tensor:
    """Return a factorization machine's term (Rendle, 2010), without the first, dense vector."""
    vectors = joined.unflatten(1, (features + 1, -1))[:, 1:].float()
    return (vectors.sum(1).square() - vectors.square().sum(1)).sum(1, keepdim=True) / 2


class _ClickModel(nn.Module):
    """Bottom MLP and embeddings, an interaction, a top MLP above or beside it, and a head."""

    is_parallel = has_fm = False  # on the class, since older pickles lack them

    def __init__(
        self,
        embeddings: nn.Module,
        tables: Sequence[Table],
        bottom_widths: Sequence[int],
        interaction: DotInteraction | CrossNetwork,
        top_mlp: Sequence[int],
        head: HeadSpec,
        *,
        dropout: float,
        batch_norm: bool,
        linear: bool,
        step_rows: int,
        parallel: bool = False,
    ) -> None:
        super().__init__()
        self.features = [feature for table in tables for feature in table.features]
        self.embeddings = embeddings
        self.bottom = MLP.of(bottom_widths)
        self.interaction, self.is_parallel = interaction, parallel and len(top_mlp) > 0
        top_widths = [interaction.width, *top_mlp]
        self.top = MLP.of(top_widths, dropout, batch_norm)
        self.head = build_head(head, top_widths[-1] + interaction.width * self.is_parallel)
        if linear:
            self.linear = LinearTerm(tables, bottom_widths[0], len(self.head.tasks), step_rows)

    def forward(self, batch: Batch) -> tuple[torch.Tensor, Output]:
        """Compute a batch's loss.

        Args:
            batch: The dense features, ids and labels.

        Returns:
            The loss for backward, and the detached `Output`, as a pipeline expects them.
        """
        logits, counting = self._logits(batch)
        loss = self._loss(logits, batch.labels)
        if counting is not None:  # see Note [Counting through the optimizer]
            loss = loss + counting
        return loss, Output(loss.detach(), logits.detach(), batch.labels)

    def _logits(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return the logits, and the term with which the linear term counts ids."""
        # Called first, so that the exchange of embeddings runs beside the bottom MLP.
        pooled = self.embeddings(batch.sparse_features)
        dense = self.bottom(batch.dense_features)
        crossed = interact_in_place(self.interaction, dense, pooled, self.features)
        if crossed is None:
            by_feature = pooled.to_dict()  # sharding changes the order of the columns
            try:  # and not `in`, which TorchRec's pipelines could not trace
                vectors = [by_feature[name] for name in self.features]
            except KeyError as missing:
                raise ValueError(f"The batch lacks the feature {missing}.") from None
            joined = torch.cat([dense, *vectors], dim=1)
            crossed = self.interaction(joined)
        hidden = (
            torch.cat([crossed, self.top(joined)], 1) if self.is_parallel else self.top(crossed)
        )
        logits: torch.Tensor = self.head(hidden)
        unit = self.head._unit() if isinstance(self.head, Head) else 1.0
        if self.has_fm:
            logits = logits + unit * _sum_of_dot_products(joined, len(self.features))
        counting = None
        if hasattr(self, "linear"):
            sums, counting = self.linear(batch)
            logits = logits + unit * sums
        # ONNX refuses to squeeze a wider axis. The tracer of TorchRec's pipelines knows no shapes.
        is_wide = isinstance(self.head, Head) and len(self.head.tasks) > 1
        return logits if is_wide else logits.squeeze(1), counting

    def _loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if isinstance(self.head, Head):
            return self.head.loss(logits, labels)
        # A module that the user has put in the head's place.
        return nn.functional.binary_cross_entropy_with_logits(logits, labels.float())


class DLRM(_ClickModel):
    """Predicts a click from the dot products of all pairs of embeddings.

    Args:
        embeddings: A list of tables, an `EmbeddingTables`, or TorchRec's `EmbeddingBagCollection`.
        dense_features: The number of dense features in a batch.
        bottom_mlp: The hidden widths of the MLP on the dense features.
        top_mlp: The hidden widths of the MLP on the dot products.
        head: The head, in any form that `build_head` takes.
        dropout: The share of the top MLP's values that training drops, after each layer.
        batch_norm: Whether each layer of the top MLP has batch norm.
        linear: Whether to add a weight for each id and dense feature to the head's output.
        step_rows: The rows of an optimizer step on all ranks together, by which the linear term
            sizes its own steps.

    Raises:
        ValueError: If the tables differ in `dim` or are not pooled, a width is below 1, or the head
            is unknown.
        TypeError: If `embeddings` is another kind of module.

    Example:
        >>> model = DLRM([Table("user", 1000, 16), Table("ad", 500, 16)], dense_features=4)
    """

    def __init__(
        self,
        embeddings: Sequence[Table] | nn.Module,
        *,
        dense_features: int = 13,
        bottom_mlp: Sequence[int] = (128,),
        top_mlp: Sequence[int] = (512, 256),
        head: HeadSpec = "binary",
        dropout: float = 0,
        batch_norm: bool = False,
        linear: bool = False,
        step_rows: int = 1024,
    ) -> None:
        module, tables = _resolve(embeddings)
        widths = _widths(tables)
        if len(set(widths)) > 1:
            raise ValueError(
                f"DLRM needs one dim for all tables, but they have {sorted(set(widths))}. "
                "Make them equal, or use DCNv2."
            )
        bottom = [dense_features, *bottom_mlp, widths[0]]
        interaction = DotInteraction(len(widths) + 1, widths[0])
        super().__init__(
            module, tables, bottom, interaction, top_mlp, head,
            dropout=dropout, batch_norm=batch_norm, linear=linear, step_rows=step_rows,
        )  # fmt: skip


class DCNv2(_ClickModel):
    """Predicts a click with a cross network and an MLP. Tables may differ in `dim`.

    Args:
        embeddings: A list of tables, an `EmbeddingTables`, or TorchRec's `EmbeddingBagCollection`.
        dense_features: The number of dense features in a batch.
        bottom_mlp: The hidden widths of the MLP on the dense features.
        top_mlp: The hidden widths of the MLP on the cross network's output, or beside it.
        cross_layers: The number of cross layers.
        cross_rank: The rank of each cross layer's matrix, or None for a full one.
        parallel: Whether the top MLP gets the cross network's input, and the head both outputs.
        fm: Whether to add the dot products of all pairs of embeddings to the head's output, as a
            factorization machine does. It needs one `dim` for all tables.
        head: The head, in any form that `build_head` takes.
        dropout: The share of the top MLP's values that training drops, after each layer.
        batch_norm: Whether each layer of the top MLP has batch norm.
        linear: Whether to add a weight for each id and dense feature to the head's output.
        step_rows: The rows of an optimizer step on all ranks together, by which the linear term
            sizes its own steps.

    Raises:
        ValueError: If a table is not pooled, a size is below 1, or the head is unknown.
        TypeError: If `embeddings` is another kind of module.
    """

    def __init__(
        self,
        embeddings: Sequence[Table] | nn.Module,
        *,
        dense_features: int = 13,
        bottom_mlp: Sequence[int] = (128,),
        top_mlp: Sequence[int] = (512, 256),
        cross_layers: int = 3,
        cross_rank: int | None = 64,
        parallel: bool = False,
        fm: bool = False,
        head: HeadSpec = "binary",
        dropout: float = 0,
        batch_norm: bool = False,
        linear: bool = False,
        step_rows: int = 1024,
    ) -> None:
        module, tables = _resolve(embeddings)
        widths = _widths(tables)
        if cross_layers < 1 or (cross_rank is not None and cross_rank < 1):
            raise ValueError("cross_layers and cross_rank must be 1 or more.")
        if fm and len(set(widths)) > 1:
            raise ValueError(f"fm needs one dim for all tables, not {sorted(set(widths))}.")
        bottom = [dense_features, *bottom_mlp, max(widths)]
        interaction = CrossNetwork(max(widths) + sum(widths), cross_layers, cross_rank)
        super().__init__(
            module, tables, bottom, interaction, top_mlp, head,
            dropout=dropout, batch_norm=batch_norm, linear=linear, step_rows=step_rows,
            parallel=parallel,
        )  # fmt: skip
        self.has_fm = fm

"""The peer: TorchRec's DLRM and its pipelines."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..models import SequenceBatch, Table
from ..models.integration import bag_collection, import_torchrec


def silence_warnings() -> None:
    """Hide the planner's advice and torch's notes to TorchRec, which every rebuild repeats."""
    for name in ("torchrec", "torch.fx._symbolic_trace"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch(rec)?\..*")


def dlrm(tables: Sequence[Table], dense_features: int, top_mlp: Sequence[int]) -> nn.Module:
    embeddings = bag_collection(tables, "meta")
    from torchrec.models.dlrm import DLRM, DLRMTrain

    model: nn.Module = DLRMTrain(
        DLRM(embeddings, dense_features, [128, tables[0].dim], [*top_mlp, 1])
    )
    return model


def sequence_collection(table: Table) -> nn.Module:
    torchrec = import_torchrec()
    torchrec.Pipelineable.register(SequenceBatch)  # TorchRec's pipelines ask for the type
    config = torchrec.EmbeddingConfig(
        name=table.name,
        num_embeddings=table.rows,
        embedding_dim=table.dim,
        feature_names=list(table.features),
    )
    collection: nn.Module = torchrec.EmbeddingCollection([config], device=torch.device("meta"))
    return collection


def fbgemm_tables(tables: Sequence[Table], lr: float) -> Any:
    import_torchrec()
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    place = ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
    return ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(table.rows, table.dim, *place) for table in tables],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=lr,
    )


def pipeline_class(name: str) -> Any:
    import_torchrec()
    from torchrec.distributed.train_pipeline import train_pipelines

    return getattr(train_pipelines, name)

"""Train pipelines: schedules that overlap loading and sparse work with the dense step."""

from .context import TrainPipelineContext
from .explain import CallReport, Explanation
from .forwards import EmbeddingPipelinedForward, PipelinedForward, PrefetchPipelinedForward
from .pipeline import TrainPipeline
from .protocol import PipelineError, ShardedModule
from .train_pipelines import (
    PrefetchTrainPipelineSparseDist,
    TrainPipelineBase,
    TrainPipelineSemiSync,
    TrainPipelineSparseDist,
)

__all__ = [
    "CallReport",
    "EmbeddingPipelinedForward",
    "Explanation",
    "PipelineError",
    "PipelinedForward",
    "PrefetchPipelinedForward",
    "PrefetchTrainPipelineSparseDist",
    "ShardedModule",
    "TrainPipeline",
    "TrainPipelineBase",
    "TrainPipelineContext",
    "TrainPipelineSemiSync",
    "TrainPipelineSparseDist",
]

"""Train pipelines: schedules that overlap loading and sparse work with the dense step."""

from .context import TrainPipelineContext
from .explain import CallReport, Explanation
from .forwards import EmbeddingPipelinedForward, PipelinedForward, PrefetchPipelinedForward
from .pipeline import TrainPipeline
from .protocol import PipelineError, ShardedModule
from .source import Leftover
from .stats import StageStats, Stats
from .tally import Status
from .train_pipelines import (
    EvalPipelineSparseDist,
    PrefetchTrainPipelineSparseDist,
    TrainPipelineBase,
    TrainPipelineFusedSparseDist,
    TrainPipelineSemiSync,
    TrainPipelineSparseDist,
    TrainPipelineSparseDistLite,
)

__all__ = [
    "CallReport",
    "EmbeddingPipelinedForward",
    "EvalPipelineSparseDist",
    "Explanation",
    "Leftover",
    "PipelineError",
    "PipelinedForward",
    "PrefetchPipelinedForward",
    "PrefetchTrainPipelineSparseDist",
    "ShardedModule",
    "StageStats",
    "Stats",
    "Status",
    "TrainPipeline",
    "TrainPipelineBase",
    "TrainPipelineContext",
    "TrainPipelineFusedSparseDist",
    "TrainPipelineSemiSync",
    "TrainPipelineSparseDist",
    "TrainPipelineSparseDistLite",
]

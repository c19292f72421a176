"""The four pipelines, with TorchRec's constructor arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from . import schedules
from .context import TrainPipelineContext
from .forwards import EmbeddingPipelinedForward, PipelinedForward, PrefetchPipelinedForward
from .pipeline import In, Out, TrainPipeline
from .schedule import Schedule
from .sites import find_sites, is_fused
from .step import Options

Device = torch.device | str
Optimizer = torch.optim.Optimizer

_REFUSED = {
    "apply_jit": "inputs are found by watching a forward, so there is no traced model to script",
    "pipeline_postproc": "modules that compute a sharded module's input do not run ahead; do that "
    "work in the loader, which does",
    "enable_inplace_copy_batch": "batches are always allocated on the copy stream",
    "free_features_storage_early": "it empties storage that the batch may still share; each tensor "
    "is released after its last stage anyway",
}


def _refuse(**arguments: bool) -> None:
    for name, value in arguments.items():
        if value:
            raise ValueError(f"{name}=True is not supported: {_REFUSED[name]}. Leave it out.")


def _device(device: Device) -> torch.device:
    if not isinstance(device, torch.device | str):
        raise TypeError(
            f"device must be a torch.device or its name, not a {type(device).__name__}. "
            "The order is (model, optimizer, device)."
        )
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device={str(device)!r} is not supported. Use 'cpu' or 'cuda'.")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device={str(device)!r}, but torch finds no CUDA device. Use 'cpu'.")
    if device.type == "cuda" and device.index is None:  # the current device is thread-local
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _options(device: Device, clear_data_dist_inputs: bool = False, **given: Any) -> Options:
    options = Options(_device(device), **given)
    kind, interval = options.context_type, options.replica_sync_interval
    if not (isinstance(kind, type) and issubclass(kind, TrainPipelineContext)):
        raise ValueError(
            f"context_type={kind!r} is not supported. Pass a subclass of "
            "embedline.pipelines.TrainPipelineContext, or leave it out."
        )
    if interval is not None and (not isinstance(interval, int) or interval < 1):
        raise ValueError(
            f"dmp_collection_sync_interval_batches must be 1 or more, or None, not {interval!r}."
        )
    if clear_data_dist_inputs and not options.free_tensors:
        raise ValueError("clear_data_dist_inputs=True contradicts free_tensors=False. Drop one.")
    return options


class TrainPipelineBase(TrainPipeline[In, Out]):
    """Loads batches and copies them to the device ahead of the step. It equals a plain loop."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        device: Device,
        custom_model_fwd: Callable[[In], tuple[Any, Out]] | None = None,
        enable_inplace_copy_batch: bool = False,
        *,
        loader_thread: bool = True,
        free_tensors: bool = True,
    ) -> None:
        _refuse(enable_inplace_copy_batch=enable_inplace_copy_batch)
        options = _options(device, loader_thread=loader_thread, free_tensors=free_tensors)
        super().__init__(model, optimizer, custom_model_fwd, options)

    def _schedule(self) -> Schedule:
        return schedules.base()


class TrainPipelineSparseDist(TrainPipeline[In, Out]):
    """Also exchanges the next batch's ids between ranks. It equals a plain loop."""

    _forward_type = PipelinedForward

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        device: Device,
        execute_all_batches: bool = True,
        apply_jit: bool = False,
        context_type: type[TrainPipelineContext] = TrainPipelineContext,
        pipeline_postproc: bool = False,
        custom_model_fwd: Callable[[In], tuple[Any, Out]] | None = None,
        dmp_collection_sync_interval_batches: int | None = 1,
        enqueue_batch_after_forward: bool = False,
        enable_inplace_copy_batch: bool = False,
        free_features_storage_early: bool = False,
        clear_data_dist_inputs: bool = False,
        *,
        loader_thread: bool = True,
        free_tensors: bool = True,
        dynamic: bool = False,
    ) -> None:
        _refuse(
            apply_jit=apply_jit,
            pipeline_postproc=pipeline_postproc,
            enable_inplace_copy_batch=enable_inplace_copy_batch,
            free_features_storage_early=free_features_storage_early,
        )
        options = _options(
            device,
            clear_data_dist_inputs,
            execute_all_batches=execute_all_batches,
            context_type=context_type,
            replica_sync_interval=dmp_collection_sync_interval_batches,
            loader_thread=loader_thread,
            free_tensors=free_tensors,
            dynamic=dynamic,
        )
        self._load_after_forward = enqueue_batch_after_forward
        super().__init__(model, optimizer, custom_model_fwd, options)

    def _schedule(self) -> Schedule:
        return schedules.sparse_dist(self._load_after_forward)


class PrefetchTrainPipelineSparseDist(TrainPipeline[In, Out]):
    """Also brings the next batches' rows into each module's cache. It equals a plain loop."""

    _forward_type = PrefetchPipelinedForward

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        device: Device,
        execute_all_batches: bool = True,
        apply_jit: bool = False,
        pipeline_postproc: bool = True,
        custom_model_fwd: Callable[[In], tuple[Any, Out]] | None = None,
        enable_inplace_copy_batch: bool = False,
        free_features_storage_early: bool = False,
        clear_data_dist_inputs: bool = False,
        *,
        loader_thread: bool = True,
        free_tensors: bool = True,
        dynamic: bool = False,
        prefetch_batches: int = 1,
    ) -> None:
        _refuse(
            apply_jit=apply_jit,
            enable_inplace_copy_batch=enable_inplace_copy_batch,
            free_features_storage_early=free_features_storage_early,
        )
        options = _options(
            device,
            clear_data_dist_inputs,
            execute_all_batches=execute_all_batches,
            loader_thread=loader_thread,
            free_tensors=free_tensors,
            dynamic=dynamic,
        )
        if not isinstance(prefetch_batches, int) or prefetch_batches < 1:
            raise ValueError(f"prefetch_batches must be 1 or more, not {prefetch_batches!r}.")
        self._prefetch_batches = prefetch_batches
        super().__init__(model, optimizer, custom_model_fwd, options)

    def _schedule(self) -> Schedule:
        waiting = [site.name for site in find_sites(self._model) if site.prefetch_must_wait]
        if waiting and self._prefetch_batches > 1:
            raise ValueError(
                f"prefetch_batches={self._prefetch_batches}, but {waiting[0]} can prefetch only "
                "the next batch. Leave it at 1, or use EmbeddingTables for all tables."
            )
        return schedules.prefetch(self._prefetch_batches, concurrent=not waiting)


class TrainPipelineSemiSync(TrainPipeline[In, Out]):
    """Runs the tables' lookups and updates beside the dense step.

    Up to and including training step `start_batch` it equals a plain loop. Each later batch sees
    embeddings that lack the update of the batch just before it.
    """

    _forward_type = EmbeddingPipelinedForward

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        device: Device,
        execute_all_batches: bool = True,
        apply_jit: bool = False,
        start_batch: int = 900,
        stash_gradients: bool = False,
        pipeline_postproc: bool = True,
        custom_model_fwd: Callable[[In], tuple[Any, Out]] | None = None,
        strict: bool = False,
        dmp_collection_sync_interval_batches: int | None = 1,
        enable_inplace_copy_batch: bool = False,
        free_features_storage_early: bool = False,
        clear_data_dist_inputs: bool = False,
        *,
        loader_thread: bool = True,
        free_tensors: bool = True,
        dynamic: bool = False,
    ) -> None:
        _refuse(
            apply_jit=apply_jit,
            enable_inplace_copy_batch=enable_inplace_copy_batch,
            free_features_storage_early=free_features_storage_early,
        )
        if not isinstance(start_batch, int) or start_batch < 0:
            raise ValueError(f"start_batch must be a step number, 0 or more, not {start_batch!r}.")
        options = _options(
            device,
            clear_data_dist_inputs,
            execute_all_batches=execute_all_batches,
            replica_sync_interval=dmp_collection_sync_interval_batches,
            strict=strict,
            loader_thread=loader_thread,
            free_tensors=free_tensors,
            dynamic=dynamic,
        )
        super().__init__(model, optimizer, custom_model_fwd, options)
        self._start_batch = start_batch
        self._stash_gradients = stash_gradients
        self._stash: dict[torch.Tensor, torch.Tensor | None] | None = None

    def is_semi_sync(self) -> bool:
        """Whether training has reached `start_batch`."""
        return self._steps >= self._start_batch

    def reset(self) -> None:
        super().reset()
        self._stash = None

    def _schedule(self) -> Schedule:
        return schedules.semi_sync()

    def _looks_up_ahead(self) -> bool:
        return self.is_semi_sync()

    def _update(self) -> None:
        """With `stash_gradients`, the dense parameters get each gradient one step late too."""
        if not (self._stash_gradients and self.is_semi_sync()):
            return super()._update()
        earlier = self._stash
        dense = earlier or [p for p in self._model.parameters() if not is_fused(p)]
        self._stash = {p: None if p.grad is None else p.grad.clone() for p in dense}
        if earlier is not None:
            for parameter, grad in earlier.items():
                parameter.grad = grad
            super()._update()

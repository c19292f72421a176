"""From options and an encoding to a model, its optimizer and a pipeline."""

import contextlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ... import models, pipelines
from ...common.devices import is_gpu
from ...readers import Encoding
from ..errors import UserError
from ..options.defaults import step_rows
from ..options.settings import Settings
from . import table_folders

_DISK_CACHE_MB = 64
_EPOCHS_TO_FADE, _FEWEST_STEPS = 4, 50
_PIPELINES: dict[str, Any] = {
    "base": pipelines.TrainPipelineBase,
    "sparse-dist": pipelines.TrainPipelineSparseDist,
    "prefetch": pipelines.PrefetchTrainPipelineSparseDist,
    "semi-sync": pipelines.TrainPipelineSemiSync,
}


def import_modules(names: Sequence[str]) -> None:
    """Import the modules and `.py` files of `--import`, which may register heads."""
    for name in names:
        _import(name, "--import")


def _import(name: str, flag: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return _import_file(Path(name)) if name.endswith(".py") else importlib.import_module(name)
    except Exception as error:
        raise UserError(f"{flag} {name}: {type(error).__name__}: {error}") from error


def _import_file(path: Path) -> ModuleType:
    loaded = getattr(sys.modules.get(path.stem), "__file__", None)
    if loaded and Path(loaded).resolve() == path.resolve():
        return sys.modules[path.stem]
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    sys.path.insert(0, str(path.resolve().parent))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules.setdefault(path.stem, module)
    return module


def build_head(settings: Settings, width: int, tasks: Sequence[str]) -> models.Head:
    """Build the head of `--head`, and check its output's shape on two rows."""
    try:
        head = models.build_head(settings.head, width, tasks=list(tasks))
    except ValueError as error:
        raise UserError(str(error)) from error
    try:
        with torch.no_grad():
            shape = tuple(head.eval()(torch.zeros(2, width)).shape)
    except Exception as error:
        raise UserError(f"The head's forward fails with {type(error).__name__}: {error}") from error
    if shape != (2, len(head.tasks)):
        raise UserError(
            f"For 2 rows the head gives the shape {shape}, not (2, {len(head.tasks)}). Give it one "
            "output for each of its tasks."
        )
    return head.train()


def wants_binary_labels(settings: Settings) -> bool:
    """Return whether the head stays binary even when it is offered regression tasks."""
    probe = ["regression"] * len(settings.label or [""])
    return set(build_head(settings, 8, probe).tasks) == {"binary"}


@contextlib.contextmanager
def embedding_tables(
    settings: Settings, describe: Callable[..., list[models.Table]], on_host: bool, ranks: int
) -> Iterator[models.EmbeddingTables]:
    """Seed torch, and yield the tables that `describe(dim, **options)` lists."""
    cache_mb = settings.cache_mb or (settings.placement == "disk" and _DISK_CACHE_MB)
    with contextlib.ExitStack() as scope:
        folder = None
        if settings.placement == "disk":
            parent = settings.table_dir or settings.out
            folder = scope.enter_context(table_folders.temporary(parent))
        tables = describe(
            settings.dim,
            placement="host" if on_host else settings.placement,
            dtype=getattr(torch, settings.table_dtype),
            init=settings.table_init,
            cache_bytes=max(1, int(cache_mb * 2**20)) if cache_mb else None,
            path=folder,
        )
        torch.manual_seed(settings.seed)
        embeddings = models.EmbeddingTables(tables, _table_optimizer(settings, ranks))
        scope.callback(embeddings.close)
        yield embeddings


@contextlib.contextmanager
def network(settings: Settings, encoding: Encoding, ranks: int = 1) -> Iterator[Any]:
    """Yield the whole model, before any sharding. Its disk tables last as long as the scope."""
    tasks = ["binary" if label.is_binary else "regression" for label in encoding.labels]
    on_host = keeps_tables_on_host(settings, encoding)
    with contextlib.ExitStack() as scope:
        embeddings = scope.enter_context(
            embedding_tables(settings, encoding.tables, on_host, ranks)
        )
        model = _factory(settings, ranks)(
            embeddings,
            dense_features=encoding.dense_features,
            head=lambda width: build_head(settings, width, tasks),
        )
        if not isinstance(getattr(model, "head", None), models.Head):
            raise UserError(
                f"--model {settings.model} must return a module whose attribute `head` is what "
                "head(width) has returned. docs/train.md has an example."
            )
        for module in model.modules():
            if isinstance(module, models.EmbeddingTables) and module is not embeddings:
                scope.callback(module.close)
        _check_tasks(model.head.tasks, encoding)
        yield model


def keeps_tables_on_host(settings: Settings, encoding: Encoding) -> bool:
    """Growing tables cannot follow the model to a GPU."""
    return settings.placement == "device" and any(c.rows is None for c in encoding.sparse)


def _factory(settings: Settings, ranks: int) -> Any:
    """Return what builds the network of `--model` from its tables, dense features and head."""
    module, _, name = settings.model.rpartition(":")
    if module:
        if not callable(factory := getattr(_import(module, "--model"), name, None)):
            raise UserError(f"--model: {module} has no function or class {name}.")
        try:
            inspect.signature(factory).bind(None, dense_features=None, head=None)
        except TypeError as error:
            raise UserError(
                f"--model: {name} must take (embeddings, dense_features, head): {error}."
            ) from None
        return factory
    options: dict[str, Any] = {
        "bottom_mlp": (64,),
        "top_mlp": settings.top_mlp,
        "dropout": settings.dropout,
        "batch_norm": settings.batch_norm,
        "linear": bool(settings.linear),
        "step_rows": step_rows(settings, ranks),
    }
    if name == "dlrm":
        return partial(models.DLRM, **options)
    options.update(cross_layers=settings.cross_layers, cross_rank=settings.cross_rank or None)
    return partial(
        models.DCNv2, **options, parallel=settings.cross == "parallel", fm=bool(settings.fm)
    )


def _table_optimizer(settings: Settings, ranks: int) -> models.TableOptimizer:
    """Give Adagrad an `eps` of a few rows' gradient.

    That keeps rare ids near zero. With a tiny `eps`, the first step would be as large for an id
    seen once as for a common one.
    """
    name, rate, decay = settings.table_optimizer, settings.table_lr, settings.table_decay
    assert rate is not None and decay is not None and settings.table_damping is not None
    eps = settings.table_damping / step_rows(settings, ranks) if "adagrad" in name else 1e-8
    return models.TableOptimizer(name, rate, eps=eps, weight_decay=decay)


def _check_tasks(tasks: Sequence[str], encoding: Encoding) -> None:
    if len(tasks) != len(encoding.labels):
        raise UserError(
            f"The head has {len(tasks)} task(s), but there are {len(encoding.labels)} label(s). "
            "Give --label one for each task; --head mmoe takes any number."
        )
    for task, label in zip(tasks, encoding.labels, strict=True):
        if task == "binary" and not label.is_binary:
            raise UserError(f"The label {label.name} is not 0 or 1. Pass --positive-from.")


def place_model(
    model: nn.Module, settings: Settings, device: torch.device, ranks: int
) -> nn.Module:
    """Move the model to the device, and shard it if there are several ranks or a `--wrap`."""
    if ranks == 1 and not settings.wrap:
        return model.to(device)
    policy = wrap_policy(settings.wrap, model) if settings.wrap else None
    return models.shard(model.to(device), device, wrap_policy=policy)


def wrap_policy(text: str, model: nn.Module) -> Any:
    """Return the policy for `--wrap text`. Class names are looked up among the model's modules."""
    kind, _, argument = text.partition(":")
    if kind != "class":
        return models.wrap_by_size(int(argument)) if kind == "size" else models.always_wrap
    kinds = (kind for each in model.modules() for kind in type(each).__mro__)
    classes = {kind.__name__: kind for kind in kinds if nn.Module in kind.__mro__[1:]}
    for name in set(argument.split(",")) - classes.keys():
        raise UserError(f"--wrap: the model has no {name}. It has {', '.join(sorted(classes))}.")
    return models.wrap_by_class(*(classes[name] for name in argument.split(",")))


def optimizer(
    model: nn.Module, settings: Settings, device: torch.device, batches: int
) -> torch.optim.Optimizer:
    """Build the optimizer for epochs of that many batches."""
    assert settings.lr is not None
    if (decay := settings.weight_decay) is None:
        # Scale the decay to the data, so that a weight with no gradient fades over a few epochs.
        steps = max(_FEWEST_STEPS, batches / settings.accumulate)
        decay = 1 / (settings.lr * _EPOCHS_TO_FADE * steps)
    # Only a fused optimizer lets the GPU skip a step by itself.
    return models.make_optimizer(
        model, torch.optim.AdamW, lr=settings.lr, weight_decay=decay, fused=is_gpu(device) or None
    )


def pipeline(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    settings: Settings,
    device: torch.device,
    **of_task: Any,
) -> pipelines.TrainPipeline[Any, Any]:
    """Build the pipeline of `--pipeline`, with the options that its task needs."""
    if settings.compile:
        models.compile_dense(model)
    options = {"start_batch": settings.start_batch} if settings.pipeline == "semi-sync" else {}
    try:
        made: pipelines.TrainPipeline[Any, Any] = _PIPELINES[settings.pipeline](
            model,
            optimizer,
            device,
            accumulate=settings.accumulate,
            micro_batches=settings.micro_batches,
            autocast=torch.bfloat16 if settings.bfloat16 else None,
            clip_norm=settings.clip_norm,
            non_finite=settings.non_finite,
            freeze=settings.freeze,
            timeout=settings.timeout,
            **options,
            **of_task,
        )
    except ValueError as error:
        raise UserError(f"--{error}") from error
    return made

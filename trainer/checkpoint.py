"""Saving and loading all that a run needs to go on."""

import contextlib
import os
import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from embedline.pipelines import TrainPipeline

from . import folder, model_state, replicas, torchrec_adapter
from .folder import CheckpointError
from .model_state import ModelState
from .optimizer_state import OptimizerState
from .table_state import TableState
from .together import Together

Pipeline = TrainPipeline[Any, Any]
_FLAT = {"flatten_state_dict": False, "flatten_sharded_tensors": False}


def save_checkpoint(path: str | os.PathLike[str], pipeline: Pipeline, *, extra: Any = None) -> None:
    """Save model, optimizers, tables, schedules, random state and position in the folder `path`.

    Every rank must call it, with one folder that they all see. The checkpoint that is there stays
    whole until the new one is. `extra` is anything of your own that can be pickled.
    """
    if not isinstance(pipeline, TrainPipeline):
        raise TypeError(f"Pass (path, pipeline), not a {type(pipeline).__name__} as the pipeline.")
    path, model = Path(path).expanduser(), pipeline._model
    pipeline.synchronize()
    failed = f"Cannot save to {path}: {{}}. The checkpoint that was there, if any, is unchanged."
    together = Together(model, pipeline._device, failed)
    with contextlib.ExitStack() as scope:
        is_first, own = together.rank == 0, {"extra": extra}
        together.run(lambda: own.update(pipeline=pipeline.state_dict()))
        data = (
            path / together.run(lambda: is_first and scope.enter_context(folder.new_data(path)))[0]
        )
        pipeline._updater.replicas.align()
        together.run(lambda: _require_shared(data))
        tables = _write(data, pipeline, own, together)
        names = together.run(lambda: is_first and sorted(os.listdir(data)))[0]
        mine = names[together.rank :: together.size]
        files = together.run(lambda: {name: folder.fingerprint(data / name) for name in mine})
        contents = {"data": data.name, "ranks": together.size, **tables, "files": _merged(files)}
        together.run(lambda: folder.commit(path, contents) if is_first else None)


def _require_shared(data: Path) -> None:
    if not data.is_dir():
        raise CheckpointError(
            f"This rank does not see {data}, which rank 0 has made. Give all ranks one folder, on "
            "a file system that they share."
        )


def _write(
    data: Path, pipeline: Pipeline, own: dict[str, Any], together: Together
) -> dict[str, Any]:
    """Write this rank's files, and return what the manifest says of them."""
    model, entries = pipeline._model, dict[str, Any]()
    optimizer, tables = OptimizerState(model, pipeline._optimizer), TableState(model)
    held = [name for names in together.gather(tables.local_names()) for name in names]
    if len(set(held)) < len(held):
        raise CheckpointError(
            "Each rank trains its own copy of the model's EmbeddingTables, since DDP does not see "
            "them. Use embedline.models.shard(model, device)."
        )

    def collect() -> dict[str, Any]:
        described, of_tables = tables.save(data)
        entries.update({**ModelState(model).entries, **optimizer.entries(), **of_tables})
        return described

    described = _merged(together.run(collect))
    tensors = {key: value for key, value in entries.items() if isinstance(value, torch.Tensor)}
    own["objects"] = {key: value for key, value in entries.items() if key not in tensors}
    own["collisions"] = torchrec_adapter.collision_history(model)
    own["settings"] = _merged(together.gather(optimizer.settings())[::-1])
    own["tensors"] = {
        key: replicas.local_parts(tensors.pop(key)) for key in replicas.differing(tensors, together)
    }

    def write_own() -> list[str]:
        with open(data / f"rank-{together.rank}.pt", "wb") as file:
            torch.save(own, file)
            file.flush()
            os.fsync(file.fileno())
        sharded = model_state.sharded_by_hand(model)
        return [key for key in own["tensors"] if key.startswith(sharded)]

    def write_shared() -> None:
        planner = dcp.DefaultSavePlanner(**_FLAT, dedup_save_to_lowest_rank=True)
        with _quiet():
            dcp.save(
                tensors, storage_writer=dcp.FileSystemWriter(data), planner=planner,
                process_group=together.group, no_dist=together.group is None,
            )  # fmt: skip

    by_hand = sorted({key for keys in together.run(write_own) for key in keys})
    together.run(write_shared)
    return {"tables": described, "sharded_by_hand": by_hand}


def load_checkpoint(
    path: str | os.PathLike[str], target: Pipeline | nn.Module, *, position: bool = True
) -> Any:
    """Load a checkpoint into a pipeline, or its weights alone into a model. Return its `extra`.

    Every rank must call it. With `position=False` the next iterator is taken from its start.
    Loading unpickles, so load only checkpoints that you trust.
    """
    if not isinstance(target, TrainPipeline | nn.Module):
        raise TypeError(f"Pass (path, pipeline or model), not a {type(target).__name__}.")
    path = Path(path).expanduser()
    model, pipeline = (target, None) if isinstance(target, nn.Module) else (target._model, target)
    devices = (parameter.device for parameter in model.parameters())
    device = pipeline._device if pipeline else next(devices, torch.device("cpu"))
    together = Together(model, device, f"Cannot load {path}: {{}}. Nothing was changed.")
    if pipeline:
        pipeline.synchronize()

    def verify() -> dict[str, Any]:
        manifest = folder.read_manifest(path)
        for name in sorted(manifest["files"])[together.rank :: together.size]:
            folder.verify(path / manifest["data"] / name, manifest["files"][name])
        return manifest

    manifest = together.run(verify)[0]
    load = _Load(path / manifest["data"], manifest, model, pipeline, together)
    together.run(load.check)
    together.failed = f"Cannot load {path}: {{}}. The model is partly loaded."
    together.run(lambda: load.apply(position))
    if pipeline:
        pipeline._updater.replicas.align()
    return load.own["extra"]


class _Load:
    def __init__(
        self,
        data: Path,
        manifest: dict[str, Any],
        model: nn.Module,
        pipeline: Pipeline | None,
        together: Together,
    ) -> None:
        self._data, self._manifest, self._model, self._pipeline = data, manifest, model, pipeline
        self._same_ranks = manifest["ranks"] == together.size
        self._rank = together.rank if self._same_ranks else 0

    def check(self) -> None:
        """Find all that would not fit, and change nothing."""
        file = self._data / f"rank-{self._rank}.pt"
        try:
            self.own = own = torch.load(file, map_location="cpu", weights_only=False)
        except (pickle.UnpicklingError, ImportError, AttributeError) as error:
            raise CheckpointError(
                f"{file} holds an object that this program cannot make ({error}). Define or "
                "install its class."
            ) from error
        shared = dcp.FileSystemReader(self._data).read_metadata().state_dict_metadata
        saved: dict[str, Any] = {**shared, **dict.fromkeys(own["objects"])}
        self._state, self._tables = ModelState(self._model), TableState(self._model)
        self._tables.check(self._manifest["tables"], needs_state=self._pipeline is not None)
        if not self._same_ranks and (by_hand := self._manifest["sharded_by_hand"]):
            raise CheckpointError(
                f"{by_hand[0]} differs from rank to rank, and nothing tells how to split it anew. "
                f"Load it on {self._manifest['ranks']} ranks, or let the module's state_dict() "
                "give a ShardedTensor or a DTensor."
            )
        self._places = dict(self._state.entries)
        for key in saved:
            if key.startswith(model_state.PREFIX) and key not in self._places:
                raise CheckpointError(f"Only the checkpoint has {key}. Build the model as it was.")
        self._check_shapes(saved, "Build the model as it was")
        if self._pipeline:
            self._pipeline._check_state(own["pipeline"])
            self._optimizer = OptimizerState(self._model, self._pipeline._optimizer)
            self._optimizer.check(own["settings"])
            self._places.update(self._optimizer.places_for(saved))
            self._check_shapes(saved, "Keep the optimizer and sharding, or load the weights alone")

    def _check_shapes(self, saved: dict[str, Any], fix: str) -> None:
        for key, place in self._places.items():
            if key not in saved:
                raise CheckpointError(f"The checkpoint lacks {key}. {fix}.")
            if saved[key] and key not in self.own["tensors"] and saved[key].size != place.size():
                raise CheckpointError(
                    f"{key} was saved with the shape {tuple(saved[key].size)}, but here it has "
                    f"{tuple(place.size())}. {fix}."
                )

    def apply(self, position: bool) -> None:
        own, places, described = self.own, self._places, self._manifest["tables"]
        if self._pipeline:
            self._pipeline.reset()
        shared = {
            key: place
            for key, place in {**places, **self._tables.places_for(described)}.items()
            if key not in own["objects"] and key not in own["tensors"]
        }
        with _quiet():
            reader, planner = dcp.FileSystemReader(self._data), dcp.DefaultLoadPlanner(**_FLAT)
            dcp.load(shared, storage_reader=reader, planner=planner, no_dist=True)
        for key in places.keys() & own["tensors"].keys():
            for offsets, part in replicas.local_parts(places[key]).items():
                saved = own["tensors"][key][offsets]
                if part.shape == saved.shape:
                    part.detach().copy_(saved)
                else:  # optimizer state, which was made in the shape of another rank's
                    places[key] = saved.to(part.device)
        places.update({key: own["objects"][key] for key in places.keys() & own["objects"].keys()})
        self._tables.load(described, self._data)
        self._state.load(places)
        if self._pipeline and self._same_ranks:
            torchrec_adapter.restore_collision_history(self._model, own["collisions"])
        if self._pipeline:
            self._optimizer.load(places, own["settings"])
            self._pipeline.load_state_dict(own["pipeline"], position=position)


def _merged(parts: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for part in parts for key, value in part.items()}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        warnings.filterwarnings("ignore", "Please use DTensor")
        yield

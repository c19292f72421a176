"""The format of a pipeline's `state_dict()`.

What belongs to one rank is one value of bytes, under a key of that rank's own. That way
`torch.distributed.checkpoint` neither merges the ranks' parts nor needs their layout to load them.
"""

import pickle
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...common.compat.schedulers import PER_GROUP_KEYS
from ..core.options import Options
from ..data import loader_state, random_state
from ..data.position import Position
from ..data.progress import EpochPhase, TrainProgress
from ..errors import PipelineError, logger
from ..optim.accumulation import LossLayout
from ..optim.step import OptimizerStep

FORMAT_VERSION = 2


def pack(
    progress: TrainProgress,
    step: OptimizerStep,
    options: Options,
    stash: Any,
    rank: int,
    ranks: int,
) -> dict[str, Any]:
    """Return the state of one rank. `stash` is what a subclass of the pipeline adds."""
    if progress.carried_over:
        raise PipelineError(
            f"{progress.carried_over} batches of an earlier iterator are still in flight, and no "
            "position can describe that. Run them before you save, or drop them with reset(). With "
            "execute_all_batches=False, save after an epoch's first two steps."
        )
    if progress.lacks_loader:
        progress.lacks_loader = False
        logger.warning("The loader's own state is not saved. For that, pass it as loader=.")
    position = progress.position
    if position == Position():  # no batch has run yet
        position = Position(loader_state=loader_state.capture(options["loader"]))
    if isinstance(failure := position.loader_state, Exception):
        raise PipelineError(f"The loader's state cannot be saved: {failure!r}") from failure
    scaler, layout = options["grad_scaler"], step.accumulator.loss_layout
    own = {
        "schedulers": [scheduler.state_dict() for scheduler in options["scheduler"]],
        "scaler": scaler.state_dict() if scaler else None,
        "position": position.to_state(),
        "epoch_end": progress.epoch_phase.value,
        "random": progress.random_state or random_state.capture(options["device"]),
        "loss": layout.description if layout else None,
        "window": step.window_state(),
        "accumulate": options["accumulate"],
        "stash": stash,
    }
    return {
        "format_version": FORMAT_VERSION,
        "ranks": ranks,
        "epochs": progress.epochs,
        "batches": progress.batches,
        "steps": step.steps,
        "skipped": step.skipped,
        f"rank_{rank}": pickle.dumps(own),
    }


def read(state: Mapping[str, Any], options: Options, rank: int, ranks: int) -> dict[str, Any]:
    """Check a state, and return this rank's part of it in today's format. Nothing is changed."""
    if not isinstance(state, Mapping) or "format_version" not in state:
        raise PipelineError("This is no pipeline's state. Pass what state_dict() has returned.")
    if state["format_version"] not in (1, FORMAT_VERSION):
        raise PipelineError(
            f"The pipeline's state has format version {state['format_version']}, and this "
            f"Embedline reads up to {FORMAT_VERSION}. Upgrade Embedline."
        )
    rank_keys = [key for key in state if key.startswith("rank_")]
    key = f"rank_{rank}" if state["ranks"] == ranks or not rank_keys else rank_keys[0]
    if key not in state:
        raise PipelineError(
            f"This is the state of {' and '.join(rank_keys) or 'no rank'}, not of rank {rank}. Let "
            "every rank save and load its own."
        )
    own: dict[str, Any] = pickle.loads(state[key])
    if state["format_version"] == 1:
        _upgrade_format_1(own)
    comparisons = [
        ("scheduler", len(own["schedulers"]), len(options["scheduler"])),
        ("grad_scaler", own["scaler"] is not None, options["grad_scaler"] is not None),
    ]
    if own["window"]:  # between two steps, accumulate may change
        comparisons.append(("accumulate", own["accumulate"], options["accumulate"]))
    for name, saved, given in comparisons:
        if saved != given:
            raise PipelineError(
                f"The state is from a pipeline with another {name}= ({saved}, here {given}). Give "
                "this one the same, or load the model's weights alone."
            )
    return own


def _upgrade_format_1(own: dict[str, Any]) -> None:
    """Format 1 had a digest of one batch, and one held gradient for each table."""
    position = own["position"]
    position.update(arrays_checksum=0, lists_checksum=0, scalars_checksum=0)
    position["checksum_first_batch"] = position["batches"]
    if own["window"]:
        window = own["window"]["window"]
        window["unit_rows"] = window.pop("first_rows")
        for held in (held for module in own["window"]["tables"].values() for held in module):
            held.update({table: [gradient] for table, gradient in held.items()})


def restore(
    state: Mapping[str, Any],
    own: dict[str, Any],
    step: OptimizerStep,
    options: Options,
    ranks: int,
    with_position: bool,
) -> TrainProgress:
    """Apply a state and the part that `read` has returned. Return the progress to go on with."""
    has_same_ranks = state["ranks"] == ranks
    step.steps, step.skipped, step.processor.grad_norm = state["steps"], state["skipped"], None
    step.accumulator.loss_layout = LossLayout.from_description(own["loss"]) if own["loss"] else None
    step.load_window_state(own["window"] if has_same_ranks else None)
    for scheduler, saved in zip(options["scheduler"], own["schedulers"], strict=True):
        scheduler.load_state_dict(
            saved if has_same_ranks else _for_present_groups(saved, scheduler.state_dict())
        )
    if scaler := options["grad_scaler"]:
        scaler.load_state_dict(own["scaler"])
    progress = TrainProgress(batches=state["batches"], epochs=state["epochs"])
    if not has_same_ranks:
        if with_position or own["window"]:
            logger.warning(
                "The state is from %d ranks, and there are %d. The epoch starts again; the "
                "loaders' and random states, and gradients not yet applied, are left out.",
                *(state["ranks"], ranks),
            )
        return progress
    if with_position:
        progress.position = Position.from_state(own["position"])
        progress.epoch_phase = EpochPhase(own["epoch_end"])
        _restore_loader(progress, options["loader"])
    random_state.restore(own["random"], options["device"])
    if progress.is_resuming:
        progress.random_state = own["random"]
    return progress


def _restore_loader(progress: TrainProgress, loader: Any) -> None:
    position, phase = progress.position, progress.epoch_phase
    has_begun = bool(position.batches or position.failures_since)
    progress.is_resuming = has_begun and phase is EpochPhase.RUNNING
    if not isinstance(position.loader_state, bytes):
        return
    if loader is not None:
        loader_state.restore(loader, position.loader_state, phase is EpochPhase.CUT_SHORT)
    elif not progress.is_resuming:
        progress.position = replace(position, loader_state=None)
        logger.warning("The loader's saved state is not restored. For that, pass it as loader=.")


def _for_present_groups(saved: Any, present: Any) -> Any:
    """A rank has a parameter group for each of its kernels, so other ranks have other groups."""
    if isinstance(saved, list) and isinstance(present, list) and len(saved) == len(present):
        return list(map(_for_present_groups, saved, present))
    if not (isinstance(saved, dict) and isinstance(present, dict)):
        return saved
    return {
        key: present[key] if key in PER_GROUP_KEYS else _for_present_groups(item, present.get(key))
        for key, item in saved.items()
    }

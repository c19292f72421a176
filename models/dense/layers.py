"""The dense layers of the networks. Each is plain torch wherever its fast path does not apply."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn

from ...common.jit import has_jit
from ..compat.modules import only_runs_forward
from ..triton_support import uses_triton
from . import interaction
from .cross import cross_quickly
from .eligibility import are_plain, product_dtype
from .linear import linear_relu_quickly

_MOST_VECTORS_ON_A_GPU = 32
"""The products of more would not stay in the registers."""


def interact_quickly(layout: interaction.VectorLayout, *sources: Any) -> torch.Tensor | None:
    """Return the dot interaction of these vectors in float32, or None if no fast path applies."""
    if product_dtype(*sources) and has_jit():
        fused: Any = interaction.FusedDotInteraction
    elif _suits_triton(layout, sources):
        from .triton_interaction import TritonDotInteraction as fused
    else:
        return None
    result: torch.Tensor = fused.apply(layout, *(source.float() for source in sources))
    return result


def _suits_triton(layout: interaction.VectorLayout, sources: Sequence[Any]) -> bool:
    return (
        are_plain(*sources)
        and all((each.device, each.dtype) == (sources[0].device, torch.float32) for each in sources)
        and len(layout.places) <= _MOST_VECTORS_ON_A_GPU
        and not torch.is_autocast_enabled("cuda")
        and uses_triton(sources[0].device)
    )


def _linear_or_any(layer: Any, values: torch.Tensor) -> torch.Tensor:
    quick = linear_relu_quickly(values, layer, None)
    result: torch.Tensor = layer(values) if quick is None else quick
    return result


class MLP(nn.Sequential):
    """Linear layers, each with a ReLU, and perhaps batch norm before that and dropout after."""

    @classmethod
    def of(cls, widths: Sequence[int], dropout: float = 0, batch_norm: bool = False) -> "MLP":
        """Build the layers from the input's width and each layer's."""
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be from 0 to below 1, not {dropout}.")
        if min(widths) < 1:
            raise ValueError(
                f"Every layer needs a width of 1 or more, but the widths are {widths}."
            )
        layers = cls()
        for fan_in, fan_out in pairwise(widths):
            layers.append(nn.Linear(fan_in, fan_out))
            layers.extend([nn.BatchNorm1d(fan_out)] if batch_norm else [])
            layers.append(nn.ReLU())
            layers.extend([nn.Dropout(dropout)] if dropout else [])
        return layers

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only such a block)
            if product_dtype(input):
                return self._fuse_where_possible(input)
        for module in self:
            input = module(input)
        return input

    def _fuse_where_possible(self, values: torch.Tensor) -> torch.Tensor:
        pending: list[Any] = list(self)
        fused = None
        while pending:
            layer, is_chained = pending.pop(0), fused is not None
            fused = linear_relu_quickly(values, layer, pending[0], is_chained) if pending else None
            values = _linear_or_any(layer, values) if fused is None else fused
            del pending[: fused is not None]
        return values


class DotInteraction(nn.Module):
    """The dense vector, then the dot product of each pair of vectors."""

    def __init__(self, vectors: int, dim: int) -> None:
        super().__init__()
        self.vectors, self.dim = vectors, dim
        self.width = dim + vectors * (vectors - 1) // 2
        # No buffer: `to_empty` would leave that unset, and DDP would send it in every step.
        self.pairs = interaction.pairs_of(vectors)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self.pairs = interaction.pairs_of(self.vectors).to(fn(self.pairs).device)
        return super()._apply(fn, recurse)

    def forward(self, joined: torch.Tensor) -> torch.Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if are_plain(joined) and joined.shape[1:] == (self.vectors * self.dim,):
                places = [(0, at * self.dim, joined.shape[1]) for at in range(self.vectors)]
                fused = interact_quickly(
                    interaction.VectorLayout(len(joined), self.dim, places), joined
                )
                if fused is not None:
                    return fused
        return interaction.interact_in_torch(
            joined, self.pairs.to(joined.device), self.vectors, self.dim
        )


def interact_in_place(
    module: Any, dense: torch.Tensor, pooled: Any, features: Sequence[str]
) -> torch.Tensor | None:
    """Return `module`'s result without a joined copy of its input, or None if it needs one."""
    if not (are_plain(dense) and only_runs_forward(module, DotInteraction)):
        return None
    if not hasattr(pooled, "length_per_key"):
        return None
    keys, widths, dim = pooled.keys(), pooled.length_per_key(), module.dim
    source, blocks = pooled._blocks() if hasattr(pooled, "_blocks") else (pooled.values(), None)
    rows = len(dense)
    fits = (
        sorted(keys) == sorted(features)
        and len(set(keys)) == len(keys) == module.vectors - 1
        and dense.shape[1:] == tuple(set(widths)) == (dim,)
        and source.shape == ((rows * sum(widths),) if blocks else (rows, sum(widths)))
    )
    if not fits:
        return None
    blocks = blocks or [sum(widths)]
    found = [
        (1, rows * (end - block) + column, block)
        for block, end in zip(blocks, accumulate(blocks), strict=True)
        for column in range(0, block, dim)
    ]
    by_key = dict(zip(keys, found, strict=True))
    layout = interaction.VectorLayout(
        rows, dim, [(0, 0, dim), *(by_key[name] for name in features)]
    )
    return interact_quickly(layout, dense, source)


class CrossNetwork(nn.Module):
    """Layers of x <- x0 * (W x + b) + x. Unless `rank` is None, W is a product U V."""

    def __init__(self, width: int, layers: int, rank: int | None) -> None:
        super().__init__()
        self.width = width
        self.layers = nn.ModuleList(
            MLP(nn.Linear(width, width))
            if rank is None
            else nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
            for _ in range(layers)
        )

    def forward(self, joined: torch.Tensor) -> torch.Tensor:
        if not torch.jit.is_scripting():
            fused = self._all_at_once(joined)
            if fused is not None:
                return fused
        crossed = joined
        for layer in self.layers:
            crossed = torch.addcmul(crossed, joined, layer(crossed))
        return crossed

    def _all_at_once(self, joined: torch.Tensor) -> torch.Tensor | None:
        layers: list[Any] = list(self.layers)
        if not product_dtype(joined) or not all(map(_is_as_built, layers)):
            return None
        return cross_quickly(joined, [(down.weight, up.weight, up.bias) for down, up in layers])


def _is_as_built(layer: Any) -> bool:
    """Return whether a cross layer is still two linear layers, with no hook."""
    return (
        only_runs_forward(layer, nn.Sequential)
        and all(only_runs_forward(part, nn.Linear) for part in layer)
        and [part.bias is None for part in layer] == [True, False]
    )

"""SASRec's transformer block."""

from collections.abc import Callable

import torch
from torch import nn

from ..dense.layers import MLP

Attention = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes `qkv` and `bias`, as in `attention.py`."""
_LEVELS = 2**16


class Dropout(nn.Dropout):
    """On a CPU it cuts each random number into four, since drawing them is most of its time."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not (self.training and self.p and input.is_cpu):
            return super().forward(input)
        words = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.int16)[: input.numel()].view(input.shape)
        kept = min(max(1, round((1 - self.p) * _LEVELS)), _LEVELS - 1)
        return input * (draws < kept - _LEVELS // 2).float().mul_(_LEVELS / kept).to(input.dtype)


class Block(nn.Module):
    """Attention and an MLP, each after a layer norm and beside a residual connection."""

    def __init__(self, dim: int, heads: int, max_length: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm, self.qkv = nn.LayerNorm(dim), MLP(nn.Linear(dim, 3 * dim))
        # At first the item that is n places back gets a share in proportion to 1 / (n + 1).
        self.distance_bias = nn.Parameter(-torch.arange(1, max_length + 1).log().repeat(heads, 1))
        self.mix, self.mlp_norm = MLP(nn.Linear(dim, dim)), nn.LayerNorm(dim)
        self.mlp = MLP(nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, dim))
        self.dropout = Dropout(dropout)

    def forward(self, tokens: torch.Tensor, attention: Attention) -> torch.Tensor:
        heads = self.distance_bias.shape[0]
        qkv = self.qkv(self.attention_norm(tokens)).unflatten(-1, (3, heads, -1))
        tokens = tokens + self.dropout(self.mix(attention(qkv, self.distance_bias)))
        result: torch.Tensor = tokens + self.dropout(self.mlp(self.mlp_norm(tokens)))
        return result

"""A head of your own: the focal loss (Lin et al., 2017), which weighs easy rows down.

embedline train FILE --import examples/custom_head.py --head "focal(gamma=1.5)"
"""

import torch
from torch import nn

from embedline.models import Head, register_head


@register_head("focal")
class FocalHead(Head):
    """Its one task is binary, so it inherits probabilities as scores, AUC and log loss."""

    def __init__(self, width: int, gamma: float = 2.0) -> None:
        super().__init__()
        if gamma < 0:
            raise ValueError(f"gamma must be 0 or more, not {gamma}")
        self.output, self.gamma = nn.Linear(width, 1), gamma

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.output(hidden)

    def loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        plain = nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        return (plain * (1 - torch.exp(-plain)).clamp(1e-6) ** self.gamma).mean()

"""A network of your own for the command.

embedline train clicks.csv --model examples/custom_network.py:Network
"""

import torch
from torch import nn

from embedline.models import Output


class Network(nn.Module):
    """One hidden layer on all embeddings and dense features."""

    def __init__(self, embeddings, dense_features, head):
        super().__init__()
        self.embeddings = embeddings
        self.features = [name for table in embeddings.tables for name in table.features]
        width = dense_features + sum(table.dim for table in embeddings.tables)
        self.hidden = nn.Sequential(nn.Linear(width, 64), nn.GELU())
        self.head = head(64)

    def forward(self, batch):
        pooled = self.embeddings(batch.sparse_features).to_dict()
        joined = torch.cat([batch.dense_features, *(pooled[name] for name in self.features)], 1)
        logits = self.head(self.hidden(joined)).squeeze(1)
        loss = self.head.loss(logits, batch.labels)
        return loss, Output(loss.detach(), logits.detach(), batch.labels)

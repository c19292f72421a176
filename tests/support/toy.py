"""A one-rank sharded module in plain torch that reports what is done to it."""

from dataclasses import dataclass

import torch
from torch import nn

ROWS = 12


class Done:
    def __init__(self, value):
        self.value = value

    def wait(self):
        return self.value


@dataclass
class Context:
    number: int = -1
    scale: torch.Tensor | None = None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, anchor, table, number, rows):
        ctx.table, ctx.number = table, number
        ctx.save_for_backward(rows)
        return table.weight[rows]

    @staticmethod
    def backward(ctx, grad):
        (rows,) = ctx.saved_tensors
        ctx.table.on_event("update", ctx.number, grad)
        # A product, since index_add_ on a GPU adds in no fixed order.
        hits = rows[None, :] == torch.arange(ROWS, device=rows.device)[:, None]
        ctx.table.weight.sub_(hits.to(grad.dtype) @ grad, alpha=0.5)
        return None, None, None, None


class ToyTable(nn.Module):
    """An id is ROWS * the batch's number + a row, so that each event can name its batch."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randn(ROWS, 4))
        self.on_event = lambda name, number, tensor: None

    def create_context(self):
        return Context()

    def input_dist(self, ctx, ids):
        ctx.number = int(ids[0]) // ROWS
        ctx.scale = torch.ones(1, device=ids.device)
        rows = ids % ROWS
        self.on_event("input_dist", ctx.number, rows)
        return Done(Done(rows))

    def prefetch(self, dist_input, forward_stream=None, ctx=None):
        self.weight[dist_input].sum()  # touches what a cache would
        self.on_event("prefetch", ctx.number, dist_input)

    def compute_and_output_dist(self, ctx, rows):
        anchor = torch.empty(0, device=rows.device, requires_grad=True)
        embeddings = _Lookup.apply(anchor, self, ctx.number, rows) * ctx.scale
        self.on_event("lookup", ctx.number, embeddings)
        return embeddings

    compute = compute_and_output_dist

    def output_dist_part(self, ctx, embeddings, take):
        return take(embeddings)[0] * ctx.scale

    def forward(self, ids):
        ctx = self.create_context()
        return self.compute_and_output_dist(ctx, self.input_dist(ctx, ids).wait().wait())


class ToyModel(nn.Module):
    """`embed(model, batch)` is the part of forward that calls the tables."""

    def __init__(self, embed=None):
        super().__init__()
        self.table, self.other = ToyTable(), ToyTable()
        self.dense = nn.Linear(4, 1)
        self.embed = embed or (lambda model, batch: model.table(batch["ids"]))
        self.on_forward = lambda batch: None

    def look_up(self, batch):
        return self.embed(self, batch)

    def forward(self, batch, looked_up=None):
        self.on_forward(batch)
        embeddings = self.look_up(batch) if looked_up is None else looked_up
        hidden = embeddings + batch["dense"]
        del embeddings
        predictions = self.dense(hidden.tanh()).squeeze(1)
        return (predictions - 1).square() / 8, predictions.detach()


def build(embed=None, device="cpu"):
    torch.manual_seed(0)
    model = ToyModel(embed).to(device)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def make_batch(number):
    generator = torch.Generator().manual_seed(number)
    ids, more = torch.randint(ROWS, (2, 8), generator=generator) + ROWS * number
    return {
        "number": number,
        "ids": ids.clone(),
        "more": more.clone(),
        "dense": torch.randn(8, 4, generator=generator),
    }


def make_batches(count=7, start=0):
    return [make_batch(number) for number in range(start, start + count)]

"""Train a sharded DLRM through a pipeline.

python examples/train_loop.py
torchrun --standalone --nproc-per-node 2 examples/train_loop.py
"""

import os

import torch
import torch.distributed as dist

from embedline.models import DLRM, Table, make_optimizer, shard
from embedline.pipelines import TrainPipelineSparseDist
from embedline.readers import synthetic_batches


def start_rank() -> torch.device:
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), "nccl"
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return device


def mean_loss(pipeline: TrainPipelineSparseDist, batches) -> float:
    losses = []
    while True:
        try:
            losses.append(pipeline.progress(batches).loss)
        except StopIteration:
            return torch.stack(losses).mean().item()


def main() -> None:
    device = start_rank()
    rank = dist.get_rank()
    torch.manual_seed(0)
    tables = [Table(name, rows=1000, dim=16) for name in ("user", "item", "context")]
    model = shard(DLRM(tables, top_mlp=(64,)), device)
    optimizer = make_optimizer(model, torch.optim.Adam, lr=0.01)

    with TrainPipelineSparseDist(model, optimizer, device) as pipeline:
        for epoch in range(3):
            model.train()
            batches = synthetic_batches(tables, 256, batches=30, seed=100 * epoch + rank)
            train_loss = mean_loss(pipeline, batches)

            model.eval()
            with torch.no_grad():
                batches = synthetic_batches(tables, 256, batches=5, seed=1000 + rank)
                valid_loss = mean_loss(pipeline, batches)
            if rank == 0:
                print(f"epoch {epoch}: train loss {train_loss:.4f}, valid loss {valid_loss:.4f}")
        if rank == 0:
            print(pipeline.explain())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

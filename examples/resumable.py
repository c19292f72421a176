"""A loop that accumulates, clips, evaluates in mid-epoch, and goes on after it is killed.

python examples/resumable.py FOLDER
torchrun --standalone --nproc-per-node 2 examples/resumable.py FOLDER
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from embedline.models import DLRM, Table, make_optimizer, shard
from embedline.pipelines import TrainPipelineSparseDist
from embedline.readers import synthetic_batches
from embedline.trainer import load_checkpoint, save_checkpoint

TABLES = [Table(name, rows=1000, dim=16) for name in ("user", "item")]
RANK, EPOCHS = int(os.environ.get("RANK", 0)), 3


def outputs(pipeline, batches):
    while True:
        try:
            yield pipeline.progress(batches)
        except StopIteration:
            return


def evaluate(model, pipeline) -> float:
    model.eval()
    with torch.no_grad():
        batches = synthetic_batches(TABLES, 256, batches=4, seed=1000 + RANK)
        losses = [output.loss for output in outputs(pipeline, batches)]
    model.train()
    return torch.stack(losses).mean().item()


def main(folder: Path) -> None:
    torch.manual_seed(0)
    model = DLRM(TABLES, top_mlp=(64,))
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = shard(model, "cpu")
    optimizer = make_optimizer(model, torch.optim.Adam, lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 45)

    with TrainPipelineSparseDist(
        model, optimizer, "cpu", accumulate=2, clip_norm=1.0, scheduler=scheduler, timeout=300
    ) as pipeline:
        if (folder / "checkpoint.json").exists():
            load_checkpoint(folder, pipeline)
        for epoch in range(pipeline.status().epochs, EPOCHS):
            # The seed gives a resumed epoch the same batches. The ranks' counts may differ.
            batches = synthetic_batches(TABLES, 256, batches=30 + RANK, seed=100 * epoch + RANK)
            for _ in outputs(pipeline, batches):
                if (done := pipeline.status().batches) % 20 == 0:
                    loss = evaluate(model, pipeline)
                    save_checkpoint(folder, pipeline)
                    if RANK == 0:
                        print(f"batch {done}: valid loss {loss:.6f}", flush=True)
        loss = evaluate(model, pipeline)
    if RANK == 0:
        print(f"at the end: valid loss {loss:.6f}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))

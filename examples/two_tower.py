"""A retrieval model that calls one table twice: for a user's history, and for the next item.

python examples/two_tower.py
torchrun --standalone --nproc-per-node 2 examples/two_tower.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn

from embedline.models import EmbeddingTables, KeyedIds, Table, make_optimizer, shard
from embedline.pipelines import TrainPipelineSparseDist

ITEMS, TASTES, HISTORY, DIM, SIZE = 2000, 50, 5, 32, 128
RANK = int(os.environ.get("RANK", 0))


class TwoTower(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.items = EmbeddingTables([Table("item", ITEMS, DIM, pooling="mean")])
        self.user_tower = nn.Sequential(nn.Linear(DIM, 64), nn.ReLU(), nn.Linear(64, DIM))
        self.item_tower = nn.Linear(DIM, DIM)

    def forward(self, batch: dict) -> tuple[torch.Tensor, torch.Tensor]:
        history, following = self.items(batch["history"]), self.items(batch["next"])
        users = nn.functional.normalize(self.user_tower(history["item"]))
        items = nn.functional.normalize(self.item_tower(following["item"]))
        # The other rows' items are the negatives.
        scores, own = 10 * users @ items.T, torch.arange(len(users), device=users.device)
        in_top_10 = (scores.topk(10).indices == own[:, None]).any(1)
        return nn.functional.cross_entropy(scores, own), in_top_10.float().mean()


def bags(ids: torch.Tensor) -> KeyedIds:
    return KeyedIds(["item"], ids.reshape(-1), lengths=torch.full((len(ids),), ids.shape[1]))


def make_batches(count: int, seed: int):
    """Each user has one taste, and takes items of that taste."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(count):
        tastes = torch.randint(TASTES, (SIZE, 1), generator=generator)
        choices = torch.randint(ITEMS // TASTES, (SIZE, HISTORY + 1), generator=generator)
        ids = tastes + TASTES * choices
        yield {"history": bags(ids[:, :-1]), "next": bags(ids[:, -1:])}


def recall(model: nn.Module, pipeline: TrainPipelineSparseDist) -> float:
    model.eval()
    with torch.no_grad():
        batches = make_batches(10, seed=1000 + RANK)
        found = sum(pipeline.progress(batches) for _ in range(10)) / 10
    model.train()
    return float(found)


def main() -> None:
    torch.manual_seed(0)
    model = TwoTower()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = shard(model, "cpu")
    optimizer = make_optimizer(model, torch.optim.Adam, lr=0.003)
    with TrainPipelineSparseDist(model, optimizer, "cpu") as pipeline:
        before, batches = recall(model, pipeline), make_batches(150, seed=RANK)
        for _ in range(150):
            pipeline.progress(batches)
        after = recall(model, pipeline)
        if RANK == 0:
            print(f"recall@10 among {SIZE}: {before:.3f} before, {after:.3f} after")
            print(pipeline.explain())
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

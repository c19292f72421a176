"""The reference workloads, and everything that defines a benchmark run."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from ..models import Table

PIPELINES = {
    "base": "TrainPipelineBase",
    "sparse-dist": "TrainPipelineSparseDist",
    "semi-sync": "TrainPipelineSemiSync",
    "prefetch": "PrefetchTrainPipelineSparseDist",
    "lite": "TrainPipelineSparseDistLite",
    "fused": "TrainPipelineFusedSparseDist",
}
USUAL_PIPELINES = tuple(PIPELINES)[:4]
TABLE_KINDS = ("growing", "bytes-per-id", "sequence", "bfloat16", "exchange", "row-wise")
MODELS = ("torchrec-dlrm", "dlrm", "dcn")
SEQUENCE_MODELS = ("torchrec-sasrec", "sasrec")
"""Of the `sequence` workload: one network, on TorchRec's `EmbeddingCollection` or on our tables."""
ACCELERATED, IN_RAM, FSDP = "accelerated", "in RAM", "FSDP"
OWN_STACK, OWN_TABLES, COMPILED = "our DLRM", "our tables", "compiled"
EMBEDDING_BAG = "nn.EmbeddingBag"
DENSE_FEATURES = 13
TAIL_BATCHES = 4
"""Batches after the measured ones, so that a pipeline is still working ahead in the last."""
TIME_LIMIT, PRECISION = 60.0, 0.02


def row_name(
    source: str,
    pipeline: str = "",
    free_tensors: bool = True,
    variant: str = "",
    micro_batches: int = 1,
    autocast: bool = False,
    balanced: bool = False,
) -> str:
    """Return what a report calls the row with these fields of a `Contender`."""
    parts = f"{micro_batches} micro-batches" * (micro_batches > 1)
    others = "no freeing" * (not free_tensors), "bfloat16" * autocast, "balanced" * balanced
    notes = ", ".join(filter(None, [variant, parts, *others]))
    prefix = "torchrec." if source == "torchrec" else ""
    return prefix + PIPELINES.get(pipeline, "plain loop") + (notes and f" ({notes})")


class BenchError(Exception):
    """The run cannot go on. The message names the cause and the fix."""


@dataclass(frozen=True)
class Workload:
    """The sizes of the model and the batches, and what slows a step down."""

    ranks: int
    rows: int
    dim: int
    batch_size: int
    ids_per_bag: int
    top_mlp: tuple[int, ...]
    tables: int = 26
    link_gbit: float = 0
    loader_wait: float = 0
    """How long the loader waits for each batch, in steps of a plain loop."""
    on_the_fly: bool = False
    placement: str = "device"
    cache_fraction: float = 0
    """The cache's budget, as a share of its table's bytes."""
    files: str = "sparse"
    """"sparse", or written out and then "cached" by the system, or kept "cold"."""
    warmup: int = 5


# The warm-up fills the cache.
_DISK: dict[str, Any] = {"placement": "disk", "cache_fraction": 0.1, "warmup": 45}
WORKLOADS = {
    "small":       Workload(1, 200_000, 16,  256,  1, (64,)),
    "one-hot":     Workload(2, 100_000, 64, 2048,  1, (512, 256)),
    "slow-link":   Workload(2, 100_000, 64, 2048,  1, (512, 256), link_gbit=2),
    "slow-loader": Workload(1, 100_000, 64, 2048,  1, (256, 128), loader_wait=1),
    "multi-hot":   Workload(1, 200_000, 64, 2048, 10, (256, 128)),
    "memory":      Workload(2,  20_000, 64, 2048, 20, (256, 128), on_the_fly=True),
    "sequence":    Workload(2, 1_000_000, 64, 128, 10, (), tables=1),
    "disk":        Workload(1, 200_000, 64, 2048,  1, (512, 256), files="cached", **_DISK),
    "disk-cold":   Workload(1, 200_000, 64, 2048,  1, (512, 256), files="cold", **_DISK),
    "gpu":         Workload(1, 200_000, 128, 32_768, 1, (512, 256)),
    "huge":        Workload(1, 200_000_000, 64, 2048, 1, (512, 256), tables=2, on_the_fly=True,
                            placement="disk", cache_fraction=0.0003, warmup=100),
}  # fmt: skip


@dataclass(frozen=True)
class Settings:
    """A benchmark's flags, checked and with their defaults filled in."""

    name: str
    workload: Workload
    model: str
    data: str | None
    device: str
    pipelines: tuple[str, ...]
    peers: bool
    compare_freeing: bool
    accelerate: bool
    prefetch_batches: int
    table_dir: str | None
    threads: int | None
    steps: int
    memory_steps: int
    rounds: int
    seed: int
    soak: int | None = None
    wrap: str | None = None
    own_stack: bool = False
    compile: bool = False
    micro_batches: int = 1
    embedding_bag: bool = False
    autocast: bool = False
    compare_autocast: bool = False
    time_limit: float | None = None
    """None runs just `rounds` rounds. With a limit, that is their least number."""
    precision: float = PRECISION

    @property
    def variant(self) -> str:
        """How the model of our rows differs from that of TorchRec's."""
        flags = {
            ACCELERATED: self.accelerate, FSDP: self.wrap,
            OWN_TABLES if self.has_sequences else OWN_STACK: self.own_stack, COMPILED: self.compile,
        }  # fmt: skip
        return ", ".join(name for name, is_given in flags.items() if is_given)

    @property
    def batches(self) -> int:
        return self.workload.warmup + max(self.steps, self.memory_steps) + TAIL_BATCHES

    @property
    def table_bytes(self) -> int:
        return 4 * self.workload.tables * self.workload.rows * self.workload.dim

    @property
    def has_own_tables(self) -> bool:
        return self.model in (*MODELS[1:], SEQUENCE_MODELS[1])

    @property
    def is_built_in(self) -> bool:
        return self.model in (*MODELS, *SEQUENCE_MODELS)

    @property
    def has_sequences(self) -> bool:
        return self.model in SEQUENCE_MODELS

    def to_json(self) -> dict[str, Any]:
        """Each key is spelled out, so that renaming a field changes no report."""
        workload = self.workload
        return {
            "name": self.name,
            "workload": {
                "ranks": workload.ranks,
                "rows": workload.rows,
                "dim": workload.dim,
                "batch_size": workload.batch_size,
                "ids_per_bag": workload.ids_per_bag,
                "top_mlp": list(workload.top_mlp),
                "tables": workload.tables,
                "link_gbit": workload.link_gbit,
                "loader_wait": workload.loader_wait,
                "on_the_fly": workload.on_the_fly,
                "placement": workload.placement,
                "cache_fraction": workload.cache_fraction,
                "files": workload.files,
                "warmup": workload.warmup,
            },
            "model": self.model,
            "data": self.data,
            "device": self.device,
            "pipelines": list(self.pipelines),
            "peers": self.peers,
            "compare_freeing": self.compare_freeing,
            "accelerate": self.accelerate,
            "prefetch_batches": self.prefetch_batches,
            "table_dir": self.table_dir,
            "threads": self.threads,
            "steps": self.steps,
            "memory_steps": self.memory_steps,
            "rounds": self.rounds,
            "seed": self.seed,
            "soak": self.soak,
            "wrap": self.wrap,
            "own_stack": self.own_stack,
            "compile": self.compile,
            "micro_batches": self.micro_batches,
            "embedding_bag": self.embedding_bag,
            "autocast": self.autocast,
            "compare_autocast": self.compare_autocast,
            "time_limit": self.time_limit,
            "precision": self.precision,
        }

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Settings":
        workload = values["workload"]
        return cls(
            name=values["name"],
            workload=Workload(
                ranks=workload["ranks"],
                rows=workload["rows"],
                dim=workload["dim"],
                batch_size=workload["batch_size"],
                ids_per_bag=workload["ids_per_bag"],
                top_mlp=tuple(workload["top_mlp"]),
                tables=workload["tables"],
                link_gbit=workload["link_gbit"],
                loader_wait=workload["loader_wait"],
                on_the_fly=workload["on_the_fly"],
                placement=workload["placement"],
                cache_fraction=workload["cache_fraction"],
                files=workload["files"],
                warmup=workload["warmup"],
            ),
            model=values["model"],
            data=values["data"],
            device=values["device"],
            pipelines=tuple(values["pipelines"]),
            peers=values["peers"],
            compare_freeing=values["compare_freeing"],
            accelerate=values["accelerate"],
            prefetch_batches=values["prefetch_batches"],
            table_dir=values["table_dir"],
            threads=values["threads"],
            steps=values["steps"],
            memory_steps=values["memory_steps"],
            rounds=values["rounds"],
            seed=values["seed"],
            soak=values["soak"],
            wrap=values["wrap"],
            own_stack=values["own_stack"],
            compile=values["compile"],
            micro_batches=values["micro_batches"],
            embedding_bag=values.get("embedding_bag", False),
            autocast=values.get("autocast", False),
            compare_autocast=values.get("compare_autocast", False),
            time_limit=values.get("time_limit"),
            precision=values.get("precision", PRECISION),
        )


@dataclass(frozen=True)
class Setup:
    """What a `--model module:factory` function is given. The process group is already up.

    Attributes:
        device: This rank's device.
        rank: This rank's number.
        world_size: The number of ranks.
        batch_size: The rows of a batch, on each rank.
        dense_features: The number of dense features in the benchmark's own batches.
        tables: The tables that the benchmark's own batches have ids for.

    Example:
        >>> def factory(setup: Setup):
        ...     return DLRM(list(setup.tables), dense_features=setup.dense_features)
    """

    device: "torch.device"
    rank: int
    world_size: int
    batch_size: int
    dense_features: int
    tables: "tuple[Table, ...]"

"""The CUDA path, against the recording stand-in."""

import dataclasses
import threading
from functools import partial
from unittest import mock

import pytest
import torch

from embedline.common.transfer import move, pin
from embedline.models import Batch, KeyedIds
from embedline.pipelines import schedules
from embedline.pipelines.core.schedule import Schedule
from embedline.pipelines.execution.lanes import Lane, StageFuture
from embedline.pipelines.execution.streams import Streams
from tests.support import tables, toy
from tests.support.fake_cuda import FakeCuda
from tests.support.hooked import update_by_hook
from tests.support.loops import (
    PIPELINES,
    SPARSE,
    assert_identical,
    check_against_reference,
    drain,
    outcome,
    reference,
)


def on_streams(name, embed=None, **options):
    with FakeCuda().installed() as cuda:
        model, optimizer = toy.build(embed)
        with PIPELINES[name](model, optimizer, "cpu", **options) as pipeline:
            outputs = [drain(pipeline, map(toy.make_batch, range(6))) for _ in range(2)]
            return cuda, outcome(outputs, model, optimizer), pipeline.explain()


@pytest.mark.parametrize(
    "options", [{}, {"loader_thread": False}, {"free_tensors": False}], ids=str
)
@pytest.mark.parametrize("name", PIPELINES)
def test_every_access_is_ordered(name, options):
    cuda, actual, explanation = on_streams(name, **options)
    assert cuda.violations == []
    model, optimizer = toy.build()
    outputs = [reference(name, model, optimizer, toy.make_batches(6)) for _ in range(2)]
    assert_identical(actual, outcome(outputs, model, optimizer))
    assert cuda.pinned == 2 * 6 * 3
    assert len(cuda.streams) == 1 + len(explanation.lanes)
    assert all(stream.clock[stream] for stream in cuda.streams), "a stream did no work"


def irregular(model, batch):
    """Late, repeated, skipped and mismatched calls, which all take the eager paths."""
    number = batch["number"]
    result = model.table(batch["more" if number == 3 else "ids"])
    if number in (2, 4, 5):
        result = result + model.table(batch["more"])
    return result + model.other(batch["ids"] + 0)


@pytest.mark.parametrize("name", SPARSE)
def test_eager_calls_are_ordered(name):
    assert on_streams(name, irregular)[0].violations == []


def test_the_turn_to_semi_sync_is_ordered():
    assert on_streams("semi_sync", start_batch=3)[0].violations == []


@pytest.mark.parametrize("name", PIPELINES)
def test_work_between_steps_is_ordered(name):
    def between():
        model.eval()
        drain(pipeline, map(toy.make_batch, range(2)))
        model(toy.make_batch(9))
        model.train()
        model.load_state_dict({key: value * 1 for key, value in model.state_dict().items()})

    with FakeCuda().installed() as cuda:
        model, optimizer = toy.build()
        with PIPELINES[name](model, optimizer, "cpu") as pipeline:
            assert len(drain(pipeline, map(toy.make_batch, range(5)), between)) == 5
    assert cuda.violations == []


def test_sparse_stages_run_on_the_callers_thread_and_their_own_streams():
    """NCCL needs one order of collectives, and fbgemm one fixed prefetch stream."""
    seen = set()
    with FakeCuda().installed() as cuda:
        model, optimizer = toy.build()
        model.table.on_event = lambda event, number, tensor: seen.add(
            (event, number > 0, threading.current_thread(), cuda.current_stream().name)
        )
        with PIPELINES["prefetch"](model, optimizer, "cpu") as pipeline:
            drain(pipeline, toy.make_batches())
    assert {thread for _, _, thread, _ in seen} == {threading.main_thread()}
    assert {stream for event, _, _, stream in seen if event == "prefetch"} == {"lane 3"}
    assert {s for event, later, _, s in seen if event == "input_dist" and later} == {"lane 2"}


def kinds(violations):
    return {violation.partition(":")[0] for violation in violations}


@pytest.mark.parametrize("name", PIPELINES)
def test_stand_in_catches_a_missing_event_wait(name, monkeypatch):
    monkeypatch.setattr(StageFuture, "wait", StageFuture.wait_on_host)
    assert "missing wait" in kinds(on_streams(name)[0].violations)


@pytest.mark.parametrize("name", PIPELINES)
def test_stand_in_catches_an_early_free(name, monkeypatch):
    monkeypatch.setattr(Streams, "record_stream", lambda self, value: None)
    assert kinds(on_streams(name)[0].violations) == {"early free"}


def test_stand_in_catches_one_wait_removed_from_a_table(monkeypatch):
    rows = [dataclasses.replace(row, after_main=False) for row in schedules.semi_sync().entries]
    monkeypatch.setattr(schedules, "semi_sync", lambda: Schedule(rows))
    assert kinds(on_streams("semi_sync", start_batch=3)[0].violations) == {"missing wait"}


def test_stand_in_catches_an_update_that_does_not_wait_for_prefetch(monkeypatch):
    monkeypatch.setattr(Lane, "join", lambda self: None)
    assert "missing wait" in kinds(on_streams("prefetch")[0].violations)


def _torchrec_on_streams(name, kind):
    from tests.support import sharded

    build = partial(sharded.build, kind, ("row_wise", "table_wise"))
    with FakeCuda().installed() as cuda:
        batches = partial(sharded.make_batches, weighted=kind == "weighted")
        explanation = check_against_reference(name, build, batches)
    assert cuda.violations == []
    assert set(explanation.lanes.values()) <= {"stream", "thread and stream"}


@pytest.mark.pairwise
@pytest.mark.parametrize("kind", ["mean", "weighted", "sequence"])
@pytest.mark.parametrize("name", PIPELINES)
def test_torchrec_modules_on_streams(ranks, name, kind):
    ranks.run(_torchrec_on_streams, name, kind)


def test_inverse_indices_are_kept_alive():
    from torchrec import KeyedJaggedTensor

    with FakeCuda().installed() as cuda:
        inverse = (["a"], torch.zeros(1, 2, dtype=torch.int64))
        ones = torch.ones(1, dtype=torch.int64)
        ids = KeyedJaggedTensor(["a"], ones, lengths=ones, inverse_indices=inverse)
        side = cuda.Stream("cpu", 0)
        side.wait_stream(cuda.main)
        with cuda.stream(side):
            Streams(torch.device("cpu"), cuda).record_stream({"ids": ids})
            inverse[1].sum()
        del ids, inverse
    assert cuda.violations == []


def test_what_a_batch_leaves_on_the_host_is_not_recorded():
    class Holder:
        def __init__(self, **parts):
            vars(self).update(parts)

        def record_stream(self, stream):
            recorded.append(self)

    recorded, cuda = [], FakeCuda()
    on_host = Holder(values=torch.ones(1))
    batch = Holder(values=torch.ones(1, device="meta"), on_host=on_host)
    with mock.patch.object(
        torch.Tensor, "record_stream", lambda t, _: recorded.append(t.device.type)
    ):
        Streams(torch.device("meta"), cuda).record_stream([batch, Holder(values=torch.ones(1))])
    assert recorded == [batch, "meta"]


def test_an_expanded_tensor_is_made_dense_before_it_is_pinned():
    with mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor):
        assert pin([torch.ones(1).expand(4)])[0].stride() == (1,)


def test_a_concurrent_prefetch_has_a_thread_and_a_stream():
    with FakeCuda().installed() as cuda:
        # Kept alive: here the caches are on the CPU, so nobody records a stream on them.
        built = [tables.build(tables.placed("cached", slots=60)) for _ in range(2)]
        explanation = check_against_reference(
            "prefetch", iter(built).__next__, tables.make_batches, prefetch_batches=2
        )
    assert cuda.violations == []
    assert explanation.lanes["prefetch"] == "thread and stream"


def subclass_batch(library):
    import torchrec.datasets.utils

    base, jagged = {
        "embedline": (Batch, KeyedIds),
        "torchrec": (torchrec.datasets.utils.Batch, torchrec.KeyedJaggedTensor),
    }[library]
    kind = dataclasses.make_dataclass("Weighted", ["weights", "name"], bases=(base,))
    ids = jagged(["a"], torch.arange(2), lengths=torch.ones(2, dtype=torch.int64))
    return kind(torch.ones(2, 1), ids, torch.ones(2), {"row": torch.tensor([2.0, 3.0])}, "day 1")


@pytest.mark.parametrize("library", ["embedline", "torchrec"])
def test_a_batchs_subclass_keeps_its_fields_on_the_way_to_the_device(library):
    batch = subclass_batch(library)
    with FakeCuda().installed():  # its pin_memory copies
        pinned = pin(batch)
    assert pinned.labels is not batch.labels and pinned.weights["row"] is not batch.weights["row"]
    assert pinned.weights["row"].tolist() == [2, 3]
    moved = move(pinned, torch.device("meta"))
    assert type(moved) is type(batch) and moved.name == "day 1"
    assert moved.labels.is_meta and moved.weights["row"].is_meta and batch.weights["row"].is_cpu


def test_our_batchs_own_methods_serve_a_subclass():
    batch = subclass_batch("embedline")
    with FakeCuda().installed() as cuda:
        pinned = batch.pin_memory()
        pinned.record_stream(cuda.main)
        assert cuda._memory(pinned.weights["row"]).recorded == {cuda.main}
    assert type(pinned) is type(batch) and pinned.weights["row"] is not batch.weights["row"]
    assert batch.to("meta").weights["row"].is_meta


@dataclasses.dataclass
class RecordsItself:
    matrix: torch.Tensor

    def record_stream(self, stream):
        self.matrix.record_stream(stream)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(("layout", "is_held"), [("coo", False), ("csr", True), ("csc", False)])
def test_a_sparse_tensor_in_a_batch_is_kept_alive(layout, is_held):
    def make_batch(number):
        batch = toy.make_batch(number)
        matrix = batch["dense"].relu().to_sparse(layout=getattr(torch, f"sparse_{layout}"))
        return {**batch, "matrix": RecordsItself(matrix) if is_held else matrix}

    def embed(model, batch):
        matrix = getattr(batch["matrix"], "matrix", batch["matrix"])
        return model.table(batch["ids"]) + matrix.to_dense()

    with FakeCuda().installed() as cuda:
        batches = lambda: [make_batch(number) for number in range(4)]  # noqa: E731
        check_against_reference("sparse_dist", partial(toy.build, embed), batches)
    assert cuda.violations == []


def test_semi_sync_sends_the_sizes_before_the_next_embeddings():
    """On NCCL they share a queue, and the caller waits for the sizes before backward."""
    order = []
    with FakeCuda().installed():
        model, optimizer = toy.build()
        model.table.on_event = lambda event, number, tensor: order.append((event, number))
        with PIPELINES["semi_sync"](model, optimizer, "cpu") as pipeline:
            drain(pipeline, toy.make_batches())
    for number in range(2, 6):
        assert order.index(("input_dist", number + 1)) < order.index(("lookup", number))


def test_a_hooked_tables_gradient_node_is_made_on_the_lane_that_updates_it():
    """An AccumulateGrad node, and so its hook, runs on the stream that the node was made on."""
    nodes, lookups = [], []
    with FakeCuda().installed() as cuda:
        model, optimizer = toy.build()
        weight = update_by_hook(model.table)

        def note(event, number, embeddings):
            if event == "lookup":
                lookups.append(cuda.current_stream())
                node = torch.autograd.graph.get_gradient_edge(weight).node
                nodes.append(node.metadata.setdefault("first lookup", number))

        model.table.on_event = note
        with PIPELINES["semi_sync"](model, optimizer, "cpu", start_batch=2) as pipeline:
            drain(pipeline, toy.make_batches())
    assert lookups[0] is cuda.main and lookups[-1] is not cuda.main
    assert cuda.first_streams[id(weight)] is lookups[-1]
    assert nodes == [0] * 7, "the node was made anew"

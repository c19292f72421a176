"""`state_dict()` records the batches that were run, not those that were fetched."""

import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from embedline.pipelines import PipelineError
from tests.support import sharded, toy
from tests.support.loops import FAMILY, PIPELINES, drain, events

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")


def recording(name, **options):
    (model, optimizer), ran = toy.build(), []
    model.on_forward = lambda batch: ran.append((batch["number"], float(torch.rand(()))))
    return FAMILY[name](model, optimizer, "cpu", **options), ran


class Counting:
    """Its state is on the loader, and its iterator is a plain generator."""

    def __init__(self):
        self.state = {"next": 0}

    def __iter__(self):
        while self.state["next"] % 10 < 6:
            self.state["next"] += 1
            yield toy.make_batch(self.state["next"] - 1)
        self.state["next"] += 4

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def shuffled(seeded=True, **options):
    return StatefulDataLoader(
        toy.make_batches(6), 1, True, collate_fn=lambda rows: rows[0],
        generator=torch.Generator().manual_seed(1) if seeded else None, **options,
    )  # fmt: skip


LOADERS = {
    "list": lambda: toy.make_batches(6),
    "plain": lambda: DataLoader(toy.make_batches(6), None),
    "stateful": shuffled,
    "unseeded": lambda: shuffled(seeded=False),
    "workers": lambda: shuffled(seeded=False, num_workers=1),
    "own": Counting,
}


def run(name, kind, save_at=None, state=None):
    """Train two epochs. Every call of `progress` counts for `save_at`, an epoch's end too."""
    torch.manual_seed(bool(state))
    loader = LOADERS[kind]()
    pipeline, ran = recording(name, loader=loader if hasattr(loader, "state_dict") else None)
    with pipeline:
        if state:
            torch.manual_seed(5)
            pipeline.load_state_dict(state)
        calls, batches = 0, None
        while pipeline.status().epochs < 2:
            if calls == save_at:
                state = pickle.loads(pickle.dumps(pipeline.state_dict()))
                ran.clear()
            batches, calls = batches or iter(loader), calls + 1
            try:
                pipeline.progress(batches)
            except StopIteration:
                batches = None
        return ran, state, pipeline.status()


@pytest.mark.pairwise
@pytest.mark.slow
@pytest.mark.parametrize("save_at", [0, 2, 6, 7, 9])
@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("name", ["base", "semi_sync"])
def test_a_resumed_run_has_the_same_batches_and_random_numbers(name, kind, save_at):
    expected, state, status = run(name, kind, save_at)
    assert len(expected) == 12 - save_at + (save_at > 6)
    assert run(name, kind, state=state)[::2] == (expected, status)


@pytest.mark.parametrize("name", FAMILY)
def test_an_evaluation_on_the_training_loader_leaves_its_position(name):
    first, ran = recording(name, loader=(loader := shuffled()))
    with first:
        first.progress(batches := iter(loader))
        first._model.eval()
        drain(first, loader)
        first._model.train()
        for _ in range(4):
            first.progress(batches)
        state = first.state_dict()
        assert first.status().position == 5
        drain(first, batches)
    second, resumed = recording(name, loader=(loader := shuffled()))
    with second:
        too_early = iter(loader)
        second.load_state_dict(state)
        second.load_state_dict(second.state_dict())
        with pytest.raises(PipelineError, match=r"Call iter\(loader\) after loading"):
            second.progress(too_early)
        drain(second, loader)
    assert resumed == ran[11:]


def test_a_stateful_loader_that_was_not_given_is_warned_of(caplog):
    saved_after(1, shuffled())
    assert "pass it as loader=" in caplog.text


def test_counted_epochs_are_counted():
    with recording("sparse_dist")[0] as pipeline:
        for epoch in range(3):
            batches = iter(toy.make_batches(4))
            for _ in range(4):
                pipeline.progress(batches)
            assert (pipeline.status().epochs, pipeline.status().position) == (epoch, 4)


def saved_after(count, batches):
    pipeline, _ = recording("sparse_dist")
    with pipeline:
        iterator = iter(batches)
        for _ in range(count):
            try:
                pipeline.progress(iterator)
            except ZeroDivisionError:
                continue
    return pipeline.state_dict()


def test_another_order_or_a_shorter_iterator_is_refused_and_the_right_one_still_works():
    state, (pipeline, ran) = saved_after(3, toy.make_batches()), recording("sparse_dist")
    with pipeline:
        pipeline.load_state_dict(state)
        for batches, problem in [
            (toy.make_batches()[::-1], "gives other batches"),
            (toy.make_batches()[3:], "gives other batches"),
            (toy.make_batches(2), "has only 2"),
        ]:
            iterator = iter(batches)
            for _ in range(2):
                with pytest.raises(PipelineError, match=f"after batch 3 .* {problem}"):
                    pipeline.progress(iterator)
        drain(pipeline, toy.make_batches())
        pipeline.load_state_dict(state, position=False)
        drain(pipeline, toy.make_batches(2))
    assert [number for number, _ in ran] == [3, 4, 5, 6, 0, 1]


def test_failures_before_the_position_are_not_raised_again():
    def batches():
        return map(lambda n: 1 // (n % 4 - 1) is None or toy.make_batch(n), range(7))  # noqa: C417

    state, (pipeline, ran) = saved_after(3, batches()), recording("base")
    with pipeline:
        pipeline.load_state_dict(state)
        assert [isinstance(e, str) for e in events(pipeline, batches())] == [
            False,
            False,
            True,
            False,
        ]
    assert [number for number, _ in ran] == [3, 4, 6]


def test_what_cannot_be_saved_or_loaded_is_refused():
    state, (pipeline, _) = saved_after(1, toy.make_batches()), recording("base")
    with pipeline:
        for bad, message in [
            ({**state, "format_version": 99}, "format version 99"),
            ({"weight": 1}, "no pipeline's state"),
        ]:
            with pytest.raises(PipelineError, match=message):
                pipeline.load_state_dict(bad)
        pipeline.progress(iter(toy.make_batches()))
        pipeline.progress(iter(toy.make_batches()))
        with pytest.raises(PipelineError, match="earlier iterator are still in flight"):
            pipeline.state_dict()
    loader = Counting()
    loader.state_dict = lambda: 1 / 0
    with recording("base", loader=loader)[0] as pipeline:
        pipeline.progress(iter(loader))
        with pytest.raises(PipelineError, match="loader's state cannot be saved"):
            pipeline.state_dict()
    with recording("base", grad_scaler=torch.amp.GradScaler("cpu"))[0] as pipeline:
        with pytest.raises(PipelineError, match="another grad_scaler="):
            pipeline.load_state_dict(state)


def _through_dcp(folder):
    warnings.simplefilter("ignore")

    def make():
        loader = StatefulDataLoader(sharded.make_batches(start=10 * dist.get_rank()), None)
        model = sharded.build(
            embed=lambda m, batch: ran.append(batch.number) or [m.first(batch.ids)]
        )
        return PIPELINES["sparse_dist"](*model, "cpu", loader=loader), loader

    ran, (pipeline, loader) = [], make()
    with pipeline:
        pipeline.progress(iter(loader))
        dcp.save({"pipeline": pipeline}, checkpoint_id=folder)
    pipeline, loader = make()
    with pipeline:
        dcp.load({"pipeline": pipeline}, checkpoint_id=folder)
        drain(pipeline, loader)
    return ran


def test_it_is_a_stateful_of_torchs_own_checkpoints(two_ranks, tmp_path):
    assert two_ranks.run(_through_dcp, tmp_path) == [list(range(6)), list(range(10, 16))]

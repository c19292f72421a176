"""Lanes that rest. A script stands in for the times that they measure."""

import contextlib
import itertools
import threading
import time
from unittest import mock

import pytest

from embedline.pipelines.engine import executor
from embedline.pipelines.execution.lanes import Lane
from embedline.pipelines.sparse import inline_policy
from tests.support import dense, sharded, tables, toy
from tests.support.loops import (
    FAMILY,
    assert_identical,
    drain,
    events,
    lane_threads,
    outcome,
    reference,
)

BATCHES = 20
SHORT, LONG, WAITING = (0.0001, 0.0001), (0.01, 0.01), (0.01, 0.0001)
"""A step's seconds, and those of them on the processor."""


@contextlib.contextmanager
def measuring(*script, has_spare_core=False):
    """In each step, every lane measures the next times of the script, which repeats."""
    real, scripts = Lane.take_usage, {}

    def take_usage(lane):
        seconds, _, used_thread = real(lane)
        if lane.rests and not seconds:  # its job is late, so the policy passes over this step
            return 0, 0, used_thread
        times = next(scripts.setdefault(lane, itertools.cycle(script)))
        return *(times if seconds else (0, 0)), used_thread

    with (
        mock.patch.object(Lane, "take_usage", take_usage),
        mock.patch.object(executor, "TURN_SECONDS", 20),
        mock.patch.multiple(
            inline_policy, _FEWEST_AWAKE=4, torch_has_every_core=lambda: not has_spare_core
        ),
    ):
        yield


def resting_by_step(name, build=dense.ours, make_batches=tables.make_batches):
    """Compare a run with its reference loop. Return the lanes that rested, and the stages' runs."""
    model, optimizer = build()
    expected = outcome(reference(name, model, optimizer, make_batches(BATCHES)), model, optimizer)
    (model, optimizer), resting = build(), []
    with FAMILY[name](model, optimizer, "cpu") as pipeline:
        outputs = drain(
            pipeline, make_batches(BATCHES), lambda: resting.append(pipeline.explain().resting)
        )
        assert_identical(outcome(outputs, model, optimizer), expected)
        assert not any(call.fallbacks for call in pipeline.explain())
    return resting, {stage.name: stage.runs for stage in pipeline.stats().stages}


@pytest.mark.parametrize("name", ["sparse_dist", "prefetch", "semi_sync", "fused"])
def test_lanes_wake_and_rest_again_with_the_same_result(name, tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())
    with measuring(*[WAITING] * 7, *[SHORT] * BATCHES):
        resting, _ = resting_by_step(name, lambda: dense.ours("disk", next(folders)))
    lane = {"sparse_dist": "loader", "prefetch": "prefetch"}.get(name, "embeddings")
    phases = [key for key, _ in itertools.groupby(lane in each for each in resting)]
    assert phases == [False] * (lane == "prefetch") + [True, False, True]


@pytest.mark.parametrize(
    ("times", "has_spare_core", "sends_ids"),
    [(LONG, False, False), (SHORT, True, False), (LONG, True, True)],
)
def test_ids_go_ahead_only_if_that_takes_long_and_a_core_is_free(times, has_spare_core, sends_ids):
    with measuring(times, has_spare_core=has_spare_core):
        _, runs = resting_by_step("prefetch")
    assert (runs.get("exchange_sizes", 0) > BATCHES // 2) == sends_ids


def test_resting_lanes_end_their_threads_but_the_loader_keeps_its_own():
    threads, others = set(), lane_threads()

    def loader():
        for batch in tables.make_batches(BATCHES):
            threads.add(threading.current_thread())
            yield batch

    with measuring(LONG), mock.patch.object(inline_policy, "TURN_SECONDS", 20):
        with FAMILY["semi_sync"](*dense.ours(), "cpu") as pipeline:
            drain(pipeline, loader())
            assert lane_threads() - others == threads and len(threads) == 1
            assert str(pipeline.explain()).count("lane rests") == 3


def test_a_loader_that_starts_to_wait_runs_beside_the_step_again():
    def loader():
        for number, batch in enumerate(toy.make_batches(14)):
            time.sleep(0.002 * (number > 4))
            yield batch

    with FAMILY["base"](*toy.build(), "cpu") as pipeline:
        batches = loader()
        pipeline.progress(batches)
        assert pipeline.explain().resting == ["loader"]
        drain(pipeline, batches)
        assert pipeline.explain().resting == []


@pytest.mark.parametrize("name", ["prefetch", "semi_sync"])
def test_an_error_comes_with_its_own_batch(name):
    batches = tables.make_batches(8)
    batches[5].sparse_features.values()[0] = 10**6
    with measuring(SHORT), FAMILY[name](*dense.ours(), "cpu") as pipeline:
        failed = [isinstance(each, str) for each in events(pipeline, batches)]
    assert failed == [number == 5 for number in range(8)]


def test_a_users_module_keeps_its_threads():
    with measuring(SHORT):
        resting, _ = resting_by_step("semi_sync", toy.build, toy.make_batches)
    assert resting == [["loader"]] * BATCHES


def _resting_with_torchrec(*names):
    with measuring(SHORT):
        return [resting_by_step(n, sharded.build, sharded.make_batches)[0][-1] for n in names]


def test_torchrecs_tables_rest_on_one_rank(one_rank):
    assert one_rank.run(_resting_with_torchrec, "prefetch", "semi_sync") == [
        [["loader", "ids", "prefetch"], ["loader", "ids", "embeddings"]]
    ]


def test_several_ranks_never_rest(two_ranks):
    assert two_ranks.run(_resting_with_torchrec, "sparse_dist") == [[[]]] * 2


def test_a_lane_that_rests_has_no_thread_until_its_next_job():
    lane, threads = Lane("ids", None, thread=True), []
    for _ in range(2):
        lane.submit(lambda: threads.append(threading.current_thread())).result()
        while threads[-1].is_alive():
            lane.end_idle_thread()
    assert len(set(threads)) == 2 and lane.stop(1)

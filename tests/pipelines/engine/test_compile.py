"""Compiling a schedule needs no model, device or process group."""

import pytest

from embedline.pipelines import schedules
from embedline.pipelines.core.options import make_options
from embedline.pipelines.engine.compile import Setting, compile_schedule

TWO_RANKS = Setting(has_other_ranks=True, modules_communicate=True)


def compiled(schedule, setting, **options):
    return compile_schedule(schedule, make_options("cpu", options), setting)


def test_options_add_their_stages_after_the_copy():
    result = compiled(schedules.sparse_dist(), TWO_RANKS, transform=dict, micro_batches=2)
    loading = [entry.stage.name for entry in result.schedule.entries if entry.lane == "loader"]
    assert loading == ["load", "copy", "transform", "agree", "split"]
    assert result.lanes_with_groups == ("ids", "exchange") and result.first_step_differs


@pytest.mark.parametrize(
    ("setting", "threads", "groups"),
    [
        (Setting(), {"loader", "ids", "embeddings"}, ()),
        (TWO_RANKS, {"loader", "ids", "embeddings"}, ("ids", "embeddings")),
        (Setting(True, True, True), {"loader"}, ()),
        (Setting(False, True, True, why_no_threads="it uses MPI"), {"loader"}, ()),
    ],
)
def test_a_lane_that_communicates_has_a_thread_only_with_its_own_group(setting, threads, groups):
    result = compiled(schedules.semi_sync(), setting)
    assert (result.threaded_lanes, result.lanes_with_groups) == (threads, groups)


def test_the_given_schedule_is_left_as_it_was():
    schedule = schedules.prefetch()
    before = schedule.entries
    assert compiled(schedule, TWO_RANKS, micro_batches=3).schedule.entries != before
    assert schedule.entries == before


def test_lanes_may_rest_only_on_one_cpu_rank():
    alone = compiled(schedules.semi_sync(), Setting())
    assert alone.may_rest == ("loader", "ids", "embeddings") and not alone.may_inline_ids
    assert compiled(schedules.prefetch(), Setting()).may_inline_ids
    for setting in (TWO_RANKS, Setting(has_streams=True)):
        assert not compiled(schedules.prefetch(), setting).may_rest

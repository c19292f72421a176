"""Deciding which lanes rest, on a CPU, because they have nothing to hide.

Note [A lane rests]
A lane gains only if its jobs wait, or compute at length on a core that torch leaves free. Any other
lane costs time: its thread takes turns with the caller for the GIL, and with torch's threads for
the cores. Such a lane rests. That changes when and where a job runs, but never a lane's order or
what a job waits for, so a run gives the same result either way. No resting lane communicates.

- A sparse lane's job runs on the caller's thread, if the lane is idle and all that the job needs is
  done. Otherwise it goes to the thread, so a slow loader never blocks the caller there.
- If no lookup runs ahead and no table has a cache, the ids do not go ahead at all.
- The loader stays on its thread, to which it may be bound, as a SQLite connection is. The caller
  only stands still for it, and for no longer than `TURN_SECONDS`.

A lane is timed only while it rests. Beside the step, its waits for the GIL would hide its own.
"""

from collections.abc import Collection, Iterable

from ...common.compat import fbgemm_cache, torchrec
from ...common.threads import is_non_blocking, torch_has_every_core
from ..execution.lane_pool import LanePool
from ..execution.lanes import IDS, LOADER, PREFETCH, Lane
from .modules import ShardedModuleInfo

TURN_SECONDS = 0.001
_WAIT_WORTH_HIDING, _WORK_WORTH_HIDING = 0.0002, 0.002
_SHARE_OF_NOISE = 0.25
"""Up to this share of a job's time may be waits of torch's threads for each other."""
_STEPS_TO_BELIEVE, _FEWEST_AWAKE, _MOST_AWAKE, _STEPS_TO_REVIEW = 3, 32, 1024, 256
_STEPS = ("prefetch", "compute", "output_dist", "compute_and_output_dist")


def _can_change_threads(sharded: ShardedModuleInfo) -> bool:
    """Whether all its steps are TorchRec's or ours. A user's may be bound to its lane's thread."""
    module = sharded.module
    steps = (getattr(module, name) for name in _STEPS if hasattr(module, name))
    origins = {str(getattr(step, "__module__", "")).partition(".")[0] for step in steps}
    is_known = is_non_blocking(module.input_dist) or torchrec.has_own_input_dist(module)
    return is_known and origins <= {"torchrec", __name__.partition(".")[0]}


def _has_cache(sharded: ShardedModuleInfo) -> bool:
    module = sharded.module
    return bool(getattr(module, "cache_stats", dict)()) or fbgemm_cache.has_cache(module)


class _LaneJudge:
    """Wakes a lane that would gain, and lets it try to rest again ever more rarely."""

    def __init__(self, lane: Lane, starts_awake: bool) -> None:
        self.lane, self.is_allowed = lane, True
        self.idle_steps = 0
        """For how many steps in a row the lane's jobs had nothing to hide."""
        self._gaining_steps = self._steps_off_thread = 0
        self._awake_left = _FEWEST_AWAKE * starts_awake
        self._next_awake = _FEWEST_AWAKE

    def judge(self, has_spare_core: bool) -> None:
        lane = self.lane
        seconds, working, used_thread = lane.take_usage()
        if not (lane.rests and self.is_allowed):
            self._awake_left -= 1
            self.idle_steps, lane.rests = 0, self.is_allowed and self._awake_left <= 0
            return
        self._steps_off_thread = 0 if used_thread else self._steps_off_thread + 1
        if self._steps_off_thread >= _STEPS_TO_BELIEVE and lane.name != LOADER:
            lane.end_idle_thread()
        if not seconds:
            return
        waits = seconds - working > max(_WAIT_WORTH_HIDING, _SHARE_OF_NOISE * seconds)
        if lane.name == LOADER:
            is_long = seconds > TURN_SECONDS
        else:
            is_long = has_spare_core and working > _WORK_WORTH_HIDING
        if not (waits or is_long):
            self._gaining_steps, self.idle_steps = (
                max(0, self._gaining_steps - 1),
                self.idle_steps + 1,
            )
            if self.idle_steps == _FEWEST_AWAKE:
                self._next_awake = _FEWEST_AWAKE
            return
        self._gaining_steps, self.idle_steps = self._gaining_steps + 1, 0
        if self._gaining_steps == _STEPS_TO_BELIEVE:
            lane.rests, self._gaining_steps, self._awake_left = False, 0, self._next_awake
            self._next_awake = min(2 * self._next_awake, _MOST_AWAKE)


class InlinePolicy:
    """Sets each lane's `rests` between steps. See Note [A lane rests].

    Args:
        lanes: The pipeline's lanes.
        may_rest: The names of those that may rest.
        may_skip_ids: Whether the result is the same if no ids go ahead.
        modules: The modules that the pipeline drives.

    Attributes:
        skips_ids: Whether the next batch's `input_dist` is left to its forward.
    """

    def __init__(
        self,
        lanes: LanePool,
        may_rest: Iterable[str],
        may_skip_ids: bool,
        modules: Collection[ShardedModuleInfo],
    ) -> None:
        # A cache starts empty, so its first prefetches are the most likely to wait.
        awake = PREFETCH if any(map(_has_cache, modules)) else None
        self._judges = {name: _LaneJudge(lanes[name], name == awake) for name in may_rest}
        self._may_skip_ids, self._modules = may_skip_ids, modules
        self._steps = 0
        self.skips_ids = self._can_skip_ids = self._has_spare_core = False

    def begin_step(self) -> None:
        if not self._judges:
            return
        if self._steps % _STEPS_TO_REVIEW == 0:
            self._review()
        self._steps += 1
        for judge in self._judges.values():
            judge.judge(self._has_spare_core)
        if self._can_skip_ids:  # that cannot wait, so only its length is in question
            is_short = self._judges[IDS].idle_steps >= _STEPS_TO_BELIEVE
            self.skips_ids = is_short or not self._has_spare_core

    def _review(self) -> None:
        """Look at what changes rarely, and have the ids timed again."""
        self._has_spare_core = not torch_has_every_core()
        is_allowed = bool(self._modules) and all(map(_can_change_threads, self._modules))
        for name, judge in self._judges.items():
            judge.is_allowed = is_allowed or name == LOADER
        self.skips_ids = False
        self._can_skip_ids = is_allowed and self._may_skip_ids
        if self._can_skip_ids:
            self._judges[IDS].idle_steps = 0
            self._can_skip_ids = len(self._judges.keys() - {LOADER}) == 1 or not any(
                map(_has_cache, self._modules)
            )

    def resting_lanes(self) -> list[str]:
        lanes = (judge.lane for judge in self._judges.values())
        return [lane.name for lane in lanes if lane.rests and lane.threaded]

"""The report of `explain()`: what a pipeline does with each sharded call, and why."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import nn

from ..execution.lane_pool import LanePool
from ..execution.lanes import EMBEDDINGS, IDS, LOADER, MAIN, PREFETCH
from ..protocols import outermost_sharded_modules
from ..sparse.call_trace import CallTrace, TracedCall
from .resources import PipelineResources


@dataclass(frozen=True)
class CallReport:
    """What a pipeline does with one call of a sharded module. It prints as a line.

    Attributes:
        module: The module's name in the model.
        occurrence: 0 for the module's first call in a forward, 1 for its second.
        mode: "train" or "eval"; empty for a module that no forward has been seen to call.
        ahead: What runs before the batch's own forward: "input_dist", "prefetch", "lookup".
        input: Where in the batch the arguments sit.
        reason: Why less runs ahead than this pipeline allows.
        fallbacks: How often the call was not given what had been sent, and ran unpipelined.
    """

    module: str
    occurrence: int
    mode: str
    ahead: tuple[str, ...]
    input: str
    reason: str
    fallbacks: int = 0

    @property
    def pipelined(self) -> bool:
        """Whether anything of the call runs ahead."""
        return bool(self.ahead)

    def __str__(self) -> str:
        line = (
            f"{self.module} (call {self.occurrence + 1}, {self.mode})" if self.mode else self.module
        )
        if not self.pipelined:
            return f"{line}: not pipelined: {self.reason}"
        line += f": pipelined from {self.input}; ahead: {', '.join(self.ahead)}"
        if self.reason:
            line += f"; the lookup stays synchronous: {self.reason}"
        if self.fallbacks:
            line += f"; ran unpipelined in {self.fallbacks} steps with another input"
        return line


class Explanation(list[CallReport]):
    """What `pipeline.explain()` returns: a list of `CallReport` that prints as a report.

    Its attribute `stages` has the lane of each stage of your own. If `non_finite`, `clip_norm` or
    `grad_scaler` makes each step wait for the GPU, its attribute `why_host_checks` says why. Its
    attribute `resting` lists the lanes that have nothing to hide at present.

    Args:
        calls: The reports.
        lanes: For each lane, where it runs. It is kept as the attribute `lanes`.
        _rests: Whether the ids lane rests at present, since it would gain nothing.
    """

    def __init__(
        self, calls: Iterable[CallReport], lanes: dict[str, str], _rests: bool = False
    ) -> None:
        super().__init__(calls)
        self.lanes, self.resting = lanes, [IDS] * _rests
        self.stages: dict[str, str] = {}
        self.why_host_checks = ""

    def __repr__(self) -> str:
        lines = [str(call) for call in self] or ["The model has no sharded module."]
        lines += [f"lane {name}: {at}" for name, at in self.lanes.items()]
        lines += [f"stage {name}: on lane {lane}" for name, lane in self.stages.items()]
        if self.why_host_checks:
            lines.append(f"The checks of a step wait for the GPU: {self.why_host_checks}.")
        lines += [f"The {name} lane rests: it has nothing to hide." for name in self.resting]
        return "\n".join(lines)


def explain(
    model: nn.Module,
    resources: PipelineResources | None,
    traces: Mapping[bool, CallTrace],
    drives_modules: bool,
) -> Explanation:
    """Build the report. `traces` is keyed by whether the mode is training."""
    calls = [
        _report(call, trace, training, resources.lanes)
        for training, trace in traces.items()
        for call in trace.calls.values()
        if resources
    ]
    unseen = "no forward has called it yet" if drives_modules else "this pipeline only loads ahead"
    seen = {call.module for call in calls}
    names = [name for name, _ in outermost_sharded_modules(model) if name not in seen]
    calls += [CallReport(name, 0, "", (), "", unseen) for name in names]
    if resources is None:
        return Explanation(calls, {})
    lanes = {name: _where(name, resources) for name in resources.lanes if name != MAIN}
    lanes.update({name: f"unused ({why})" for name, why in traces[True].unused_lanes.items()})
    report = Explanation(calls, lanes)
    report.resting = resources.attachment.inline_policy.resting_lanes()
    own = (
        e for e in resources.compiled.schedule.entries if e.stage.is_custom or e.stage.is_replaced
    )
    report.stages = {entry.stage.name: entry.lane for entry in own}
    return report


def _report(call: TracedCall, trace: CallTrace, training: bool, lanes: LanePool) -> CallReport:
    ahead, reason = [], call.why_no_input_dist_ahead
    if call.inputs is not None:
        ahead.append("input_dist")
        if PREFETCH in lanes and hasattr(call.sharded.module, "prefetch"):
            ahead.append("prefetch")
        if EMBEDDINGS in lanes and training:
            reason = trace.why_no_lookup_ahead(call.sharded)
            ahead += [] if reason else ["lookup"]
    return CallReport(
        module=call.sharded.name,
        occurrence=call.occurrence,
        mode="train" if training else "eval",
        ahead=tuple(ahead),
        input=str(call.inputs or ""),
        reason=reason,
        fallbacks=trace.fallbacks[call.key],
    )


def _where(lane: str, resources: PipelineResources) -> str:
    is_threaded = resources.lanes[lane].threaded
    if resources.lanes.streams:
        return "thread and stream" if is_threaded else "stream"
    if is_threaded:
        return "thread"
    why = resources.compiled.why_no_threads
    if lane == LOADER:
        was_asked_for = not resources.options["loader_thread"]
        why = "loader_thread=False" if was_asked_for else "the loader communicates"
    return f"inline ({why or 'there is nothing to hide'})"

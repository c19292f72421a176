"""The patched forwards: they hand the model what was computed ahead, if it asks for that."""

from dataclasses import replace
from typing import Any, NamedTuple

from ...common.compat.dispatch import never_compiled
from ...common.groups import all_agree
from ...common.patches import Intercept
from ...common.threads import on_worker_thread
from ..core.context import CallKey, TrainPipelineContext
from ..errors import PipelineError, logger
from ..execution.lanes import EMBEDDINGS, PREFETCH
from ..utils.thread_state import ThreadState
from . import awaitables
from .attachment import ForwardPatch, ModuleAttachment
from .call_trace import TracedCall
from .forward_pass import ForwardPass, ShardedCall
from .modules import Arguments, ShardedModuleInfo
from .recording import record_call


class EarlyLookup(NamedTuple):
    """The result of a lookup that ran ahead, and what must still hold for it to be used."""

    result: Any
    thread_state: ThreadState
    weights_generation: int


class PipelinedForward(ForwardPatch):
    """Takes the place of a sharded module's `forward`, and starts from ids that were sent ahead.

    A pipeline installs it, so you need the class only for `isinstance(module.forward, ...)`.
    Called outside the pipeline's step, it runs the module as usual.

    Args:
        site: What the pipeline knows of the module.
        runtime: The pipeline's hold on the model's modules.
    """

    def __init__(self, site: ShardedModuleInfo, runtime: ModuleAttachment) -> None:
        super().__init__(site, runtime)
        self._device = runtime.options["device"]

    @never_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Return what the module's own `forward` would for these arguments."""
        return self._serve((args, kwargs))

    def _serve(self, arguments: Arguments) -> Any:
        current, sharded = self._attachment.forward_pass, self._sharded
        if on_worker_thread():
            raise PipelineError(
                f"{sharded.name} was called on one of the pipeline's threads, where it would race "
                "with the training step. If the loader runs the model, pass loader_thread=False."
            )
        if current is None:
            return self._run_outside_forward(arguments)
        current.check_call(sharded, arguments)
        context, key = current.context, current.next_key(sharded)
        is_traced = key in current.trace.calls
        was_sent = is_traced and self._was_sent(current, key, arguments)
        if current.serve_call:
            call = ShardedCall(sharded, key, was_sent, lambda: self._run_unpipelined(arguments))
            return current.serve_call(call)
        if was_sent and self._is_usable(current, key):
            return self._hand_over(context, key)
        for field in (context.module_contexts, context.dist_inputs, context.embeddings):
            field.pop(key, None)
        context.prefetched.pop(key, None)
        if is_traced:
            return self._run_unpipelined(arguments)
        if current.records(key):
            return self._record(current, key, arguments)
        current.trace.untraced_calls.add(key)
        return self._run_unpipelined(arguments)

    def _run_outside_forward(self, arguments: Arguments) -> Any:
        sharded, attachment = self._sharded, self._attachment
        sharded.check_keys(arguments)
        if attachment.in_backward and not sharded.is_recomputed:
            sharded.is_recomputed = True
            sharded.weights_generation += 1
        attachment.forget_prefetches(sharded)
        with attachment.exclusive(sharded):
            return self.__wrapped__(*arguments[0], **arguments[1])

    def _run_unpipelined(self, arguments: Arguments) -> Any:
        with self._attachment.exclusive(self._sharded):
            return self._run_own_forward(arguments)

    def _record(self, current: ForwardPass, key: CallKey, arguments: Arguments) -> Any:
        sharded, attachment, trace = self._sharded, self._attachment, current.trace
        trace.untraced_calls.add(key)  # until it is recorded, so that a retry fails alike
        with attachment.exclusive(sharded):
            call, result = record_call(
                current, sharded, key, arguments, attachment.named_inputs.get(key),
                lambda: self._run_own_forward(arguments), attachment.options,
            )  # fmt: skip
        trace.untraced_calls.discard(key)
        trace.add(call)
        if call.inputs is not None:
            attachment.hand_to_lanes(sharded)
        self._report(current, call)
        return result

    def _was_sent(self, current: ForwardPass, key: CallKey, arguments: Arguments) -> bool:
        """Whether the ids that went ahead are those of `arguments`, on all ranks."""
        context, trace = current.context, current.trace
        if key not in context.sent:
            return False
        sent, call = context.sent.pop(key), trace.calls[key]
        if sent.training != current.training:  # the mode changed while the batch was in flight
            return False
        matches: bool = sent.arguments is not None and sent.arguments.matches(arguments)
        if self._attachment.options["dynamic"] or call.has_postproc:
            matches = all_agree(matches, self._sharded.group, self._device)
        elif not matches and self._sharded.group is not None:
            raise PipelineError(
                f"In batch {context.index}, {call} was not given the ({call.inputs}) that the "
                "pipeline had sent ahead: forward changed it or chose another input. One rank "
                "cannot repeat the exchange alone. Prepare the input in transform=, or pass "
                "dynamic=True to let the ranks vote on each call."
            )
        if not matches:
            trace.fallbacks[key] += 1
            if trace.fallbacks[key] == 1:
                logger.warning(
                    "In batch %d, %s was not given the (%s) sent ahead, so it ran unpipelined. "
                    "explain() counts further cases.",
                    *(context.index, call, call.inputs),
                )
        return matches

    # The subclasses override these four.

    def _report(self, current: ForwardPass, call: TracedCall) -> None:
        """Tell the user what keeps a newly recorded call from running ahead."""
        if call.why_no_input_dist_ahead:
            logger.warning("%s is not pipelined: %s.", call, call.why_no_input_dist_ahead)

    def _is_usable(self, current: ForwardPass, key: CallKey) -> bool:
        """Whether what was computed ahead for the call still holds."""
        return True

    def _hand_over(self, context: TrainPipelineContext, key: CallKey) -> Any:
        """Finish the call from what was computed ahead."""
        return self._sharded.module.compute_and_output_dist(
            context.module_contexts.pop(key), context.dist_inputs.pop(key)
        )

    def _run_own_forward(self, arguments: Arguments) -> Any:
        return self.__wrapped__(*arguments[0], **arguments[1])


class EmbeddingPipelinedForward(PipelinedForward):
    """The `PipelinedForward` of SemiSync and Fused. It hands over embeddings looked up ahead.

    The dense backward ends at those embeddings, and the tables' backward runs on its own lane.
    """

    def _report(self, current: ForwardPass, call: TracedCall) -> None:
        why = current.training and (call.why_no_input_dist_ahead or call.why_no_lookup_ahead)
        if why and self._attachment.options["strict"]:
            del current.trace.calls[call.key]  # a retry is refused too
            current.trace.untraced_calls.add(call.key)
            raise PipelineError(
                f"strict=True, and {call} cannot run semi-synchronously: {why}. Change that, or "
                "pass strict=False to keep this module synchronous."
            )
        super()._report(current, call)
        if why and not call.why_no_input_dist_ahead:
            logger.warning("%s stays synchronous: %s.", call, why)

    def _is_usable(self, current: ForwardPass, key: CallKey) -> bool:
        call, state = current.trace.calls[key], ThreadState.current(self._device.type)
        if state != call.thread_state:
            current.trace.calls[key] = replace(call, thread_state=state)
            logger.info("The grad or autocast mode of %s changed; it is looked up again.", call)
        early = current.context.embeddings.get(key)
        return early is None or (
            early.thread_state == state
            and early.weights_generation == self._sharded.weights_generation
        )

    def _hand_over(self, context: TrainPipelineContext, key: CallKey) -> Any:
        if key in context.embeddings:
            finished = context.embeddings.pop(key).result
            return awaitables.restore_awaitables(awaitables.cut_graph(finished, context, key))
        if self._sharded in self._attachment.looked_up_ahead:
            self._attachment.lanes.join(EMBEDDINGS)
        return super()._hand_over(context, key)


class PrefetchPipelinedForward(PipelinedForward):
    """The `PipelinedForward` of the Prefetch pipeline. Its rows are in the module's cache."""

    def _serve(self, arguments: Arguments) -> Any:
        result = super()._serve(arguments)
        if not (self._sharded.prefetch_is_exclusive and self._prefetches()):
            return result
        # The next batch's prefetch overlaps the dense backward, but never the table's update.
        return awaitables.before_backward(result, self._attachment.lanes[PREFETCH].join)

    def _prefetches(self) -> bool:
        """False outside a step, and while there is no cache to fill. See Note [A lane rests]."""
        current = self._attachment.forward_pass
        return current is not None and not current.context._input_dist_is_inline

    def _hand_over(self, context: TrainPipelineContext, key: CallKey) -> Any:
        context.prefetched.pop(key, None)
        return super()._hand_over(context, key)

    def _run_own_forward(self, arguments: Arguments) -> Any:
        module, lanes = self._sharded.module, self._attachment.lanes
        if not (self._prefetches() and hasattr(module, "prefetch")):
            return super()._run_own_forward(arguments)
        forward_stream = lanes.streams.current() if lanes.streams else None

        def prefetch_first(compute: Any, ctx: Any, *args: Any, **kwargs: Any) -> Any:
            (dist_input,) = (*args, *kwargs.values())
            thread_state = ThreadState.current(self._device.type)

            def job() -> None:
                if lanes.streams:
                    lanes.streams.record_stream((ctx, dist_input))
                with thread_state.applied():
                    module.prefetch(dist_input=dist_input, forward_stream=forward_stream, ctx=ctx)

            lanes[PREFETCH].wait_current_stream()
            lanes[PREFETCH].submit(job, is_ready=True).result()
            return compute(ctx, *args, **kwargs)

        self._attachment.forget_prefetches(self._sharded)
        with Intercept(module, "compute_and_output_dist", prefetch_first):
            return super()._run_own_forward(arguments)

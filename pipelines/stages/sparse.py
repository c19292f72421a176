"""The stages that drive the sharded modules: sending ids, prefetching, lookup and update."""

from typing import Any

import torch

from ...common.compat.torchrec import replica_sync
from ...common.groups import all_agree
from ..core.context import TrainPipelineContext
from ..core.schedule import stage
from ..errors import PipelineError
from ..execution.lanes import EMBEDDINGS, IDS, Job
from ..sparse.arg_info import CallArgs
from ..sparse.awaitables import finish_awaitables
from ..sparse.call_trace import TracedCall
from ..sparse.modules import Arguments, use_process_group
from ..sparse.named_inputs import NamedInput
from ..sparse.pipelined_forward import EarlyLookup
from ..sparse.postproc import PostprocResults
from ..sparse.side_effects import SideEffect
from ..utils.thread_state import UNCHANGED
from .env import StageEnv


@stage("exchange_sizes", reads=("batch",), writes=("sent", "module_contexts", "size_requests"))
def start_input_dist(env: StageEnv, context: TrainPipelineContext) -> Job | None:
    """Run the postprocs, and each `input_dist`, which starts the exchange of the numbers of ids."""
    if env.attachment.inline_policy.skips_ids:
        context._input_dist_is_inline = True
        return None
    calls, training = env.trace.pipelined_calls(), env.training
    thread_state, lane_group = env.thread_state.for_inputs(), env.coordinator.lane_group(IDS)
    dynamic, device = env.options["dynamic"], env.options["device"]
    postprocs = PostprocResults(env.trace.postprocs, env.lanes) if env.trace.postprocs else None

    def job() -> None:
        modules = (call.sharded for call in calls)
        with thread_state.applied(), use_process_group(modules, "input", lane_group):
            for call in calls:
                votes = dynamic or call.has_postproc
                arguments = _arguments_ahead(call, context, votes, postprocs)
                voters = call.sharded.group and (lane_group or call.sharded.group)
                if votes and not all_agree(arguments is not None, voters, device):
                    arguments = None
                if call.has_postproc:
                    context.sent[call.key] = call.record_of(arguments, training, postprocs)
                elif arguments is not None:
                    context.sent[call.key] = call.record_of(arguments, training)
                if arguments is not None:
                    module, (args, kwargs) = call.sharded.module, arguments
                    ctx = context.module_contexts[call.key] = module.create_context()
                    context.size_requests[call.key] = module.input_dist(ctx, *args, **kwargs)

    return job if calls else None


def _arguments_ahead(
    call: TracedCall, context: TrainPipelineContext, votes: bool, postprocs: PostprocResults | None
) -> Arguments | None:
    """Take a call's arguments from the batch. Return None to leave the call to forward."""
    assert call.inputs is not None
    others_expect_ids = call.sharded.group is not None and not votes
    try:
        if postprocs and isinstance(call.inputs, CallArgs):
            arguments = call.inputs.take(context.batch, postprocs.result_of)
        else:
            arguments = call.inputs.take(context.batch)
    except SideEffect:  # forward warns of it, and runs the postproc in place
        return None
    except LookupError as missing:
        if isinstance(call.inputs, NamedInput):
            raise
        if others_expect_ids:
            raise PipelineError(
                f"Batch {context.index} lacks {missing}, from which {call} was fed so far, "
                "or holds another type there. The other ranks expect its ids. Give every "
                "batch the same layout, or pass dynamic=True."
            ) from None
        return None
    if problem := call.sharded.why_keys_mislead(arguments):
        if others_expect_ids:
            raise PipelineError(problem)
        return None  # forward may put the keys in order
    return arguments


def _wait_for_each(env: StageEnv, requests: dict[Any, Any], results: dict[Any, Any]) -> Job | None:
    modules, thread_state = env.attachment.modules, env.thread_state.for_inputs()
    lane_group = env.coordinator.lane_group(IDS)

    def job() -> None:
        used = (modules[name] for name, _ in requests)
        with thread_state.applied(), use_process_group(used, "input", lane_group):
            for key in list(requests):
                results[key] = requests.pop(key).wait()

    return job if modules else None


@stage("send_ids", reads=("size_requests",), writes=("id_requests",))
def wait_input_dist_splits(env: StageEnv, context: TrainPipelineContext) -> Job | None:
    """Wait for the numbers of ids, which launches the exchange of the ids themselves."""
    if context._input_dist_is_inline:
        return None
    return _wait_for_each(env, context.size_requests, context.id_requests)


@stage("receive_ids", reads=("id_requests",), writes=("dist_inputs",))
def wait_input_dist_tensors(env: StageEnv, context: TrainPipelineContext) -> Job | None:
    """Wait for the ids."""
    if context._input_dist_is_inline:
        return None
    return _wait_for_each(env, context.id_requests, context.dist_inputs)


@stage("prefetch", reads=("dist_inputs", "module_contexts"), writes=("prefetched",))
def prefetch(env: StageEnv, context: TrainPipelineContext) -> Job | None:
    """Let each module bring the batch's rows into its cache."""
    if context._input_dist_is_inline:
        return None
    modules, thread_state = env.attachment.modules, env.thread_state
    forward_stream = env.lanes.streams.current() if env.lanes.streams else None

    def job() -> None:
        with thread_state.applied():
            for key, dist_input in context.dist_inputs.items():
                module, ctx = modules[key[0]].module, context.module_contexts[key]
                if hasattr(module, "prefetch"):
                    module.prefetch(dist_input=dist_input, forward_stream=forward_stream, ctx=ctx)
                    context.prefetched[key] = True

    return job if modules else None


@stage("lookup", reads=("dist_inputs", "module_contexts"), writes=("embeddings",))
def lookup(env: StageEnv, context: TrainPipelineContext) -> Job | None:
    """Look the batch up ahead of its forward. See Note [Staleness]."""
    step, trace = env.optimizer_step, env.trace
    # A window equals one large batch only if all of its batches see the same weights.
    accumulates_tables = step.holds_table_updates and env.options["accumulate"] > 1
    is_for_next_window = step.accumulator.is_last_accumulation_step and not context._is_current
    if not env.looks_up_ahead or (accumulates_tables and is_for_next_window):
        return None
    calls = [c for c in trace.pipelined_calls() if not trace.why_no_lookup_ahead(c.sharded)]
    lane_group = env.coordinator.lane_group(EMBEDDINGS)
    env.attachment.looked_up_ahead.update(call.sharded for call in calls)

    def job() -> None:
        launched = []
        with use_process_group((call.sharded for call in calls), "output", lane_group):
            for call in calls:
                if call.key in context.dist_inputs:
                    with call.thread_state.applied():
                        result = call.sharded.module.compute_and_output_dist(
                            context.module_contexts.pop(call.key), context.dist_inputs.pop(call.key)
                        )
                    launched.append((call, result))
            for call, result in launched:
                with call.thread_state.applied():
                    finished = finish_awaitables(result)
                generation = call.sharded.weights_generation
                context.embeddings[call.key] = EarlyLookup(finished, call.thread_state, generation)

    return job if calls else None


def embedding_backward_job(env: StageEnv, context: TrainPipelineContext, lane: str) -> Job | None:
    """Return the job that takes backward on from the embeddings, for that lane."""
    # An embedding that the loss does not use has no gradient, and no update, as in a plain loop.
    grads, thread_state = context.embedding_grads, env.thread_state
    slots = [slot for slot in context.embedding_edges if slot in grads]
    if not slots:
        return None
    modules = [env.attachment.modules[name] for (name, _), _ in slots]
    lane_group = env.coordinator.lane_group(lane)
    is_scheduled = env.options["scheduler"] and lane == EMBEDDINGS
    rate = env.optimizer_step.tables.at_present_rate(modules) if is_scheduled else UNCHANGED

    def job() -> None:
        with thread_state.applied(), use_process_group(modules, "output", lane_group), rate:
            edges = [context.embedding_edges[slot] for slot in slots]
            torch.autograd.backward(edges, [grads.pop(slot) for slot in slots])

    return job


@stage("embedding_backward", reads=("embedding_edges", "embedding_grads"))
def embedding_backward(env: StageEnv, context: TrainPipelineContext) -> Job | None:
    """Run the tables' half of backward, which updates them."""
    return embedding_backward_job(env, context, EMBEDDINGS)


@stage("sync_replicas")
def sync_replicas(env: StageEnv, context: TrainPipelineContext) -> Job | None:
    """Average the table replicas of a 2D-sharded model, if that is due."""
    sync, interval = replica_sync(env.model), env.options["replica_sync_interval"]
    if not env.training or sync is None or interval is None or env.batches_trained % interval:
        return None

    def job() -> None:
        env.lanes.join(EMBEDDINGS)
        sync()
        env.lanes.sparse_lanes_wait_current_stream()

    return job

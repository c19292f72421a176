"""The reference loops, and the comparison of a pipeline with them. They need torch alone."""

import functools
import threading

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor

from embedline.pipelines import (
    PrefetchTrainPipelineSparseDist,
    TrainPipelineBase,
    TrainPipelineFusedSparseDist,
    TrainPipelineSemiSync,
    TrainPipelineSparseDist,
    TrainPipelineSparseDistLite,
)

PIPELINES = {
    "base": TrainPipelineBase,
    "sparse_dist": TrainPipelineSparseDist,
    "prefetch": PrefetchTrainPipelineSparseDist,
    "semi_sync": functools.partial(TrainPipelineSemiSync, start_batch=0),
}
FAMILY = {**PIPELINES, "lite": TrainPipelineSparseDistLite, "fused": TrainPipelineFusedSparseDist}
EXACT = ["base", "sparse_dist", "prefetch"]
SPARSE = ["sparse_dist", "prefetch", "semi_sync"]


def plain_loop(model, optimizer, batches, *, stale_from=None, after_step=lambda: None):
    """From step `stale_from` on, look the next batch up before this one's update.

    For that the model has `look_up(batch)`, and takes its result as a second argument.
    """
    outputs, ahead = [], None
    for step, batch in enumerate(batches):
        if model.training:
            optimizer.zero_grad()
        looked_up, ahead = ahead, None
        if stale_from is not None and stale_from <= step < len(batches) - 1:
            ahead = getattr(model, "module", model).look_up(batches[step + 1])
        losses, output = model(batch) if looked_up is None else model(batch, looked_up)
        if model.training:
            losses.sum(dim=0).backward()
            optimizer.step()
        outputs.append(output)
        after_step()
    return outputs


def reference(name, model, optimizer, batches, **options):
    """Run the loop that the named entry of PIPELINES must equal."""
    stale_from = 0 if name == "semi_sync" and model.training else None
    return plain_loop(model, optimizer, batches, stale_from=stale_from, **options)


def drain(pipeline, batches, after_step=lambda: None):
    outputs, iterator = [], iter(batches)
    while True:
        try:
            outputs.append(pipeline.progress(iterator))
        except StopIteration:
            return outputs
        after_step()


def snapshot(value):
    """Copy this rank's part of a nest of tensors."""
    if isinstance(value, ShardedTensor):
        return [snapshot(shard.tensor) for shard in value.local_shards()]
    if isinstance(value, torch.Tensor):
        value = value.to_local() if hasattr(value, "to_local") else value
        if hasattr(value, "local_shards"):
            return snapshot(value.local_shards())
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: snapshot(item) for key, item in value.items() if key != "param_groups"}
    return [snapshot(item) for item in value] if isinstance(value, list | tuple) else value


def outcome(outputs, model, optimizer):
    return snapshot(
        {"outputs": outputs, "weights": model.state_dict(), "optimizer": optimizer.state_dict()}
    )


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_different(actual, expected):
    try:
        assert_identical(actual, expected)
    except AssertionError:
        return
    raise AssertionError("the two results are identical")


def check_against_reference(name, *arguments, **options):
    """Assert equal outputs, weights and optimizer state, and return the explanation."""
    return dict(check_all_against_reference([name], *arguments, **options))[name]


def check_all_against_reference(names, build, make_batches, device="cpu", epochs=1, **options):
    """The same for pipelines with one reference. Return each name with its explanation."""
    (first, *_), explanations = names, []
    model, optimizer = build()
    outputs = [reference(first, model, optimizer, make_batches()) for _ in range(epochs)]
    expected = outcome(outputs, model, optimizer)
    for name in names:
        model, optimizer = build()
        with FAMILY[name](model, optimizer, device, **options) as pipeline:
            outputs = [drain(pipeline, make_batches()) for _ in range(epochs)]
            assert_identical({name: outcome(outputs, model, optimizer)}, {name: expected})
            explanations.append((name, pipeline.explain()))
    return explanations


def lane_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("embedline")}


def events(pipeline, batches, limit=40):
    """Return each call's output or error, up to the end of the iterator."""
    happened, iterator = [], iter(batches)
    for _ in range(limit):
        try:
            happened.append(pipeline.progress(iterator))
        except StopIteration:
            return happened
        except Exception as error:
            happened.append(f"{type(error).__name__}: {error}")
    raise AssertionError(f"the iterator does not end: {happened[-1]}")


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)

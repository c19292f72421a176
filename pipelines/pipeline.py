"""The interface that all pipelines share."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import nn

from .context import TrainPipelineContext
from .explain import Explanation, explain
from .forwards import PipelinedForward
from .interpreter import Interpreter
from .modes import Modes
from .plan import Plan
from .protocol import PipelineError
from .runtime import Runtime
from .schedule import Schedule
from .step import Options, Step

In = TypeVar("In")
Out = TypeVar("Out")
_Self = TypeVar("_Self", bound="TrainPipeline[Any, Any]")

_TORCHREC_HOOKS = frozenset({
    "_backward", "_connect", "_copy_batch_to_gpu", "_create_context", "_fill_pipeline",
    "_mlp_forward", "_mlp_optimizer_step", "_next_batch", "_optimizer_step", "_pipeline_model",
    "_prefetch", "_wait_for_batch", "copy_batch_to_gpu", "dequeue_batch", "embedding_backward",
    "enqueue_batch", "extract_model_input_from_batch", "fill_pipeline", "start_embedding_lookup",
    "start_sparse_data_dist", "sync_embeddings", "wait_sparse_data_dist",
})  # fmt: skip


class TrainPipeline(Generic[In, Out]):
    """The base of the four pipelines, for type annotations and `isinstance`.

    One thread drives a pipeline. With several ranks, every rank makes the same calls.
    """

    _forward_type: ClassVar[type[PipelinedForward] | None] = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if hooks := sorted(_TORCHREC_HOOKS & vars(cls).keys()):
            raise TypeError(
                f"{cls.__name__} overrides TorchRec's {', '.join(hooks)}, which Embedline would "
                "never call. Move that code into the iterator, custom_model_fwd or the optimizer."
            )

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        custom_model_fwd: Callable[[In], tuple[Any, Out]] | None,
        options: Options,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
        if optimizer is not None and not hasattr(optimizer, "zero_grad"):
            raise TypeError(
                f"optimizer must be a torch optimizer, or None to evaluate, not a "
                f"{type(optimizer).__name__}. The order is (model, optimizer, device)."
            )
        self._model = model
        self._optimizer = optimizer
        self._device = options.device
        self._custom_model_fwd = custom_model_fwd
        self._options = options
        self._plans = {True: Plan(), False: Plan()}
        self._steps = 0
        self._runtime: Runtime | None = None
        self._interpreter: Interpreter | None = None
        self._finalizer: weakref.finalize[Any, Any] | None = None
        self._refusal = ""
        self._closed = False

    def progress(self, dataloader_iter: Iterator[In]) -> Out:
        """Run the iterator's next batch and return the model's output.

        It updates the model if `model.training`. At the end of the data it raises StopIteration.
        """
        if not hasattr(dataloader_iter, "__next__"):
            raise TypeError(
                f"progress() takes an iterator, not a {type(dataloader_iter).__name__}. Make one "
                "for each epoch with `batches = iter(loader)`, and pass it to every call."
            )
        if self._refusal and not self._closed:
            raise PipelineError(self._refusal)
        runtime, interpreter = self._start()
        training = self._model.training and self._optimizer is not None
        step = Step(
            runtime=runtime,
            source=interpreter.select(dataloader_iter, training),
            plan=self._plans[training],
            modes=Modes.current(self._device.type),
            training=training,
            number=self._steps,
            stale=training and self._looks_up_ahead(),
            forward=self._custom_model_fwd or self._model,
            optimizer=self._optimizer,
            update=self._update,
            first=not self._plans[training].watched,
        )
        try:
            output: Out = interpreter.run(step)
        except StopIteration:
            raise
        except BaseException as error:
            if runtime.has_peers:
                self._refusal = (
                    f"An earlier step failed with {error!r}, so this rank may be out of step with "
                    "the others. If it failed on every rank, call reset() on every rank."
                )
            raise
        self._steps += training
        return output

    def attach(self, model: nn.Module | None = None, sparse_dist: bool = True) -> None:
        """Take the model over again after `detach()`. `progress` does so by itself.

        Another model needs an empty pipeline. Ids in flight are never sent twice, so
        `sparse_dist` changes nothing.
        """
        previous = self._model
        self._model = previous if model is None else model
        try:
            self._start()
        except PipelineError:
            self._model = previous
            raise

    def detach(self) -> nn.Module:
        """Return the model with its own `forward` methods. Batches in flight are kept."""
        if self._runtime:
            self._runtime.detach()
            self._runtime.check_updates()
        return self._model

    def reset(self) -> None:
        """Drop the batches in flight, and count steps from 0 again."""
        if self._runtime and self._interpreter:
            self._runtime.join(*self._runtime.lanes)
            self._runtime.forget_prefetches()
            self._interpreter.forget()
            self._runtime.check_updates()
        self._steps, self._refusal = 0, ""

    def synchronize(self) -> None:
        """Wait until the tables hold the update of every batch that `progress` has returned."""
        if self._runtime:
            self._runtime.synchronize()

    def explain(self) -> Explanation:
        """List each sharded call seen so far, whether it is pipelined, and why not."""
        return explain(self._model, self._runtime, self._plans, self._forward_type is not None)

    @property
    def contexts(self) -> tuple[TrainPipelineContext, ...]:
        """The current iterator's batches in flight, the next to run first."""
        feed = self._interpreter and self._interpreter.feed
        return tuple(f.context for f in feed.window if not f.context.past_end) if feed else ()

    def close(self) -> None:
        """Finish the last update, restore the model and end the threads. Batches in flight go."""
        self._closed = True
        # After a failure the other ranks may never come, so the wait for them is bounded.
        self._stop(finish_updates=not self._refusal)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if failure and self._runtime and self._runtime.has_peers:
            self._stop(finish_updates=failure is StopIteration)
        self.close()

    def _start(self) -> tuple[Runtime, Interpreter]:
        if self._closed:
            raise PipelineError("The pipeline is closed. Make a new one.")
        if self._runtime and self._interpreter and self._runtime.model() is not self._model:
            if self._interpreter.has_batches():
                raise PipelineError(
                    "Batches in flight were prepared for the previous model. Run them until "
                    "StopIteration, or drop them with reset(), before you attach another model."
                )
            self._stop(finish_updates=True)
            self._runtime, self._plans = None, {True: Plan(), False: Plan()}
        if self._runtime is None or self._interpreter is None:
            self._runtime = Runtime(
                self._model, self._schedule(), self._forward_type, self._options
            )
            self._interpreter = Interpreter(self._runtime)
            self._finalizer = weakref.finalize(self, self._runtime.close)
        self._runtime.attach(self._optimizer)
        return self._runtime, self._interpreter

    def _stop(self, finish_updates: bool) -> None:
        self._interpreter = None
        if self._runtime and self._finalizer and self._finalizer.detach():
            self._runtime.close(finish_updates)

    def _schedule(self) -> Schedule:
        raise NotImplementedError("Use one of the four pipelines.")

    def _looks_up_ahead(self) -> bool:
        return False

    def _update(self) -> None:
        assert self._optimizer is not None
        self._optimizer.step()

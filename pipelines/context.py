"""One batch's state on its way through a pipeline."""

from dataclasses import dataclass, field
from typing import Any

CallKey = tuple[str, int]
"""A sharded call: the module's name, and which of its calls in one forward this is."""


@dataclass(eq=False, repr=False)
class TrainPipelineContext:
    """The inputs and outputs of each stage, for one batch.

    A field is emptied as soon as the last stage that uses it is done. Lanes write these fields,
    so treat them as read-only.
    """

    index: int
    """The batch's position in its iterator."""
    past_end: bool = False
    """The iterator ended before this position, so every stage is skipped."""

    host_batch: Any = None
    batch: Any = None
    sent: dict[CallKey, Any] = field(default_factory=dict)
    """For each call whose ids went ahead, a stamp of the arguments that they came from."""
    module_contexts: dict[CallKey, Any] = field(default_factory=dict)
    size_requests: dict[CallKey, Any] = field(default_factory=dict)
    id_requests: dict[CallKey, Any] = field(default_factory=dict)
    dist_inputs: dict[CallKey, Any] = field(default_factory=dict)
    prefetched: dict[CallKey, Any] = field(default_factory=dict)
    embeddings: dict[CallKey, Any] = field(default_factory=dict)
    embedding_edges: dict[tuple[CallKey, int], Any] = field(default_factory=dict)
    """Where each embedding tensor's own backward starts. An edge does not hold the values."""
    embedding_grads: dict[tuple[CallKey, int], Any] = field(default_factory=dict)
    losses: Any = None
    output: Any = None

    is_padding: bool = field(default=False, init=False)
    """This rank has run out, and runs another's batch with no weight so that the others can."""
    _position: Any = field(default=None, init=False)
    _was_kept: bool = field(default=False, init=False)
    _failure: BaseException | None = field(default=None, init=False)
    _is_next: bool = field(default=False, init=False)
    """Whether the stage being bound is for the batch of the present step."""

    def _release(self, name: str) -> None:
        is_table = self.__dataclass_fields__[name].default is not None
        setattr(self, name, {} if is_table else None)

"""A pipeline's hold on the sharded modules of a model: the patches, and who may use a module."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node, get_gradient_edge

from ...common.compat import autograd, fbgemm_cache, torchrec
from ...common.patches import MethodPatch
from ..core.options import Options
from ..errors import PipelineError
from ..execution.lane_pool import LanePool
from ..execution.lanes import EMBEDDINGS, PREFETCH, SPARSE_LANES, TABLE_LANES
from . import guards
from .forward_pass import ForwardPass
from .inline_policy import InlinePolicy
from .modules import ShardedModuleInfo
from .named_inputs import resolve_named_inputs
from .postproc_recording import Candidates, find_candidates


class ForwardPatch(MethodPatch):
    """Takes the place of a sharded module's `forward` while a pipeline is attached."""

    def __init__(self, sharded: ShardedModuleInfo, attachment: "ModuleAttachment") -> None:
        super().__init__(sharded.module, "forward")
        self._sharded, self._attachment = sharded, attachment


class ModuleAttachment:
    """Installs and removes the patches, and keeps the caller and the lanes out of each other's way.

    Args:
        found: All sharded modules of the model.
        patch_type: Stands in for their `forward`. With None, the pipeline drives none of them.
        lanes: The pipeline's lanes.
        options: The pipeline's options.
        inline_policy: Decides which lanes rest.

    Attributes:
        modules: The modules that the pipeline drives, by name.
        forward_pass: The model's forward that is under way, if the pipeline has started it.
        in_backward: Whether the pipeline's backward is under way.
        looked_up_ahead: The modules that the embeddings lane has looked up.
        on_detach: Is called after the patches are removed.
    """

    def __init__(
        self,
        found: Sequence[ShardedModuleInfo],
        patch_type: type[ForwardPatch] | None,
        lanes: LanePool,
        options: Options,
        inline_policy: InlinePolicy,
    ) -> None:
        self.lanes, self.options, self.inline_policy = lanes, options, inline_policy
        self.modules = {sharded.name: sharded for sharded in found} if patch_type else {}
        self.named_inputs = resolve_named_inputs(options["inputs"], found)
        self.forward_pass: ForwardPass | None = None
        self.in_backward = False
        self.looked_up_ahead: set[ShardedModuleInfo] = set()
        self.on_detach: Callable[[], None] = lambda: None
        self._patch_type = patch_type
        undriven = () if patch_type else found
        self._only_checked = [each for each in undriven if torchrec.is_torchrec_module(each.module)]
        self._used_by_lanes: set[ShardedModuleInfo] = set()
        self._patches: list[MethodPatch] = []
        self._postproc_candidates: Candidates | None = None
        self._accumulators: list[Node] = []
        self._locking_caches = fbgemm_cache.locking_operators(each.module for each in found)

    def attach(self, model: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        """Install the patches, unless they are in place."""
        if self._patches or not (self._patch_type and self.modules):
            return
        modules = self.modules.values()
        for sharded in modules:
            if isinstance(other := vars(sharded.module).get("forward"), ForwardPatch):
                other._attachment.detach()  # that pipeline attaches again at its next step
            if torchrec.is_driven_by_torchrec(sharded.module):
                raise PipelineError(
                    f"A TorchRec pipeline is attached to {sharded.name}. Call its detach() first."
                )
        if self.lanes.streams and EMBEDDINGS in self.lanes:
            self.lanes[EMBEDDINGS].submit(lambda: self._hold_accumulators(optimizer)).result()
        patches: list[MethodPatch] = [self._patch_type(sharded, self) for sharded in modules]
        patches += [guards.mode_guard(sharded, self.lanes) for sharded in modules]
        if any(name in self.lanes for name in TABLE_LANES):
            optimizers = [optimizer, *torchrec.fused_optimizers(model)]
            patches += guards.weight_guards(modules, optimizers, self.lanes, self.forget_prefetches)
        if self.options["pipeline_postproc"]:
            self._postproc_candidates = find_candidates(model, modules)
        self._patches = patches
        for patch in patches:
            patch.install()

    def _hold_accumulators(self, optimizer: torch.optim.Optimizer | None) -> None:
        """Make the nodes that run post-accumulate hooks, on the current stream.

        A node runs on the stream that it was made on, and lives while any graph has it. The graphs
        of lookups ahead overlap, so the first step's node, from the main stream, would stay.
        """
        ahead = (each for each in self.modules.values() if not each.why_no_lookup_ahead(optimizer))
        trained = (p for sharded in ahead for p in sharded.module.parameters() if p.requires_grad)
        hooked = list(filter(autograd.has_post_accumulate_hook, trained))
        with torch.inference_mode(False):
            self._accumulators = [get_gradient_edge(parameter).node for parameter in hooked]

    def detach(self) -> None:
        """Wait for the lanes, and give the modules their own methods back."""
        self.lanes.join(*SPARSE_LANES)
        if self._patches:
            self.forget_prefetches()
        while self._patches:
            self._patches.pop().remove()
        self._accumulators, self._postproc_candidates = [], None
        self.on_detach()

    @contextlib.contextmanager
    def running(self, forward_pass: ForwardPass) -> Iterator[None]:
        """Tell the patches, for the length of one forward, which batch the model is on."""
        hooks = [self._hook_checks(sharded, forward_pass) for sharded in self._only_checked]
        postproc_patches: Sequence[MethodPatch] = ()
        try:
            if self.modules:
                forward_pass.prepare_recording(self.named_inputs)
                if candidates := self._postproc_candidates:
                    device_type = self.options["device"].type
                    postproc_patches = forward_pass.postproc_patches(candidates, device_type)
                for patch in postproc_patches:
                    patch.install()
                self.forward_pass = forward_pass
            yield
            forward_pass.trace.has_seen_forward = True
        finally:
            self.forward_pass = None
            for hook in (*hooks, *postproc_patches):
                hook.remove()
            for name, _ in forward_pass.context.prefetched:  # calls that this forward skipped
                self.forget_prefetches(self.modules[name])

    @staticmethod
    def _hook_checks(sharded: ShardedModuleInfo, forward_pass: ForwardPass) -> Any:
        return sharded.module.register_forward_pre_hook(
            lambda _, args, kwargs: forward_pass.check_call(sharded, (args, kwargs)),
            with_kwargs=True,
        )

    def hand_to_lanes(self, sharded: ShardedModuleInfo) -> None:
        """Note that lanes will use a module, which the caller has just used too."""
        self._used_by_lanes.add(sharded)
        self.lanes.sparse_lanes_wait_current_stream()

    @contextlib.contextmanager
    def exclusive(self, sharded: ShardedModuleInfo) -> Iterator[None]:
        """Give the caller a module to itself, with the module's own process groups in place."""
        if sharded not in self._used_by_lanes:
            yield
            return
        self.lanes.join(*SPARSE_LANES)
        yield
        self.hand_to_lanes(sharded)

    def forget_prefetches(self, only: ShardedModuleInfo | None = None) -> None:
        """Keep fbgemm from giving the prefetches of one batch to another."""
        if PREFETCH in self.lanes:
            self.lanes.join(PREFETCH)
            for sharded in [only] if only else self.modules.values():
                fbgemm_cache.forget_prefetches(sharded.module)

    def unlock_caches(self) -> None:
        """Call it between steps, when no lookup waits for its backward."""
        for operator in self._locking_caches:
            self.lanes.join(PREFETCH)
            fbgemm_cache.unlock_finished_lookups(operator)

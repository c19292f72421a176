"""What a pipeline holds that must be given back: threads, process groups and patched methods."""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from . import ranks, streams
from . import torchrec_adapter as torchrec
from .forwards import ForwardPass, PipelinedForward, logger
from .lanes import Lane, Ticket, is_exiting, on_worker_thread
from .patches import Intercept, MethodPatch
from .protocol import PipelineError
from .schedule import EMBEDDINGS, IDS, LOADER, MAIN, PREFETCH, Schedule
from .sites import Site, find_sites
from .step import Options

_SPARSE_LANES = (IDS, PREFETCH, EMBEDDINGS)
_TABLE_LANES = (PREFETCH, EMBEDDINGS)
# Seconds that a closing pipeline gives a lane. Other ranks may be waiting for its loader.
_LOADER_GRACE, _SHARED_GRACE = 1.0, 10.0


class Runtime:
    """It never refers to its pipeline, so that an abandoned pipeline is collected and closes it."""

    def __init__(
        self,
        model: nn.Module,
        schedule: Schedule,
        wrapper: type[PipelinedForward] | None,
        options: Options,
    ) -> None:
        self.model = weakref.ref(model)  # a model may hold its pipeline
        self.options = options
        self.streams = streams.streams_of(options.device)
        self.sites = {site.name: site for site in find_sites(model)} if wrapper else {}
        self.attached = self.in_backward = False
        self.forward_pass: ForwardPass | None = None
        self.looked_up_ahead: set[Site] = set()
        self.updates: deque[Ticket] = deque()
        """Table updates that outlast their step."""
        self._wrapper = wrapper
        self._shared: set[Site] = set()
        self._patches: list[MethodPatch] = []

        for site in self.sites.values():
            if PREFETCH in schedule.lanes and torchrec.lacks_prefetch_pipeline(site.module):
                raise PipelineError(
                    f"{site.name} has an fbgemm cache that is not set up for prefetching, which "
                    "would corrupt its updates. Shard it with fused_params={'prefetch_pipeline': "
                    "True}, or use TrainPipelineSparseDist."
                )
        reasons = (site.why_no_threads() for site in self.sites.values())
        self.why_no_threads = "" if self.streams else next(filter(None, reasons), "")
        # On a device the caller issues every collective: NCCL needs one order for all groups.
        threaded = [] if self.streams or self.why_no_threads else list(_SPARSE_LANES)
        if self.streams and not any(site.prefetch_must_wait for site in self.sites.values()):
            threaded = [PREFETCH]  # it reads files, and issues no collective
        self.schedule = schedule.on_threads([name for name in threaded if name == IDS])
        self.lanes = {
            name: Lane(
                name,
                self.streams,
                thread=options.loader_thread if name == LOADER else name in threaded,
                stream=name != MAIN,
            )
            for name in schedule.lanes
        }
        self._group = next((site.group for site in self.sites.values() if site.group), None)
        self.groups: dict[str, dist.ProcessGroup] = {
            name: ranks.new_lane_group(self._group)
            for name in (IDS, EMBEDDINGS)
            if self._group and name in threaded and name in self.lanes
        }
        self._before_shutdown = None
        if EMBEDDINGS in self.groups:  # TorchRec's users destroy the groups and close nothing
            self._before_shutdown = ranks.BeforeShutdown(self._await_updates)

    def _await_updates(self) -> None:
        for update in self.updates:
            update.wait_on_host(_SHARED_GRACE)

    @contextlib.contextmanager
    def watching_the_loader(self) -> Iterator[None]:
        """Round an iterator's first batch: if the loader communicates, it cannot have a thread."""
        before = ranks.collectives_so_far(self._group)
        yield
        if self.lanes[LOADER].threaded and ranks.collectives_so_far(self._group) != before:
            self.lanes[LOADER].threaded = False
            logger.warning(
                "The loader issues collectives on the model's process group, so it runs on the "
                "caller's thread from now on. To overlap it, give it a group of its own."
            )

    @property
    def has_peers(self) -> bool:
        return self._group is not None

    def attach(self, optimizer: torch.optim.Optimizer | None) -> None:
        if self.attached or self._wrapper is None:
            return
        for site in self.sites.values():
            if isinstance(forward := vars(site.module).get("forward"), PipelinedForward):
                forward._runtime.detach()  # that pipeline attaches again at its next step
            if torchrec.is_driven_by_torchrec(site.module):
                raise PipelineError(
                    f"A TorchRec pipeline is attached to {site.name}. Call its detach() first."
                )
        self._patches = [self._wrapper(site, self) for site in self.sites.values()]
        self._patches += [self._mode_guard(site) for site in self.sites.values()]
        if any(name in self.lanes for name in _TABLE_LANES):
            self._patches += self._state_guards(optimizer)
        for patch in self._patches:
            patch.install()
        self.attached = True

    def _mode_guard(self, site: Site) -> MethodPatch:
        """A job that is under way must see the module in the mode that it was submitted in."""

        def handler(train: Any, mode: bool = True) -> Any:
            if mode != site.module.training and not on_worker_thread():
                self.join(*_SPARSE_LANES)
            return train(mode)

        return Intercept(site.module, "train", handler)

    def _state_guards(self, optimizer: torch.optim.Optimizer | None) -> Iterator[MethodPatch]:
        """Make the usual ways to the tables wait for the update that is under way."""

        def wait_first(original: Any, *args: Any, **kwargs: Any) -> Any:
            if not on_worker_thread():
                self.synchronize()
            return original(*args, **kwargs)

        def outdate(site: Site) -> MethodPatch:
            def handler(original: Any, *args: Any, **kwargs: Any) -> Any:
                site.generation += 1
                return wait_first(original, *args, **kwargs)

            return Intercept(site.module, "_load_from_state_dict", handler)

        optimizers = [optimizer, *torchrec.fused_optimizers(self.model())]
        for site in self.sites.values():
            optimizers += torchrec.fused_optimizers(site.module)
            yield outdate(site)
            for name in ("state_dict", "named_parameters"):
                yield Intercept(site.module, name, wait_first)
        for owner in {id(owner): owner for owner in optimizers}.values():
            for name in ("state_dict", "load_state_dict"):
                if hasattr(owner, name):
                    yield Intercept(owner, name, wait_first)

    def detach(self) -> None:
        self.join(*_SPARSE_LANES)
        self._restore()

    def _restore(self) -> None:
        if self.attached:
            self.forget_prefetches()
        while self._patches:
            self._patches.pop().remove()
        self.attached = False

    def join(self, *names: str) -> None:
        for name in names:
            if name in self.lanes:
                self.lanes[name].join()

    def check_updates(self) -> None:
        """Raise the failure of a table update that is over."""
        while self.updates and self.updates[0].done:
            if (error := self.updates.popleft().error) is not None:
                raise error

    def synchronize(self) -> None:
        self.join(*_TABLE_LANES)
        self.check_updates()

    def share(self, site: Site) -> None:
        """Note that lanes use this module, which the caller has just used too."""
        self._shared.add(site)
        for name in _SPARSE_LANES:
            if name in self.lanes:
                self.lanes[name].follow_caller()

    @contextlib.contextmanager
    def exclusive(self, site: Site) -> Iterator[None]:
        """Give the caller a module to itself, with the module's own process groups in place."""
        if site not in self._shared:
            yield
            return
        self.join(*_SPARSE_LANES)
        yield
        self.share(site)

    def forget_prefetches(self, site: Site | None = None) -> None:
        if PREFETCH in self.lanes:
            self.join(PREFETCH)
            for each in [site] if site else self.sites.values():
                torchrec.forget_prefetches(each.module)

    def close(self, finish_updates: bool = False) -> None:
        """Give everything back, in bounded time unless `finish_updates`.

        The garbage collector may call this on any thread.
        """
        if on_worker_thread():  # it cannot wait for itself
            threading.Thread(target=self.close, name="embedline-close", daemon=True).start()
            return
        if self._before_shutdown:
            self._before_shutdown.cancel()
        self.lanes[LOADER].stop(
            _SHARED_GRACE if self.has_peers and not is_exiting() else _LOADER_GRACE
        )
        for name in _SPARSE_LANES:
            if name in self.lanes:
                is_patient = finish_updates and name == EMBEDDINGS
                ended = self.lanes[name].stop(None if is_patient else _SHARED_GRACE)
                if ended and name in self.groups:
                    ranks.destroy_lane_group(self.groups.pop(name))
        self.detach()
        self.check_updates()

"""One cache, for memory in front of a disk and for a GPU in front of host memory."""

import contextlib
import multiprocessing.util
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ....common.devices import current_stream
from ....common.jit import claim_a_core, run, threads_for
from ....common.threads import on_worker_thread
from ..bfloat16 import as_array
from . import cache_transfers, forks
from .base import CPU, BackingStore, CacheStats, Lease, StorageError, TableStorage, acquire_all
from .cache_index import BYTES_PER_SLOT, CacheIndex
from .initial_values import InitialValues
from .memory import bytes_per_row, require_memory, zeros

_MOST_SLOTS = 2**31 - 1
_PIECE_BYTES = 64 << 20
_FLOATS_PER_CALL = 256
"""A kernel touches about this many in the time that a row may take to come from a file."""


class _CacheLease(Lease):
    """Pins its slots until `release()`, or until it is collected."""

    def __init__(self, slots: np.ndarray, cache: "_CacheMemory") -> None:
        self.slots = slots
        self._cache: _CacheMemory | None = cache

    def is_valid(self) -> bool:
        return self._cache is not None and self._cache.is_open

    def mark_changed(self) -> None:
        assert self._cache is not None
        self._cache.index.changed[self.slots] = True

    def release(self) -> None:
        # Queued, not done here: the cache's lock may be held for the length of a disk read.
        cache, self._cache = self._cache, None
        if cache is not None:
            stream = current_stream(cache.weight.device)
            cache.released.append((self.slots, stream and stream.record_event()))

    __del__ = release  # a batch that is dropped or skipped gives its rows back


class _CacheMemory:
    """An open cache's tensors and index, apart from `RowCache` so a finalizer can flush them."""

    def __init__(self, backing: BackingStore, capacity: int, device: torch.device) -> None:
        self.backing, self.index = backing, CacheIndex(capacity)
        with torch.inference_mode(False):
            self.weight = zeros(capacity, backing.shape.dim, backing.dtype).to(device)
            self.state = zeros(capacity, backing.state_width).to(device)
        self.released: deque[tuple[np.ndarray, Any]] = deque()
        self._last_use: Any = None
        self.is_open = True

    @contextlib.contextmanager
    def exclusive_use(self) -> Iterator[None]:
        """Unpin what was released. On a GPU, order this stream after the cache's last user."""
        stream = current_stream(self.weight.device)
        if stream and self._last_use:
            stream.wait_event(self._last_use)
        while self.released:
            slots, last_use = self.released.popleft()
            if stream:
                stream.wait_event(last_use)
            self.index.unpin(slots)
        try:
            yield
        finally:
            self._last_use = stream and stream.record_event()

    def move(self, rows: np.ndarray, slots: np.ndarray) -> cache_transfers.Move:
        return cache_transfers.Move(self.backing, self.weight, self.state, rows, slots)

    def in_pieces(self, slots: np.ndarray) -> list[np.ndarray]:
        """Split many slots, since a transfer takes their size again, on the GPU and on the host."""
        backing = self.backing
        size = len(slots) * bytes_per_row(backing.shape.dim, backing.dtype, backing.state_width)
        return np.array_split(slots, 1 if self.weight.is_cpu else 1 + size // _PIECE_BYTES)

    def flush(self) -> int:
        with self.exclusive_use():
            changed = self.in_pieces(np.flatnonzero(self.index.changed))
            written = sum(_write_back([self], [piece])[0] for piece in changed)
        self.backing.commit()
        return written


def read_rows(backing: BackingStore, rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """Return some rows of a backing store and their optimizer state, in new tensors."""
    weight = torch.empty(len(rows), backing.shape.dim, dtype=backing.dtype, device=CPU)
    state = torch.empty(len(rows), backing.state_width, dtype=torch.float32, device=CPU)
    backing.read(rows, as_array(weight), state.numpy(), np.arange(len(rows)))
    return weight, state


def _write_back(caches: Sequence[_CacheMemory], slots: Sequence[np.ndarray]) -> list[int]:
    """Write those of each cache's `slots` that have changed, and return how many those are."""
    moves = []
    for cache, own in zip(caches, slots, strict=True):
        changed = own[cache.index.changed[own]]
        changed = changed[cache.index.rows_in(changed).argsort()]  # in the file's order
        moves.append(cache.move(cache.index.rows_in(changed), changed))
    try:
        for cache, move in zip(caches, moves, strict=True):
            cache.index.changed[move.slots] = False  # first, so that an update marks them again
        cache_transfers.write_back(moves)
    except BaseException:
        for cache, move in zip(caches, moves, strict=True):
            cache.index.changed[move.slots] = True
        raise
    return [len(move.slots) for move in moves]


def _close(opened: list[_CacheMemory]) -> None:
    if opened and opened[0].is_open:
        opened[0].flush()
        opened[0].is_open = False
        opened.pop().backing.close()


def _close_if_alive(reference: "weakref.ref[RowCache]") -> None:
    if (cache := reference()) is not None:
        cache.close()


class RowCache(TableStorage):
    """Holds the rows in use, within a budget of bytes that includes its index.

    One thread may acquire rows while another reads and updates those that it has leased.
    """

    maps_rows = True

    def __init__(self, backing: BackingStore, budget: int) -> None:
        self.backing, self.shape, self.device = backing, backing.shape, CPU
        self._row_bytes = bytes_per_row(backing.shape.dim, backing.dtype, backing.state_width)
        self._slot_bytes, self._budget = self._row_bytes + BYTES_PER_SLOT, budget
        self._capacity = min(budget // self._slot_bytes, backing.shape.rows, _MOST_SLOTS)
        self._hits = self._misses = self._written = 0
        self._lock = threading.RLock()
        self._opened: list[_CacheMemory] = []
        self._was_busy_at_fork = False
        forks.watch(self)
        if backing.is_persistent:
            # Made now, so that at exit it runs after that of a pipeline, which may still update.
            weakref.finalize(self, _close, self._opened)

    def after_fork(self) -> None:
        """Reset the lock in a forked child, where a thread that held it no longer exists."""
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock, self._was_busy_at_fork = threading.RLock(), bool(self._opened)
        if self._was_busy_at_fork or self.backing.is_persistent:
            for cache in self._opened:
                cache.is_open = False  # ends its leases, and keeps the finalizer from flushing

    def check_process(self) -> None:
        self.backing.check_process()
        if self._was_busy_at_fork:
            raise forks.forked_while_busy(f"the cache of table {self.shape.name!r}")

    def __reduce__(self) -> Any:
        self.flush()
        return RowCache, (self.backing, self._budget), {"device": self.device, "shard": self.shard}

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        return self._opened[0].weight

    @property
    def state(self) -> torch.Tensor:  # type: ignore[override]
        return self._opened[0].state

    @property
    def steps(self) -> int:
        return self.backing.steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self.backing.steps = steps

    @property
    def initial(self) -> InitialValues:
        return self.backing.initial

    @initial.setter
    def initial(self, initial: InitialValues) -> None:
        self.backing.initial = initial

    @property
    def is_built(self) -> bool:
        return isinstance(self.backing, TableStorage) and self.backing.is_built

    def reseed(self, seed: int) -> None:
        self.open()  # which reads the seed of a table's files
        super().reseed(seed)

    def backing_store(self) -> BackingStore:
        return self.backing

    def open(self) -> None:
        self.check_process()
        if not self._opened:
            with self._lock:
                if self.device == CPU:
                    size = self._capacity * self._slot_bytes
                    require_memory(self.shape.name, size, "Lower its cache_bytes.")
                self.backing.open()
                self._opened[:] = self._opened or [
                    _CacheMemory(self.backing, self._capacity, self.device)
                ]
                if self.backing.is_persistent and multiprocessing.parent_process():
                    # A forked worker ends without Python's exit handlers, but runs these.
                    arguments = (weakref.ref(self),)
                    multiprocessing.util.Finalize(self, _close_if_alive, arguments, exitpriority=0)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[_CacheMemory]:
        with self._lock:
            self.open()
            with self._opened[0].exclusive_use():
                yield self._opened[0]

    def acquire(self, rows: np.ndarray) -> Lease:
        return acquire_all([self], [rows])[0]

    @classmethod
    def acquire_together(
        cls, storages: Sequence["RowCache"], rows: Sequence[np.ndarray], leases: list[Lease]
    ) -> None:
        """On a GPU, all caches' evicted rows take one transfer, and so do their missing rows."""
        if len(storages) > 1 and storages[0].device == CPU:  # each is then locked only briefly
            return cls._acquire_in_parallel(storages, rows, leases)
        if storages[0].backing.is_persistent and on_worker_thread():
            claim_a_core()
        with contextlib.ExitStack() as locks:
            caches, moves = [locks.enter_context(each._locked()) for each in storages], []
            for storage, cache, wanted in zip(storages, caches, rows, strict=True):
                needed, slots, missing = cache.index.pin(wanted)
                if needed > storage._capacity:
                    raise storage._too_small(needed, len(wanted))
                leases.append(_CacheLease(slots, cache))
                moves.append(cache.move(wanted[missing], slots[missing]))
            written = _write_back(caches, [move.slots for move in moves])
            for storage, cache, move, count in zip(storages, caches, moves, written, strict=True):
                storage._written += count
                cache.index.evict(move.slots)
            cache_transfers.load(moves)
            for storage, cache, move, wanted in zip(storages, caches, moves, rows, strict=True):
                cache.index.insert(move.rows, move.slots)
                storage._hits += len(wanted) - len(move.rows)
                storage._misses += len(move.rows)

    @classmethod
    def _acquire_in_parallel(
        cls, storages: Sequence["RowCache"], rows: Sequence[np.ndarray], leases: list[Lease]
    ) -> None:
        """Share the tables out among torch's threads. A lane leaves those to the dense step."""
        found: list[list[Lease]] = [[] for _ in storages]
        jobs = iter(list(zip(storages, rows, found, strict=True)))

        def work(_: Any) -> None:
            for storage, wanted, own in jobs:
                cls.acquire_together([storage], [wanted], own)

        threads = 1 if on_worker_thread() else threads_for(_FLOATS_PER_CALL * sum(map(len, rows)))
        try:
            run(work, threads)
        finally:
            leases.extend(lease for own in found for lease in own)

    def peek(self, rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        with self._locked() as cache:
            weight, state = read_rows(self.backing, rows)
            slots = cache.index.find(rows)
            cached = torch.from_numpy(slots >= 0)
            where = torch.from_numpy(slots)[cached].to(cache.weight.device)
            weight[cached], state[cached] = cache.weight[where].cpu(), cache.state[where].cpu()
            return weight, state

    def _too_small(self, needed: int, of_batch: int) -> StorageError:
        ahead = ", or keep fewer batches in flight" if needed > of_batch else ""
        return StorageError(
            f"The cache of table {self.shape.name!r} holds {self._capacity:,} rows, but the "
            f"batches in flight need {needed:,}, of which this one has {of_batch:,}. Raise "
            f"cache_bytes from {self._budget} to at least {needed * self._slot_bytes} "
            f"({self._slot_bytes} a row; later batches may need more){ahead}."
        )

    def stats(self) -> CacheStats:
        traffic = self._misses * self._row_bytes, self._written * self._row_bytes
        return CacheStats(self._capacity, self._hits, self._misses, *traffic)

    def flush(self) -> None:
        self.check_process()
        with self._lock:
            for cache in self._opened:
                self._written += cache.flush()

    def close(self) -> None:
        """Flush, and give up the memory and the files. The next use opens them again."""
        if self.backing.is_inherited:
            return  # the fork has closed it
        with self._lock:
            self.flush()
            _close(self._opened)

    def move(self, device: torch.device) -> None:
        self.close()
        self.device = device

    def whole(self) -> tuple[torch.Tensor, torch.Tensor]:
        with self._lock:
            self.open()
            self.flush()
            weight, state = self.backing.whole()
            if self.backing.is_persistent:
                return weight, state
            # A view would follow evictions but not the cached rows, and so be of no one step.
            require_memory(
                self.shape.name, weight.nbytes + state.nbytes, "It is copied to be saved."
            )
            return weight.clone(), state.clone()

    def overwrite(self, weight: torch.Tensor, state: torch.Tensor) -> None:
        with self._locked() as cache:
            self.backing.overwrite(weight, state)
            cache.index.changed[:] = False
            # Batches in flight have leases, so the rows are read again into the slots they have.
            slots = np.flatnonzero(cache.index.rows_in(np.arange(self._capacity)) >= 0)
            for piece in cache.in_pieces(slots):
                cache_transfers.load([cache.move(cache.index.rows_in(piece), piece)])

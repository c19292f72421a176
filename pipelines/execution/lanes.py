"""A lane is a queue of ordered work: a worker thread, a CUDA stream, both, or just the caller."""

import atexit
import ctypes
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from ...common.threads import WorkerThread, on_worker_thread
from ..errors import PipelineError
from .streams import Streams

MAIN = "main"
"""The caller's thread and current stream: the dense forward, backward and optimizer."""
LOADER = "loader"
"""Takes batches from the iterator and copies them to the device."""
IDS = "ids"
"""Runs `input_dist`, which sends ids to the ranks that own their tables."""
PREFETCH = "prefetch"
"""Brings table rows into a cache."""
EMBEDDINGS = "embeddings"
"""Looks tables up and updates them."""
EXCHANGE = "exchange"
"""Sends embeddings and their gradients between ranks, apart from the lookup."""

SPARSE_LANES = (IDS, PREFETCH, EMBEDDINGS, EXCHANGE)
"""The lanes that call sharded modules."""
TABLE_LANES = (PREFETCH, EMBEDDINGS)
"""The lanes that touch the tables' weights."""
COMMUNICATING_LANES = (IDS, EMBEDDINGS, EXCHANGE)
"""The lanes that issue the collectives of sharded modules."""
BUILT_IN_LANES = (MAIN, LOADER, *SPARSE_LANES)

Job = Callable[[], None]


class StageFuture:
    """The outcome of a job. On a device it carries the event that follows the job's kernels."""

    __slots__ = ("_event", "_open", "_pending", "done", "error", "needs_no_wait")

    def __init__(self) -> None:
        # A bare lock, held until the end: an Event costs as much as a short stage.
        self._pending = threading.Lock()
        self._pending.acquire()
        self._open = [True]
        self._event: tuple[Streams, Any] | None = None
        self.error: BaseException | None = None
        self.done = False
        self.needs_no_wait = False
        """It has succeeded, and no kernel of it may still run."""

    def finish(
        self, error: BaseException | None = None, event: tuple[Streams, Any] | None = None
    ) -> None:
        """Set the outcome. Only the first call counts."""
        try:
            self._open.pop()  # atomic: the lane and whoever gives up on it may both get here
        except IndexError:
            return
        self.error, self._event, self.done = error, event, True
        self.needs_no_wait = error is None and event is None
        self._pending.release()

    def wait_on_host(self, timeout: float | None = None) -> None:
        """Block until the job has returned. Its kernels may still be running."""
        if self.done:
            return
        if timeout is None:
            with self._pending:
                return
        if self._pending.acquire(timeout=timeout):
            self._pending.release()

    def wait(self) -> None:
        """Order the calling thread and its current stream after the job, failed or not."""
        if not self.done:
            self.wait_on_host()
        if self._event is not None:
            streams, event = self._event
            streams.current().wait_event(event)

    def result(self) -> None:
        """Like `wait`, but raise the job's exception."""
        self.wait()
        if self.error is not None:
            raise self.error


NOTHING_TO_DO = StageFuture()
"""The outcome of a stage that had no job for its batch."""
NOTHING_TO_DO.finish()
SUCCEEDED = StageFuture()
"""The outcome of a job that has run on the caller's thread, with no device."""
SUCCEEDED.finish()


class Lane:
    """Runs jobs in the order of submission. One thread, the pipeline's caller, submits them all.

    Args:
        name: One of the lane names above, or a user's.
        streams: The device's streams, or None on a CPU.
        thread: Whether jobs run on a worker thread. Otherwise `submit` runs them.
        stream: Whether jobs run on a stream of their own, if there is a device.
        given_stream: The user's stream, to run them on in the place of a new one.
    """

    def __init__(
        self,
        name: str,
        streams: Streams | None,
        *,
        thread: bool = False,
        stream: bool = False,
        given_stream: Any = None,
    ) -> None:
        self.name = name
        self.threaded = thread
        self.rests = False
        """See Note [A lane rests]."""
        self._seconds = self._working = 0.0
        self._used_thread = False
        self._streams = streams
        self._stream = streams.new() if streams and stream else given_stream
        self._jobs: queue.SimpleQueue[tuple[Job, StageFuture] | None] = queue.SimpleQueue()
        self._unfinished: set[StageFuture] = set()
        self._worker: WorkerThread | None = None

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    def take_usage(self) -> tuple[float, float, bool]:
        """Since the last call: seconds and CPU seconds at rest, and whether the thread ran."""
        usage = self._seconds, self._working, self._used_thread
        self._seconds, self._working, self._used_thread = 0.0, 0.0, False
        return usage

    def submit(
        self, job: Job, future: StageFuture | None = None, *, is_ready: bool = False
    ) -> StageFuture:
        """Queue or run a job. Its exception goes into the future.

        `is_ready` says that the job waits for no other, and may run on any thread.
        """
        future = future or StageFuture()
        if not self.threaded or (is_ready and self.rests and not self._unfinished):
            self._run(job, future, is_timed=self.rests)
            if future.error is not None and not isinstance(future.error, Exception):
                raise future.error  # Ctrl-C does not wait for its batch's turn
            return future
        if self._worker is None:
            self._jobs, name = queue.SimpleQueue(), f"embedline-{self.name}"
            self._worker = WorkerThread(None, self._work, name, (self._jobs,), daemon=True)
            self._worker.start()
        self._used_thread = True
        self._unfinished.add(future)
        self._jobs.put((job, future))
        return future

    def _run(self, job: Job, future: StageFuture, is_timed: bool) -> None:
        streams, error = self._streams, None
        if is_timed:
            start, thread_start = time.perf_counter(), time.thread_time()
        try:
            if streams and self.threaded:
                streams.adopt_thread()
            if streams and self._stream:
                with streams.use(self._stream):
                    job()
            else:
                job()
        except BaseException as failure:
            error = failure
        if is_timed:
            self._working += time.thread_time() - thread_start
            self._seconds += time.perf_counter() - start
        event = None
        if streams and error is None:
            try:
                event = streams, (self._stream or streams.current()).record_event()
            except Exception as failure:  # a device fault shows in whichever call comes next
                error = failure
        future.finish(error, event)

    def _work(self, jobs: queue.SimpleQueue[tuple[Job, StageFuture] | None]) -> None:
        while (item := jobs.get()) is not None:
            if not item[1].done:
                self._run(*item, is_timed=self.rests and self.name == LOADER)
            self._unfinished.discard(item[1])
            del item  # an idle lane must not keep its last batch alive

    def end_idle_thread(self) -> None:
        """End the thread until the next job. Its OpenMP team would slow the caller's down."""
        if not self._unfinished:
            self.end_thread()

    def end_thread(self) -> None:
        """Like `end_idle_thread`, but wait for the jobs that the thread has."""
        if self._worker is not None:
            worker, self._worker = self._worker, None
            self._jobs.put(None)
            worker.join()

    def join(self) -> None:
        """Order the caller after everything submitted so far."""
        for future in self._unfinished.copy() if self._unfinished else ():
            future.wait_on_host()
        if self._streams and self._stream:
            self._streams.current().wait_stream(self._stream)

    def is_current_thread(self) -> bool:
        return self._worker is threading.current_thread()

    def join_from_outside(self) -> None:
        """Like `join`, for code that a job may call too, where waiting would never end."""
        if not on_worker_thread():
            self.join()

    def wait_current_stream(self) -> None:
        """Order later jobs after the kernels that the caller has queued so far."""
        if self._streams and self._stream:
            self._stream.wait_stream(self._streams.current())

    def fail_unfinished(self, error: BaseException) -> None:
        """Release whoever waits for a job that is not done."""
        for future in self._unfinished.copy():
            future.finish(error)

    def stop(self, grace: float | None) -> bool:
        """End the thread, and return whether it has ended.

        Jobs not done after `grace` seconds are given up. A thread that is stuck in one is a
        daemon, so it cannot block exit, and it ends when the job returns.
        """
        if self._worker is None:
            return True
        self._jobs.put(None)
        self._worker.join(grace)
        self.fail_unfinished(PipelineError("The pipeline was closed before this stage ran."))
        self._worker.is_abandoned = self._worker.is_alive()
        if self._worker.is_abandoned and is_exiting():
            _interrupt_abandoned_threads()
        return not self._worker.is_alive()


@atexit.register
def _interrupt_abandoned_threads() -> None:
    """Unwind the jobs that outlasted their pipeline.

    At exit Python ends a daemon thread where it next takes the GIL, and inside a torch operator
    that aborts the process.
    """
    workers = (thread for thread in threading.enumerate() if isinstance(thread, WorkerThread))
    abandoned = [worker for worker in workers if worker.is_abandoned]
    for worker in abandoned:
        worker.is_abandoned = False  # once is enough
        identity = ctypes.c_ulong(worker.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(SystemExit))
    for worker in abandoned:
        worker.join(1)


def is_exiting() -> bool:
    """Whether the interpreter is shutting down."""
    return not threading.main_thread().is_alive()

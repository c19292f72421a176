"""The one loop that runs every schedule."""

import copy
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from .context import TrainPipelineContext
from .lanes import Job, Ticket
from .protocol import PipelineError
from .runtime import Runtime
from .schedule import LOADER, MAIN, Row, Schedule, Stage
from .step import Source, Step

_HELD_BACK = 2
"""The batches that `execute_all_batches=False` keeps for the next iterator, as TorchRec does."""


class Flight:
    """A batch's context, and how far its stages have come."""

    def __init__(self, context: TrainPipelineContext, schedule: Schedule, free: bool) -> None:
        self.context = context
        self.tickets: dict[Stage, Ticket] = {}
        self._schedule = schedule
        self._done: set[Stage] = set()
        self._held: list[Any] | None = None if free else []

    def finish(self, stage: Stage) -> None:
        """Release the fields that no other stage needs. Any lane may call this."""
        if self._held is not None:
            values = (getattr(self.context, name) for name in stage.writes)
            self._held.extend(copy.copy(v) if type(v) is dict else v for v in values)
        self._done.add(stage)
        for name in (*stage.reads, *stage.writes):
            if name in self._schedule.users and self._schedule.users[name] <= self._done:
                self.context._release(name)
        if self._held and len(self._done) == len(self._schedule.rows):
            self._held.clear()


class Feed:
    """An iterator and the batches in flight from it."""

    def __init__(self, iterator: Iterator[Any], training: bool) -> None:
        self.source = Source(iterator)
        self.training = training
        self.window: deque[Flight] = deque()
        self.next_index = 0

    def continue_with(self, iterator: Iterator[Any]) -> None:
        """Take later batches from `iterator`, after those in flight. The loader must be idle."""
        self.window = deque(flight for flight in self.window if not flight.context.past_end)
        self.source, self.next_index = Source(iterator), 0


class Interpreter:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._schedule = runtime.schedule
        self._copy = self._schedule.writers["batch"]
        self._forward = self._schedule.writers["output"]
        awaited = [offset for row in self._schedule.rows for _, offset in row.after]
        self._lead = max(awaited, default=0)
        """How far ahead the batches lie that the main lane waits for within a step."""
        self._feeds: list[Feed] = []
        self.feed: Feed | None = None

    def select(self, iterator: Iterator[Any], training: bool) -> Source:
        """Turn to an iterator. What is in flight from the other mode's iterator waits."""
        feed = self.feed
        if feed is None or feed.source.iterator is not iterator:
            self._runtime.join(LOADER)
            self._runtime.lanes[LOADER].follow_caller()  # its batches may be on the device already
            feed = self._feed_for(iterator, training)
            if feed is not self.feed:
                self._runtime.forget_prefetches()
        elif feed.window and feed.window[0].context.past_end:
            # The end was seen only by reading ahead, and the caller may have begun a new epoch.
            self._runtime.join(LOADER)
            if feed.source.was_restarted():
                feed.continue_with(iterator)
        self.feed, feed.training = feed, training
        return feed.source

    def _feed_for(self, iterator: Iterator[Any], training: bool) -> Feed:
        own = next((feed for feed in self._feeds if feed.source.iterator is iterator), None)
        if own and not own.source.was_restarted():
            return own
        feed = own or next((feed for feed in self._feeds if feed.training == training), None)
        if feed and (feed.training or not self._runtime.options.execute_all_batches):
            feed.continue_with(iterator)
            return feed
        if feed:  # an evaluation that was cut short must not count in the next
            self._feeds.remove(feed)
        self._feeds.append(Feed(iterator, training))
        return self._feeds[-1]

    def has_batches(self) -> bool:
        self._runtime.join(LOADER)
        return any(not flight.context.past_end for feed in self._feeds for flight in feed.window)

    def forget(self) -> None:
        self._feeds, self.feed = [], None

    def run(self, step: Step) -> Any:
        """Run the selected feed's next batch. Raise StopIteration if there is none."""
        feed = self.feed
        assert feed is not None
        self._runtime.check_updates()
        if self._has_ended(step, feed):
            self._runtime.synchronize()
            if self._runtime.options.execute_all_batches:
                self._feeds.remove(feed)
                self.feed = None
            else:
                self._runtime.join(LOADER)
                feed.continue_with(feed.source.iterator)
            raise StopIteration
        head = feed.window[0]
        try:
            head.tickets[self._copy.stage].result()
            rows = self._schedule.first_step() if step.first else self._schedule.rows
            for (_, offset), chain in itertools.groupby(rows, lambda row: (row.lane, row.offset)):
                self._launch_up_to(step, feed, list(chain), offset)
        except BaseException as error:
            # A batch that failed is over, as in a plain loop. One that was only awaited is not.
            if isinstance(error, Exception) or self._forward.stage in head.tickets:
                feed.window.popleft()
                self._runtime.forget_prefetches()
            if isinstance(error, StopIteration):
                raise PipelineError(
                    f"StopIteration was raised in the step for batch {head.context.index}, but not "
                    "by the loader. It would have ended the epoch early; see its traceback."
                ) from error
            raise
        feed.window.popleft()
        if feed.window[0].context.past_end:
            self._runtime.synchronize()  # the last call of an epoch leaves complete weights
        output, head.context.output = head.context.output, None
        return output

    def _has_ended(self, step: Step, feed: Feed) -> bool:
        """Wait for the batches without which the step would stop half-way, open to Ctrl-C."""
        if not feed.next_index:
            self._runtime.join(*self._runtime.lanes)
            with self._runtime.watching_the_loader():
                self._await_batch(step, feed, len(feed.window), and_load=0)
        needed = 0 if self._runtime.options.execute_all_batches else _HELD_BACK
        if (lead := max(needed, self._lead)) > 0:
            self._await_batch(step, feed, lead, and_load=1)  # so that the loader is never idle
        self._await_batch(step, feed, needed, and_load=0)
        return feed.window[needed].context.past_end

    def _await_batch(self, step: Step, feed: Feed, position: int, and_load: int) -> None:
        self._launch_up_to(step, feed, [self._copy], position + and_load)
        feed.window[position].tickets[self._copy.stage].wait_on_host()

    def _launch_up_to(self, step: Step, feed: Feed, rows: list[Row], offset: int) -> None:
        """Launch rows for each batch up to `offset` that lacks them. This also fills a pipeline."""
        options = self._runtime.options
        for position in range(offset + 1):
            if position == len(feed.window):
                context = options.context_type(index=feed.next_index)
                feed.window.append(Flight(context, self._schedule, options.free_tensors))
                feed.next_index += 1
            for row in rows:
                self._launch(step, feed, row, feed.window[position])

    def _launch(self, step: Step, feed: Feed, row: Row, flight: Flight) -> Ticket:
        stage, lane = row.stage, self._runtime.lanes[row.lane]
        if stage in flight.tickets:
            return flight.tickets[stage]
        needs = [self._launch(step, feed, need, flight) for need in self._schedule.needs[stage]]
        ticket, job = Ticket(), stage.bind(step, flight.context)
        if job is None:
            flight.tickets[stage] = ticket
            flight.finish(stage)
            ticket.finish()
            return ticket
        after = [feed.window[offset].tickets[other] for other, offset in row.after]
        if not lane.threaded:
            for earlier in (*needs, *after):
                earlier.wait_on_host()  # Ctrl-C here leaves the stage to a later call
        if row.after_main:
            lane.follow_caller()
        flight.tickets[stage] = ticket
        lane.submit(self._guard(job, row, flight, needs, after), ticket)
        if row.lane == MAIN:
            if ticket.error is not None:
                raise ticket.error
        elif row.offset == 0:
            self._runtime.updates.append(ticket)  # no later stage would report its failure
        return ticket

    def _guard(
        self, job: Job, row: Row, flight: Flight, needs: list[Ticket], after: list[Ticket]
    ) -> Job:
        """Put round a job the waits and frees that follow from its row."""
        streams, writers = self._runtime.streams, self._schedule.writers

        def guarded() -> None:
            try:
                for ticket in after:
                    ticket.wait()  # its failure belongs to a later batch, and is raised there
                for ticket in needs:
                    ticket.result()
                if flight.context.past_end:
                    return
                for name in row.stage.reads:
                    if streams and writers[name].lane != row.lane:
                        streams.keep_alive(getattr(flight.context, name))
                job()
            finally:
                flight.finish(row.stage)

        return guarded

"""Happens-before, by vector clocks. Only records, waits and syncs order anything; times never do."""

from msgspec import Struct

from kvscope.log.budget import Budget
from kvscope.log.events import Event, Record, Sync, Wait

Clock = dict[str, int]
"""For each lane, the index of its latest event that is known to come first."""


_ENTRY_BYTES = 32


def lane_of(stream: str | None, rank: int) -> str:
    """A lane is a stream, or a rank's host. The prefix keeps the two kinds of name apart."""
    return f"host:{rank}" if stream is None else f"stream:{stream}"


class Mark(Struct, array_like=True):
    """The latest `record` of an event."""

    index: int
    lane: str
    clock: Clock


class Ordering(Struct):
    """Event `i` on lane `a` comes before an operation whose clock has `clock.get(a, -1) >= i`."""

    clocks: dict[str, Clock] = {}
    marks: dict[str, Mark] = {}
    unpaid: int = 0  # entries added since `pay`; they can grow as the square of the lanes

    def issue(self, index: int, stream: str | None, rank: int) -> Clock:
        """Add an operation and return its clock, which is valid until the next call."""
        host_lane = lane_of(None, rank)
        host = self.clocks.setdefault(host_lane, {})
        host[host_lane] = index
        if stream is None:
            return host
        lane = lane_of(stream, rank)
        clock = self.clocks.setdefault(lane, {})
        self._join(clock, host)
        clock[lane] = index
        return clock

    def apply(self, index: int, event: Event) -> None:
        """Take in a record, wait or sync. Accesses go through `issue`."""
        if isinstance(event, Record):
            clock = self.issue(index, event.stream, event.rank)
            old = self.marks.get(event.event)
            self.unpaid += len(clock) - (len(old.clock) if old else 0)
            self.marks[event.event] = Mark(index, lane_of(event.stream, event.rank), dict(clock))
        elif isinstance(event, Wait | Sync):
            clock = self.issue(index, event.stream if isinstance(event, Wait) else None, event.rank)
            if event.event in self.marks:
                self._join(clock, self.marks[event.event].clock)
            if isinstance(event, Sync) and event.stream is not None:
                self._join(clock, self.clocks.get(lane_of(event.stream, event.rank), {}))

    def host(self, rank: int) -> Clock:
        """All that a rank's host has done, or has seen done."""
        return self.clocks.get(lane_of(None, rank), {})

    def pay(self, budget: Budget) -> None:
        budget.keep(_ENTRY_BYTES * self.unpaid, "the order among so many streams and ranks")
        self.unpaid = 0

    def _join(self, clock: Clock, other: Clock) -> None:
        before = len(clock)
        for lane, index in other.items():
            if clock.get(lane, -1) < index:
                clock[lane] = index
        self.unpaid += len(clock) - before

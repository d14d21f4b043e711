"""State at any point of a log. Keyframes, spilled to disk, keep a seek short and memory bounded."""

import weakref
from bisect import bisect_right
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

import msgspec

from kvscope.analysis.state import Change, State
from kvscope.log.events import Event
from kvscope.log.store import SPILL_BYTES, EventLog

MIN_SPACING = 2048
BYTES_PER_EVENT = 256
"""Keyframes are spaced so that they cost about this much an event, however large the state."""

KEEP_RECORDS = 4096

_decode = msgspec.msgpack.Decoder(State).decode


class Keyframe(NamedTuple):
    events: int
    offset: int
    size: int


class History:
    def __init__(self, log: EventLog) -> None:
        self.log = log
        self._file = SpooledTemporaryFile(SPILL_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._keyframes: list[Keyframe] = []
        self._due = 0
        self._keep(State())

    def seek(self, count: int) -> State:
        """The state after the first `count` events. It is the caller's own."""
        keyframe = self._keyframes[bisect_right(self._keyframes, count, key=lambda key: key.events) - 1]
        self._file.seek(keyframe.offset)
        state = _decode(self._file.read(keyframe.size))
        for _ in self.advance(state, count):
            pass
        return state

    def advance(self, state: State, stop: int) -> Iterator[tuple[Event, Change]]:
        """Apply events to `state` until it has had `stop`, giving each with what it did."""
        for event in self.log.between(state.count, stop):
            change = state.apply(event)
            if state.count >= self._due:
                self._keep(state)
            yield event, change

    def _keep(self, state: State) -> None:
        _forget_old_records(state)
        data = msgspec.msgpack.encode(state)
        offset = self._file.seek(0, 2)
        self._file.write(data)
        self._keyframes.append(Keyframe(state.count, offset, len(data)))
        self._due = state.count + max(MIN_SPACING, len(data) // BYTES_PER_EVENT)


def _forget_old_records(state: State) -> None:
    """An old event that every host has seen done can land no copy, and a long run makes millions."""
    marks = state.ordering.marks
    hosts = [clock for lane, clock in state.ordering.clocks.items() if lane.startswith("host:")]
    for name in list(marks)[:-KEEP_RECORDS]:
        if all(host.get(marks[name].lane, -1) >= marks[name].index for host in hosts):
            del marks[name]

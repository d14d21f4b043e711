"""State at any point of a log. Keyframes hold only what changed, and are spilled to disk."""

import threading
import weakref
from bisect import bisect_right
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from kvscope.analysis.garbage import uncollected
from kvscope.analysis.parts import Block, Change, Node
from kvscope.analysis.state import State
from kvscope.analysis.statuses import Statuses
from kvscope.analysis.versions import Rows, Versions
from kvscope.log import events as ev
from kvscope.log.budget import OverBudgetError
from kvscope.log.chunks import TraceError
from kvscope.log.store import CHUNK_EVENTS, SPILL_BYTES, EventLog

MIN_SPACING = 512
BYTES_PER_EVENT = 256
"""Requests, tables and clocks are kept whole, so keyframes are spaced for them to cost this much an event."""

KEEP_RECORDS = 4096

_decode = msgspec.msgpack.Decoder(State).decode
_RESTATING = {ev.Alloc, ev.Adopt, ev.Hold, ev.Release, ev.Copy, ev.Sync, ev.End}


class Keyframe(NamedTuple):
    events: int
    offset: int
    size: int


class History:
    """It reads its log once, as far as it has been asked about."""

    _broken: bool
    _due: int  # the count of the next keyframe

    def __init__(self, log: EventLog) -> None:
        self.log = log
        self._lock = threading.RLock()
        self._file = SpooledTemporaryFile(SPILL_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close).atexit = False  # a view's thread may outlast that
        self._start()

    def seek(self, count: int) -> State:
        """The state after the first `count` events. It is the caller's own, and loads rows on use."""
        with self._lock:
            self.read(count)
            number = bisect_right(self._keyframes, count, key=lambda key: key.events) - 1
            self._file.seek(self._keyframes[number].offset)
            state: Any = _decode(self._file.read(self._keyframes[number].size))
            state.nodes, state.twins = self._nodes.at(number), self._twins.at(number)
            for pool in state.pools:
                first, versions = self._blocks[pool]
                state.blocks[pool] = versions.at(number - first)
        for _ in self.advance(state, count):
            pass
        return state

    def advance(self, state: State, stop: int) -> Iterator[tuple[ev.Event, Change]]:
        """Apply events to `state` until it has had `stop`, giving each with what it did."""
        for _, event in self.log.timed(enumerate(self.log.between(state.count, stop), state.count)):
            yield event, state.apply(event)

    def read(self, stop: int) -> None:
        """Take in events up to `stop`, so that `pools`, `requests` and `statuses` cover them."""
        with self._lock:
            if self._broken:
                self._start()
            self._broken = True  # an interrupt may leave an event half applied
            stop = min(stop, len(self.log))
            self._budget.start()
            try:
                with uncollected(stop - self._head.count > CHUNK_EVENTS):
                    while self._head.count < stop:
                        self._take(min(stop, self._due))
                        if self._head.count == self._due:
                            self._keep()
            except OverBudgetError as error:
                raise TraceError(f"{self.log.place(self._head.count)}: {error}") from None
            self._broken = False

    @property
    def pools(self) -> dict[str, ev.Pool]:
        return self._head.pools

    def _start(self) -> None:
        self.requests: set[str] = set()
        self.statuses: dict[str, Statuses] = {}
        self._head, self._budget, self._broken = State(), self.log.budget(), False
        self._keyframes: list[Keyframe] = []
        self._nodes, self._twins = self._versions(Node), self._versions(list[ev.Name])
        self._blocks: dict[str, tuple[int, Versions]] = {}  # each with its first keyframe
        self._keep()

    def _versions(self, kind: Any) -> Versions:
        return Versions(self._file, self._lock, kind)

    def _take(self, stop: int) -> None:
        state, nodes, ordering = self._head, self._nodes.changed, self._head.ordering
        for event in self.log.between(state.count, stop):
            kind = type(event)
            if kind is ev.Read and state.explicit_tables:  # it changes nothing, and may name a long context
                state.count += 1
                continue
            if kind is ev.Write:  # a short line may stand for millions of slots
                self._budget.tick()
            change = state.apply(event)
            for pool, numbers in change.touched:
                self._blocks[pool][1].changed.update(numbers)
                if kind in _RESTATING:
                    self.statuses[pool].note(state.count - 1, numbers, state.blocks[pool])
            if change.node:
                nodes.add(event.node)  # type: ignore[attr-defined]
            elif kind is ev.Request:
                self.requests.update(change.requests)
            elif isinstance(event, ev.Pool):
                self._blocks[event.pool] = len(self._keyframes), self._versions(Block)
                self.statuses[event.pool] = Statuses()
            if change.regrouped:
                self._twins.changed.update(change.regrouped)
            if ordering.unpaid:
                ordering.pay(self._budget)

    def _keep(self) -> None:
        state = self._head
        _forget_old_records(state)
        self._nodes.keep(state.nodes)
        self._twins.keep(state.twins)
        for pool, (_, versions) in self._blocks.items():
            versions.keep(state.blocks[pool])
        data = _core(state)
        self._keyframes.append(Keyframe(state.count, self._file.seek(0, 2), len(data)))
        self._file.write(data)
        self._due = state.count + max(MIN_SPACING, len(data) // BYTES_PER_EVENT)


def fork(state: State) -> State:
    """A state that can go on from this one, which must stay as it is."""
    twin: Any = _decode(_core(state))
    twin.nodes, twin.twins = Rows.over(state.nodes, Node), Rows.over(state.twins, list[ev.Name])
    twin.blocks = {pool: Rows.over(blocks, Block) for pool, blocks in state.blocks.items()}
    return twin


def _core(state: State) -> bytes:
    return msgspec.msgpack.encode(replace(state, blocks={}, nodes={}, twins={}))


def _forget_old_records(state: State) -> None:
    """An event recorded before every copy in flight can land none, and a long run makes millions."""
    marks = state.ordering.marks
    if len(marks) <= KEEP_RECORDS:
        return
    oldest = min((flights[0].index for flights in state.flights.values() if flights), default=state.count)
    for name in list(marks)[:-KEEP_RECORDS]:
        if marks[name].index < oldest:
            del marks[name]

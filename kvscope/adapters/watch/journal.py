"""One watch's events, in the order of issue. An entry waits for its indices, and the host never does."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

from kvscope.adapters.recording import Recording
from kvscope.adapters.watch.accesses import Accesses, Scope
from kvscope.adapters.watch.operations import Snapshot, Work
from kvscope.log import events as ev

__kvscope_plumbing__ = True


class Order(NamedTuple):
    """A `record`, `wait`, `sync` or `poll`, by the device's own handles. A bare sync is of all streams."""

    op: str
    stream: Hashable | None
    event: Hashable | None
    at: str


class Entry(NamedTuple):
    action: Callable[[], object]
    snapshots: Sequence[Snapshot]
    work: Work | None


class Journal:
    def __init__(self, recording: Recording, accesses: Accesses, names: dict[Hashable, str]) -> None:
        self.recording = recording
        self.accesses = accesses
        self.scopes: tuple[Scope, ...] = ()
        self.raw_addresses: dict[str, str] = {}
        """The pools whose address the program took, each with a sentence that says where."""
        self._declared_by_name: set[str] = set()
        self._names = names
        self._streams: dict[Hashable, str] = {}
        self._events: dict[Hashable, str] = {}
        self._busy: dict[str, None] = {}  # streams used since the last sync of the whole device
        self._numbers = count(1)
        self._entries: deque[Entry] = deque()
        self._lock = threading.RLock()  # CUDA reports every thread's events

    def add(
        self, action: Callable[[], object], snapshots: Sequence[Snapshot] = (), work: Work | None = None
    ) -> None:
        if not self.recording.stopped:
            self._entries.append(Entry(action, snapshots, work))

    def work(self, work: Work, stream: Hashable | None) -> None:
        self._declared_by_name.update(touch.view for touch in work.all if isinstance(touch.view, str))
        snapshots = [snapshot for touch in work.all for snapshot in touch.snapshots if snapshot]
        self.add(partial(self._work, work, stream, self.scopes), snapshots, work)

    def order(self, order: Order) -> None:
        self.add(partial(self._order, order))

    def account_for_addresses(self) -> None:
        """A raw address is a gap, unless a kernel that is declared by the pool's name says what it is for."""
        for pool, sentence in self.raw_addresses.items():
            if pool in self._declared_by_name:
                self.recording.unobserved(sentence)
            else:
                self.recording.incomplete(sentence)

    def drain(self) -> None:
        """Emit the entries that are ready, up to the first that is not."""
        with self._lock, self.recording.guard():
            while self._entries:
                action, snapshots, work = self._entries[0]
                if (work and work.open) or not all(snapshot.ready() for snapshot in snapshots):
                    return
                self._entries.popleft()
                action()

    def _work(self, work: Work, stream: Hashable | None, scopes: Sequence[Scope]) -> None:
        try:
            events = list(self.accesses.events(work, scopes))
        except IndexError as error:  # a GPU raises this too, but later
            self.recording.incomplete(f'The operation at {work.at} was left out: "{error}".')
            return
        for event in events:
            event.stream, event.at = self._stream(stream), work.at
        self.recording.emit(*events)

    def _order(self, order: Order) -> None:
        stream, event, at = self._stream(order.stream), None, order.at
        if order.event is not None:
            event = self._events.setdefault(order.event, f"event {len(self._events) + 1}")
        if order.op == "record":
            assert event
            self.recording.emit(ev.Record(event, stream, at=at))
        elif order.op == "wait":
            assert event
            assert stream
            self.recording.emit(ev.Wait(event, stream, at=at))
        elif event or stream:
            self.recording.emit(ev.Sync(event, stream, order.op == "poll", at=at))
        else:
            self.recording.emit(*(ev.Sync(stream=name, at=at) for name in self._busy))
            self._busy.clear()

    def _stream(self, handle: Hashable | None) -> str | None:
        if handle is None:
            return None
        if handle not in self._streams:
            name = self._names.get(handle)
            while name is None or name in self._streams.values():  # two streams must never share a name
                name = f"{self._names.get(handle, 'stream')} {next(self._numbers)}"
            self._streams[handle] = name
        self._busy[self._streams[handle]] = None
        return self._streams[handle]

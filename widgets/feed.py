"""The part of a trace that the browser holds: a window around the cursor, and a tail as the trace grows."""

import gzip
from base64 import b64encode
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Any

import msgspec

from kvscope.analysis.history import History
from kvscope.log.events import UNOBSERVED, Config, End, Event, Evict, Note, Step
from kvscope.log.store import EventLog
from kvscope.widgets.frames import Reel

WINDOW, ROWS = 8192, 16384
"""The events in a full window, and how many blocks and nodes may be in use for it to list them all."""

NEAR, NEAR_ROWS, LONGEST_STEP = 8, 512, 1024
"""A jump in a long trace first gets a narrow window: so many events each way, widened to whole steps."""

SLICE = 256
"""How many frames of a full window are made at a time, so that the next jump need not wait for them all."""

OVERVIEW = 1 << 24
"""The most numbers that the browser is given for maps outside its window."""

TAIL = 1024
"""The tail is sent whole each time, so that a message can be missed. Past this it joins the window."""


def _pack(value: Any, quickly: bool) -> str:
    text = msgspec.json.encode(value)
    return text.decode() if quickly else b64encode(gzip.compress(text, 3, mtime=0)).decode()


def _rest_of_step(events: Iterator[Event]) -> int:
    step = next(events).step
    same = takewhile(lambda event: event.step == step, islice(events, LONGEST_STEP))
    return 0 if step is None else sum(1 for _ in same)


def opening(log: EventLog) -> int:
    """The event to show first: the last, or the one before a closing reset, which leaves nothing to see."""
    reset = False
    for index, event in log.backwards(len(log) - 1):
        if isinstance(event, Evict) and event.reason == "cleared":
            reset = True
        elif not isinstance(event, Step | Note | End):
            return index if reset else -1
    return -1


class Feed:
    def __init__(self, history: History, size: int | None = None, rows: int | None = None) -> None:
        self._size, self._rows = size or WINDOW, rows or ROWS
        self._log, self._history = history.log, history
        self._reel: Reel | None = None
        self._limit = 0  # where the reel is to stop
        self._narrow = False
        self._next: Reel | None = None  # the full window, in the making
        self._packed = self._sent = (0, 0)  # where the frames and the base stop: in `window`, and with `tail`
        self._head: list[Event] = []
        self.labelled: dict[str, range] = {}
        """For each pool, the blocks whose labels the browser shows."""
        self.window = ""
        self.tail = ""

    def cover(self, cursor: int, total: int, selection: dict[str, Any], *, widely: bool = False) -> None:
        """Make `window` and `tail` hold event `cursor`, and as much of the first `total` as they should."""
        self._head += self._log.between(len(self._head), 16)
        self._history.read(total)
        reel, self._reel = self._reel, None  # an interrupt must not leave a reel with half a frame
        fresh = reel is None or not reel.first <= max(cursor, 0) < self._limit or (widely and self._narrow)
        if fresh or reel is None:
            reel = self._start(max(cursor, 0), total, widely)
        reel.extend(min(total, self._limit))
        reel.know(self.labelled.items())
        reel.know_selection(selection)
        now = reel.stop, len(reel.base)
        if fresh or sum(now) - sum(self._packed) > TAIL:
            window = {"partial": reel.partial, **reel.part(reel.first, 0)}
            self.window, self.tail = _pack(window, fresh and self._narrow), ""
            self._packed = now
        elif now != self._sent:
            self.tail = _pack({"rows": self._packed[1], **reel.part(*self._packed)}, False)
        self._reel, self._sent = reel, now

    def prepare(self, cursor: int, total: int) -> bool:
        """Make a little of the full window. Returns whether there is more to make."""
        if not self._narrow:
            return False
        reel = self._wide(cursor, total)
        stop = min(total, reel.first + self._size)
        reel.extend(min(stop, reel.stop + SLICE))
        self._next = reel
        return reel.stop < stop

    def _wide(self, cursor: int, total: int) -> Reel:
        """Leave room on both sides, so that the next step either way stays in the window."""
        first = 0 if total <= self._size else max(0, cursor - self._size // 2)
        reel, self._next = self._next, None
        if reel is not None and abs(reel.first - first) < self._size // 4:
            return reel
        return Reel(self._history, first, self._rows)

    def _start(self, cursor: int, total: int, widely: bool) -> Reel:
        self._narrow = total > self._size and not widely
        if not self._narrow:
            reel = self._wide(cursor, total)
            self._limit = reel.first + self._size
            return reel
        first, last = max(0, cursor - NEAR), min(total - 1, cursor + NEAR)
        first -= _rest_of_step(event for _, event in self._log.backwards(first))
        last += _rest_of_step(self._log.between(last, total))
        self._limit = last + 1 if last < total - 1 else max(total, first + self._size)
        return Reel(self._history, first, NEAR_ROWS)

    def overview(self) -> tuple[list[str], list[bytes]]:
        """Every change of a block's status, so that the browser can draw any map at once: see `Statuses`."""
        pools = self._history.statuses
        arrays = [part for one in pools.values() for part in (one.events, one.ends, one.changes)]
        return (list(pools), list(map(bytes, arrays))) if sum(map(len, arrays)) <= OVERVIEW else ([], [])

    def sentence(self, cursor: int) -> str:
        if self._reel is None or cursor < 0:
            return "Nothing has been recorded yet."
        return str(self._reel.frames[cursor - self._reel.first]["say"])

    @property
    def preface(self) -> dict[str, Any]:
        """From the log's opening lines: what measured the launches, and its source's first warning."""
        clocks = (event.clock for event in self._head if isinstance(event, Config))
        caveats = (str(one.value) for one in self._head if isinstance(one, Note) and one.what == UNOBSERVED)
        return {"clock": next(clocks, None), "caveat": next(caveats, None)}

"""The part of a trace that the browser holds: a window around the cursor, and a tail as the trace grows."""

import gzip
from base64 import b64encode
from typing import Any

import msgspec

from kvscope.analysis.history import History
from kvscope.log.events import Config, End, Event, Evict, Note, Step
from kvscope.log.store import EventLog
from kvscope.widgets.frames import Reel

WINDOW = 8192
TAIL = 1024
"""The tail is sent whole each time, so that a message can be missed. Past this it joins the window."""


def _pack(value: Any) -> str:
    return b64encode(gzip.compress(msgspec.json.encode(value), 3, mtime=0)).decode()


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
    def __init__(self, log: EventLog, size: int | None = None) -> None:
        self._size = size or WINDOW
        self._log = log
        self._history = History(log)
        self._reel: Reel | None = None
        self._packed = 0  # where `window` stops
        self._head: list[Event] = []
        self.window = ""
        self.tail = ""

    def cover(self, cursor: int, total: int) -> None:
        """Make `window` and `tail` hold event `cursor`, and as much of the first `total` as they should."""
        self._head += self._log.between(len(self._head), 16)
        reel = self._reel
        fresh = reel is None or not reel.first <= max(cursor, 0) < reel.first + self._size
        if fresh or reel is None:
            # Leave room on both sides, so that the next step either way stays in the window.
            first = 0 if total <= self._size else max(0, cursor - self._size // 2)
            reel = self._reel = Reel(self._history, first)
        before = reel.stop
        reel.extend(min(total, reel.first + self._size))
        if fresh or reel.stop - self._packed > TAIL:
            self.window, self.tail = _pack({"base": reel.base, **reel.part(reel.first)}), ""
            self._packed = reel.stop
        elif reel.stop > before:
            self.tail = _pack(reel.part(self._packed))

    def sentence(self, cursor: int) -> str:
        if self._reel is None or cursor < 0:
            return "Nothing has been recorded yet."
        return str(self._reel.frames[cursor - self._reel.first]["say"])

    @property
    def clock(self) -> str | None:
        """What measured the launches, as the log's opening lines say."""
        return next((event.clock for event in self._head if isinstance(event, Config)), None)

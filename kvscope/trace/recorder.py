"""Recording. A recorder stamps events and appends them; all thinking is left to analysis."""

from time import perf_counter

from kvscope.log.events import Event
from kvscope.log.store import EventLog, StrPath
from kvscope.trace.source import caller
from kvscope.trace.trace import Trace

__kvscope_plumbing__ = True


class Recorder:
    """Builds a trace. With `path`, events stream to that new file, a chunk at a time."""

    def __init__(self, path: StrPath | None = None) -> None:
        self._log = EventLog(path)
        self._origin = perf_counter()
        self.trace = Trace(self._log)
        self.current_step: int | None = None

    def now(self) -> float:
        """Seconds since recording began."""
        return perf_counter() - self._origin

    def emit(self, *events: Event) -> None:
        """Append events, unchecked, with the time, the step and the calling line. They must not change later."""
        t, step, at, append = self.now(), self.current_step, caller(), self._log.append
        for event in events:
            event.t = t
            event.step = step
            if event.at is None:
                event.at = at
            append(event)

    def flush(self) -> None:
        self._log.flush()

"""The entry point: a log in, a report out, a piece at a time if the log is live."""

import threading

from kvscope.analysis.checks import coverage
from kvscope.analysis.checks.report import Report
from kvscope.analysis.checks.state import State
from kvscope.analysis.garbage import uncollected
from kvscope.log.store import CHUNK_EVENTS, EventLog


class Checker:
    """Checks each event of a log once, however often it is asked."""

    def __init__(self, log: EventLog) -> None:
        self.log = log
        self._state: State | None = None
        self._lock = threading.Lock()  # Jupyter may serve a view from another thread

    def report(self) -> Report:
        """Check the events that are new since the last call. Earlier reports do not change."""
        with self._lock:
            # An interrupt may leave an event half applied. The next call then starts afresh.
            state, self._state = self._state or State(self.log), None
            stop = len(self.log)
            with uncollected(not state.events or stop - state.events > CHUNK_EVENTS):
                state.advance(stop)
            self._state = state
            return coverage.report(state)

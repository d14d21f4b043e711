"""Following a source that never pauses, without slowing it and without missing its last change."""

import threading
from collections.abc import Callable
from time import perf_counter

SHARE, BURST, LEAST_COST = 0.2, 0.5, 0.02
"""Updates take this share of the time, after a burst of this many seconds. Each costs at least that."""


class Pacer:
    """Runs `update` after each `poke`: at once while there is time for it, else later and once for many."""

    def __init__(self, update: Callable[[], None]) -> None:
        self._update = update
        self._credit, self._credited = BURST, perf_counter()
        self._timer: threading.Timer | None = None
        self._lock = threading.Lock()

    def poke(self, urgent: bool = False) -> None:
        if not threading.main_thread().is_alive():
            return  # Python is exiting, and may refuse to start a timer
        with self._lock:
            now = perf_counter()
            self._credit, self._credited = min(BURST, self._credit + SHARE * (now - self._credited)), now
            # A source's own thread never does the work: it may hold locks, or have a socket to drain.
            at_once = (urgent or self._credit > 0) and threading.current_thread() is threading.main_thread()
            if not at_once and self._timer is None:
                self._timer = threading.Timer(max(LEAST_COST, -self._credit / SHARE), self._run)
                self._timer.daemon = True
                self._timer.start()
        if at_once:
            self._run()

    def cancel(self) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None

    def _run(self) -> None:
        self.cancel()  # first, so that a change during the update asks for another
        start = perf_counter()
        self._update()
        with self._lock:
            self._credit = max(self._credit - max(LEAST_COST, perf_counter() - start), -60 * SHARE)

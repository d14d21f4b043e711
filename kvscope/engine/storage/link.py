"""The thread that talks to a store, so that the engine never has to, and never waits without a bound."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from queue import SimpleQueue
from threading import Event, Thread, current_thread
from time import monotonic

from kvscope.engine.storage.clocks import Clock
from kvscope.engine.storage.entries import Entry, MissError
from kvscope.engine.storage.stores import Store

UNREACHABLE = "unreachable"
# A dead server can take seconds to fail each call. After such a call, the store is left alone for a while.
_SLOW_FAILURE = 0.25  # seconds
_REST = 5  # times as long as the call took
_GRACE = 0.5  # seconds


@dataclass(eq=False)
class Job:
    """One put or get. `entry` and `failure` may be read once `Link.done` has said so."""

    call: Callable[[Store], Entry | None] | None  # None once it has run, or is no longer wanted
    needs: "Job | None"  # it is skipped if that one failed
    due: float | None
    finished: Event = field(default_factory=Event)
    entry: Entry | None = None
    failure: str | None = UNREACHABLE  # until the store has answered


class _Worker(Thread):
    """It touches no pool and records nothing. Jobs run in the order given."""

    def __init__(self, store: Store) -> None:
        super().__init__(name="kvscope-storage", daemon=True)
        self.store = store
        self.jobs: SimpleQueue[Job | None] = SimpleQueue()
        self.busy_since = inf
        self.stopping = False
        self._rest_until = -inf

    def run(self) -> None:
        while job := self.jobs.get():
            call, needs, job.call, job.needs = job.call, job.needs, None, None
            if needs and needs.failure:
                job.failure = needs.failure
            elif call and not self.stopping and monotonic() >= self._rest_until:
                self.busy_since = monotonic()
                try:
                    job.entry = call(self.store)
                    job.failure = None
                except MissError as miss:
                    job.failure = str(miss)
                except Exception:  # whatever is wrong with a store, the engine can do without it
                    if (lost := monotonic() - self.busy_since) > _SLOW_FAILURE:
                        self._rest_until = monotonic() + _REST * lost
                self.busy_since = inf
            job.finished.set()

    def stop(self, patience: float) -> None:
        self.stopping = True
        self.jobs.put(None)
        self.store.close()
        if current_thread() is not self:  # garbage is collected on any thread
            # A call that has used up its patience gets only the time to notice that the store is closed.
            self.join(min(patience, max(_GRACE, self.busy_since + patience - monotonic())))


class Link:
    def __init__(self, store: Store, clock: Clock, patience: float) -> None:
        self.clock = clock
        self._patience = patience
        self._worker = _Worker(store)
        self._worker.start()
        self.close = weakref.finalize(self, self._worker.stop, patience)

    def submit(
        self, call: Callable[[Store], Entry | None], after: Job | None, *, needs: Job | None = None
    ) -> Job:
        """A simulated latency counts from the end of `after`."""
        job = Job(call, needs, self.clock.due(after.due if after else None))
        self._worker.jobs.put(job)
        return job

    def done(self, job: Job) -> bool:
        """Whether a job has finished, or been given up because the store has stopped answering."""
        if job.due is not None:
            if self.clock.now() < job.due:
                return False
            while not job.finished.wait(0.002) and not self._stalled():
                pass
        elif not job.finished.is_set() and not self._stalled():
            return False
        job.call = None
        return True

    def wait(self, job: Job, deadline: float = inf) -> bool:
        """Block until a job is done, or the clock reaches `deadline`."""
        while not self.done(job):
            if self.clock.now() >= deadline:
                return False
            self.clock.sleep(job.finished)
        return True

    def _stalled(self) -> bool:
        # In real seconds, whatever the clock. While one call is stuck, every other is given up at once.
        return monotonic() - self._worker.busy_since > self._patience or not self._worker.is_alive()

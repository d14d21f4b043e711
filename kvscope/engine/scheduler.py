"""Continuous batching: who runs in a step, and how many of their tokens."""

from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush

from kvscope.engine.manager import CacheManager
from kvscope.engine.request import Chunk, Request
from kvscope.engine.settings import Settings
from kvscope.log import events
from kvscope.trace import Recorder


class Scheduler:
    """First come, first served. When blocks run out, the youngest request gives way."""

    def __init__(self, settings: Settings, manager: CacheManager, recorder: Recorder) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.manager = manager
        self.recorder = recorder
        self.before_preempt: Callable[[Request], None] = lambda request: None  # for its last digests
        self._budget = settings.max_batch_tokens
        self._free_rows = list(range(settings.max_batch))

    def schedule(self) -> list[Chunk]:
        batch: list[Chunk] = []
        budget, running_before = self._budget, len(self.running)
        while budget:
            # A step that had to preempt has no room for a newcomer.
            if len(batch) == len(self.running) and (len(batch) < running_before or not self._admit()):
                break
            request = self.running[len(batch)]
            stop = min(self.manager.reach(request), request.computed + budget)
            if self.manager.grow(request, stop):
                batch.append(Chunk(request, request.computed, stop))
                budget -= stop - request.computed
            else:
                self.preempt(self.running[-1], request)
        return batch

    def preempt(self, victim: Request, by: Request) -> None:
        """Send a request back to the head of the queue. It resumes from whatever is still cached."""
        self.before_preempt(victim)
        self.recorder.emit(events.Preempt(victim.name, by.name))
        victim.preemptions += 1
        self._stop(victim)
        self.waiting.appendleft(victim)

    def finish(self, request: Request, reason: str) -> None:
        self.recorder.emit(events.Finish(request.name, reason))
        request.finish_reason = reason
        if request in self.running:
            self._stop(request)
        else:
            self.waiting.remove(request)

    def _admit(self) -> bool:
        if not (self.waiting and self._free_rows and self.manager.admit(self.waiting[0])):
            return False
        request = self.waiting.popleft()
        request.row = heappop(self._free_rows)
        self.running.append(request)
        return True

    def _stop(self, request: Request) -> None:
        self.running.remove(request)
        heappush(self._free_rows, request.row)
        self.manager.release(request)

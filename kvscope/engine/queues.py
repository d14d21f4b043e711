"""Streams on a CPU: deferred queues, run in a seeded order that respects only the waits.

Nothing runs when it is issued. So a missing wait really moves the wrong bytes, as it would on a GPU.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from kvscope.engine.streams import COMPUTE, STREAMS, Timer
from kvscope.kernels.launch import Thunk


class Place(NamedTuple):
    """An event: it is done once `stream` has got through this many items."""

    stream: str
    items: int


@dataclass(slots=True)
class Launch:
    thunks: deque[Thunk]
    start: float | None = None
    interval: tuple[float, float] | None = None


class CpuQueues:
    clock = "cpu-queue"

    def __init__(self, seed: int, delay: str | None, now: Callable[[], float]) -> None:
        self._queues: dict[str, deque[Launch | Place]] = {stream: deque() for stream in STREAMS}
        self._done = dict.fromkeys(STREAMS, 0)
        self._random = Random(seed)
        self._delay = delay
        self._now = now

    def add(self, stream: str) -> None:
        """Make room for a stream besides the engine's own."""
        self._queues.setdefault(stream, deque())
        self._done.setdefault(stream, 0)

    def on(self, stream: str) -> AbstractContextManager[Any]:
        return nullcontext()

    def run(self, stream: str, thunks: Sequence[Thunk]) -> Timer:
        launch = Launch(deque(thunks))
        self._queues[stream].append(launch)
        return lambda: launch.interval

    def capture(self, stream: str, thunks: Sequence[Thunk]) -> Sequence[Thunk]:
        return thunks  # like a graph, they are bound to their buffers and skip the launchers

    def record(self, stream: str) -> Place:
        return Place(stream, self._done[stream] + len(self._queues[stream]))

    def wait(self, stream: str, handle: Place) -> None:
        self._queues[stream].append(handle)

    def idle(self) -> None:
        while self._random.random() < 0.5 and (ready := [s for s in self._ready() if s != self._delay]):
            self._advance(self._random.choice(ready))

    def query(self, handle: Place) -> bool:
        return self._done[handle.stream] >= handle.items

    def synchronize(self, handle: Place) -> None:
        if self.query(handle):
            return
        # A copy may beat a forward pass's first kernel or outlast its last, so speeds span decades.
        speeds = {s: 1.0 if s == COMPUTE else 10 ** self._random.uniform(-2.5, 1) for s in self._queues}
        while (ready := self._ready()) and not self.query(handle):
            ready = [stream for stream in ready if stream != self._delay] or ready
            if len(ready) > 1:
                ready = self._random.choices(ready, [speeds[stream] for stream in ready])
            self._advance(ready[0])

    def _ready(self) -> list[str]:
        """The streams with a kernel to run, after passing every wait that is over."""
        for stream, queue in self._queues.items():
            if queue and isinstance(queue[0], Place) and self.query(queue[0]):
                self._pop(stream)
                return self._ready()
        return [stream for stream, queue in self._queues.items() if queue and isinstance(queue[0], Launch)]

    def _advance(self, stream: str) -> None:
        launch = self._queues[stream][0]
        assert isinstance(launch, Launch)
        if launch.start is None:
            launch.start = self._now()
        try:
            launch.thunks.popleft()()
        except BaseException:
            launch.thunks.clear()  # the rest would fail too, when the engine is closed
            raise
        finally:
            if not launch.thunks:
                launch.interval = (launch.start, self._now())
                self._pop(stream)

    def _pop(self, stream: str) -> None:
        self._queues[stream].popleft()
        self._done[stream] += 1
